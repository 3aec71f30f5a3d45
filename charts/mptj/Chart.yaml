apiVersion: v2
name: mptj
description: Mixed-precision language model training that finishes whatever the cluster does.
type: application
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.30.0-0"
keywords: [training, pytorch, fsdp, gpu]
