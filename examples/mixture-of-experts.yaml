# Fine-tunes all weights of Qwen3-30B-A3B on your chats, on 32 H100s in FP8. It goes on with 16 if
# nodes are lost. Each round chooses how many GPUs share a block's experts; `mptj plan` shows the
# choice. It needs a ReadWriteMany claim called `training`.
apiVersion: mptj.dev/v1alpha1
kind: MixedPrecisionTrainingJob
metadata:
  name: mixture-of-experts
spec:
  workers: 4
  minWorkers: 2
  gpusPerWorker: 8
  pools: [h100]
  model:
    uri: hf://Qwen/Qwen3-30B-A3B
  data:
    train:
      - uri: pvc://training/chats/*.jsonl
    evalFraction: 0.02
    sequenceLength: 4096
  training:
    epochs: 2
    globalBatchSize: 128
    learningRate: 1.0e-5
    warmupRatio: 0.03
    evalEverySteps: 50
  precision:
    mode: fp8
  output:
    uri: pvc://training/runs/mixture-of-experts
  resources:
    requests: {cpu: 64, memory: 1Ti, ephemeral-storage: 80Gi}
