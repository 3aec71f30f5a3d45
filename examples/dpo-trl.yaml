# Your own script in place of mptj's trainer: DPO with TRL, on 16 model-written pairs.
# Copy examples/dpo/ to the claim, and use an image that has TRL and mptj (docs/scripts.md).
# On one machine: mptj run examples/dpo-trl.yaml --claim training=examples --output runs/dpo
apiVersion: mptj.dev/v1alpha1
kind: MixedPrecisionTrainingJob
metadata:
  name: dpo
spec:
  workers: 2
  minWorkers: 1
  image: registry.example.com/team/trl:1
  script:
    path: pvc://training/dpo/train.py
    args: [--model, HuggingFaceTB/SmolLM2-135M-Instruct, --steps, "100"]
  precision:
    mode: bf16
  output:
    uri: pvc://training/runs/dpo
