"""The contract between the operator, the trainer and their users. No torch, no Kubernetes."""
