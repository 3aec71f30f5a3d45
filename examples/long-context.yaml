# Fine-tunes Llama 3.1 8B Instruct on chats of up to 131,072 tokens, on one node of 8 GPUs. No GPU can
# hold such a row, so mptj splits each row among the GPUs; `mptj plan` shows how. It needs a
# ReadWriteMany claim called `training`, and a token with access to the model:
#   kubectl create secret generic huggingface --from-literal=token=...
apiVersion: mptj.dev/v1alpha1
kind: MixedPrecisionTrainingJob
metadata:
  name: long-context
spec:
  gpusPerWorker: 8
  pools: [h100]
  model:
    uri: hf://meta-llama/Llama-3.1-8B-Instruct
  data:
    train:
      - uri: pvc://training/long-chats/*.jsonl
    evalFraction: 0.02
    sequenceLength: 131072
  training:
    epochs: 1
    globalBatchSize: 8
    learningRate: 1.0e-5
    warmupRatio: 0.03
    evalEverySteps: 50
  output:
    uri: pvc://training/runs/long-context
  env:
    - name: HF_TOKEN
      valueFrom:
        secretKeyRef: {name: huggingface, key: token}
  resources:
    requests: {cpu: 64, memory: 512Gi, ephemeral-storage: 20Gi}
