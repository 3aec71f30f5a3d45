# Generated from api/ by `make generate`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: mixedprecisiontrainingjobs.mptj.dev
spec:
  group: mptj.dev
  scope: Namespaced
  names:
    kind: MixedPrecisionTrainingJob
    listKind: MixedPrecisionTrainingJobList
    plural: mixedprecisiontrainingjobs
    singular: mixedprecisiontrainingjob
    shortNames:
    - mptj
  versions:
  - name: v1alpha1
    served: true
    storage: true
    additionalPrinterColumns:
    - name: Phase
      type: string
      jsonPath: .status.phase
    - name: Workers
      type: integer
      jsonPath: .status.workers
    - name: Pool
      type: string
      jsonPath: .status.pool
    - name: Precision
      type: string
      jsonPath: .status.precision
    - name: Step
      type: integer
      jsonPath: .status.progress.step
    - name: Loss
      type: number
      jsonPath: .status.progress.loss
    - name: Tokens/s
      type: number
      jsonPath: .status.progress.tokensPerSecond
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: Activity
      type: string
      jsonPath: .status.activity
      priority: 1
    subresources:
      status: {}
      scale:
        specReplicasPath: .spec.workers
        statusReplicasPath: .status.workers
        labelSelectorPath: .status.selector
    schema:
      openAPIV3Schema:
        type: object
        description: A language model training run that finishes whatever the cluster
          does to it.
        required:
        - spec
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
            properties:
              name:
                type: string
                maxLength: 63
          spec:
            description: What to train, and on which GPUs. Set `output`, and either
              `script` or all of `model`, `data` and `training`.
            properties:
              workers:
                default: 1
                description: The number of worker pods. `kubectl scale` changes this
                  number without changing the run.
                maximum: 1024
                minimum: 1
                type: integer
                x-kubernetes-validations:
                - rule: self >= 1
                  message: workers must be at least 1. To stop the job and free its
                    GPUs, set spec.suspend
              minWorkers:
                maximum: 1024
                minimum: 1
                type: integer
                description: 'The fewest workers to train on when there is no room
                  for all. Default, and upper limit: `workers`.'
              gpusPerWorker:
                default: 1
                description: GPUs in each worker, with one rank per GPU. On a CPU
                  pool, the number of ranks.
                maximum: 64
                minimum: 1
                type: integer
                x-kubernetes-validations:
                - rule: self == oldSelf
                  message: 'gpusPerWorker can''t change while the job exists. Delete
                    the job and apply it again: the same run resumes from its output
                    folder'
              pools:
                default: []
                description: 'Names or families of pools, in order of preference.
                  Default: every GPU pool.'
                items:
                  maxLength: 253
                  minLength: 1
                  type: string
                maxItems: 32
                type: array
              model:
                description: The model to train. Set exactly one of `uri`, `preset`
                  and `fromCheckpoint`.
                properties:
                  uri:
                    maxLength: 2048
                    pattern: ^(hf://.+|pvc://[a-z0-9]([-a-z0-9.]*[a-z0-9])?(/.*)?|s3://.+|gs://.+|[^:]+|[./][^:]*(:[^/].*)?)$
                    type: string
                    description: 'A transformers causal language model: `hf://owner/name`,
                      `hf://owner/name@revision` or a folder.'
                  preset:
                    enum:
                    - tiny
                    - 135m
                    - 1b
                    - 8b
                    - 70b
                    type: string
                    description: The size of a Llama to train from random weights.
                      `lora` needs `uri` or `fromCheckpoint` instead.
                  fromCheckpoint:
                    description: Start a branch from another run's checkpoint. The
                      other run is only read.
                    properties:
                      uri:
                        description: The other run's output folder.
                        maxLength: 2048
                        pattern: ^(pvc://[a-z0-9]([-a-z0-9.]*[a-z0-9])?(/.*)?|s3://.+|gs://.+|[^:]+|[./][^:]*(:[^/].*)?)$
                        type: string
                      step:
                        maximum: 2147483647
                        minimum: 0
                        pattern: ^best$
                        x-kubernetes-int-or-string: true
                        description: 'The checkpoint''s step. `best` means the lowest
                          evaluation loss at the time the branch first starts. Default:
                          the newest checkpoint.'
                      optimizer:
                        default: true
                        description: Also load the optimizer's state.
                        type: boolean
                    required:
                    - uri
                    type: object
                  lora:
                    description: Train LoRA adapters, and freeze the model's own weights.
                    properties:
                      rank:
                        default: 16
                        description: The rank of each adapter.
                        maximum: 4096
                        minimum: 1
                        type: integer
                      alpha:
                        exclusiveMinimum: true
                        type: number
                        description: 'An adapter''s output is scaled by `alpha / rank`.
                          Default: twice the rank.'
                        minimum: 0
                      dropout:
                        default: 0.0
                        description: Dropout on an adapter's input.
                        exclusiveMaximum: true
                        minimum: 0
                        type: number
                        maximum: 1
                      targets:
                        items:
                          maxLength: 253
                          minLength: 1
                          type: string
                        maxItems: 1024
                        minItems: 1
                        type: array
                        description: 'The linear layers to adapt, by name suffix,
                          such as `q_proj`. Default: every layer in the blocks that
                          PEFT can adapt and that gets a gradient, except routers.'
                    type: object
                  config:
                    default: {}
                    description: Overrides of the transformers config, such as `num_hidden_layers`.
                      An override that has no effect is refused.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  tokenizer:
                    maxLength: 2048
                    pattern: ^(hf://.+|pvc://[a-z0-9]([-a-z0-9.]*[a-z0-9])?(/.*)?|s3://.+|gs://.+|[^:]+|[./][^:]*(:[^/].*)?)$
                    type: string
                    description: '`bytes`, or a tokenizer''s URI. A preset takes its
                      vocabulary from the tokenizer. Default: the model''s tokenizer,
                      or `bytes` for a preset.'
                  addTokens:
                    items:
                      maxLength: 253
                      minLength: 1
                      type: string
                    maxItems: 65536
                    minItems: 1
                    type: array
                    description: New tokens, such as a chat template's special tokens.
                      The embedding grows to hold them. The list must fit in a pod's
                      256 KiB of annotations.
                  trustRemoteCode:
                    default: false
                    description: Run the Python code that comes with the model or
                      tokenizer.
                    type: boolean
                type: object
                x-kubernetes-validations:
                - message: set exactly one of preset, uri and fromCheckpoint
                  rule: '[has(self.preset), has(self.uri), has(self.fromCheckpoint)].exists_one(given,
                    given)'
                - message: 'lora needs trained weights, and a preset has none: set
                    uri in its place'
                  rule: '!(has(self.lora) && has(self.preset))'
                - rule: self == oldSelf
                  message: 'model can''t change while the job exists. Delete the job
                    and apply it again: the same run resumes from its output folder'
              data:
                description: The data to train and evaluate on.
                properties:
                  train:
                    description: Training sources. Their list of files is fixed when
                      the run first starts.
                    items:
                      description: Some files of data.
                      properties:
                        uri:
                          description: A file, a folder or a glob. `sample://python-docs`
                            is text that ships with Python.
                          maxLength: 2048
                          pattern: ^(pvc://[a-z0-9]([-a-z0-9.]*[a-z0-9])?(/.*)?|s3://.+|gs://.+|hf://.+|sample://.+|[^:]+|[./][^:]*(:[^/].*)?)$
                          type: string
                        name:
                          pattern: ^[A-Za-z0-9][-A-Za-z0-9_.]{0,31}$
                          type: string
                          description: The source's name. Evaluation reports a separate
                            loss for each name.
                        weight:
                          exclusiveMinimum: true
                          maximum: 1000000000000000.0
                          type: number
                          description: 'The source''s relative share of the training
                            rows. Give a weight to every training source or to none.
                            Default: all rows are equally likely.'
                          minimum: 0
                      required:
                      - uri
                      type: object
                    maxItems: 256
                    minItems: 1
                    type: array
                  eval:
                    default: []
                    description: Evaluation sources, each with a `uri` and an optional
                      `name`. A `weight` is refused.
                    items:
                      description: Some files of data.
                      properties:
                        uri:
                          description: A file, a folder or a glob. `sample://python-docs`
                            is text that ships with Python.
                          maxLength: 2048
                          pattern: ^(pvc://[a-z0-9]([-a-z0-9.]*[a-z0-9])?(/.*)?|s3://.+|gs://.+|hf://.+|sample://.+|[^:]+|[./][^:]*(:[^/].*)?)$
                          type: string
                        name:
                          pattern: ^[A-Za-z0-9][-A-Za-z0-9_.]{0,31}$
                          type: string
                          description: The source's name. Evaluation reports a separate
                            loss for each name.
                        weight:
                          exclusiveMinimum: true
                          maximum: 1000000000000000.0
                          type: number
                          description: 'The source''s relative share of the training
                            rows. Give a weight to every training source or to none.
                            Default: all rows are equally likely.'
                          minimum: 0
                      required:
                      - uri
                      type: object
                    maxItems: 256
                    type: array
                  evalFraction:
                    exclusiveMaximum: true
                    exclusiveMinimum: true
                    type: number
                    description: The share of the training data to hold out for evaluation,
                      in whole documents, in place of `eval`.
                    minimum: 0
                    maximum: 1
                  maxEvalRows:
                    default: 4096
                    description: The most rows to evaluate for each name. They are
                      spread evenly over the data.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  sequenceLength:
                    default: 1024
                    description: Tokens in a row.
                    maximum: 16777216
                    minimum: 2
                    type: integer
                  format:
                    default: auto
                    description: What the records hold. `auto` detects the format
                      from their fields.
                    enum:
                    - auto
                    - text
                    - chat
                    - tokens
                    type: string
                  textField:
                    maxLength: 253
                    minLength: 1
                    type: string
                    description: 'The field or column that holds the text. Default:
                      `text`.'
                  promptField:
                    maxLength: 253
                    minLength: 1
                    type: string
                    description: The field or column that holds the prompt. Set it
                      together with `responseField`.
                  responseField:
                    maxLength: 253
                    minLength: 1
                    type: string
                    description: The field or column that holds the reply.
                  verdictField:
                    maxLength: 253
                    minLength: 1
                    type: string
                    description: The field that rates a record or a reply. Anything
                      rated false, 0, negative, `no` or `bad` is not trained on. A
                      rating scale with no negative side is refused.
                  ignoreFields:
                    default: []
                    description: Fields of records or messages to treat as absent,
                      such as a class `label`. The list can't include the `textField`,
                      `promptField`, `responseField` or `verdictField`.
                    items:
                      maxLength: 253
                      minLength: 1
                      type: string
                    maxItems: 64
                    type: array
                  maxDroppedRatio:
                    default: 0.25
                    description: Refuse the job if a source loses more than this share
                      of its records, trained tokens or bytes. A later job of the
                      same run may raise the limit.
                    maximum: 1
                    minimum: 0
                    type: number
                  tokenDtype:
                    enum:
                    - uint16
                    - uint32
                    type: string
                    description: The type of the token ids in `.bin` files that have
                      no header or index.
                  packing:
                    default: true
                    description: Fill each row with several documents or chats, rather
                      than with padding.
                    type: boolean
                  chatTemplate:
                    maxLength: 65536
                    minLength: 1
                    type: string
                    description: 'A Jinja chat template. Default: the tokenizer''s
                      template.'
                  cacheUri:
                    maxLength: 2048
                    pattern: ^(pvc://[a-z0-9]([-a-z0-9.]*[a-z0-9])?(/.*)?|s3://.+|gs://.+|[^:]+|[./][^:]*(:[^/].*)?)$
                    type: string
                    description: 'The folder for tokenized data, which jobs may share.
                      Default: `cache/` in the output folder.'
                required:
                - train
                type: object
                x-kubernetes-validations:
                - message: set eval or evalFraction, not both
                  rule: '!has(self.evalFraction) || size(self.eval) == 0'
                - message: set promptField and responseField together
                  rule: has(self.promptField) == has(self.responseField)
                - message: remove from ignoreFields the field that textField names
                  rule: '!has(self.textField) || self.ignoreFields.all(f, f.lowerAscii()
                    != self.textField.lowerAscii())'
                - message: remove from ignoreFields the field that promptField names
                  rule: '!has(self.promptField) || self.ignoreFields.all(f, f.lowerAscii()
                    != self.promptField.lowerAscii())'
                - message: remove from ignoreFields the field that responseField names
                  rule: '!has(self.responseField) || self.ignoreFields.all(f, f.lowerAscii()
                    != self.responseField.lowerAscii())'
                - message: remove from ignoreFields the field that verdictField names
                  rule: '!has(self.verdictField) || self.ignoreFields.all(f, f.lowerAscii()
                    != self.verdictField.lowerAscii())'
                - message: give a weight to every source in train, or to none
                  rule: self.train.all(s, has(s.weight)) || self.train.all(s, !has(s.weight))
                - message: remove weight from eval, where every row counts once; a
                    name gives a source a loss of its own
                  rule: self.eval.all(s, !has(s.weight))
                - rule: self == oldSelf
                  message: 'data can''t change while the job exists. Delete the job
                    and apply it again: the same run resumes from its output folder'
              training:
                description: The run's length, the optimizer (AdamW) and its schedule.
                  Set exactly one of `steps` and `epochs`.
                properties:
                  steps:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: Optimizer steps in the run.
                  epochs:
                    exclusiveMinimum: true
                    maximum: 1000000
                    type: number
                    description: Passes over the training data. With weighted sources,
                      an epoch is as many rows as all sources have together.
                    minimum: 0
                  globalBatchSize:
                    maximum: 16777216
                    minimum: 1
                    type: integer
                    description: 'Rows in a step, over all ranks. Any number works
                      with any number of ranks. Default: chosen from the data, at
                      most 32, and fewer if `epochs` would give under 100 steps.'
                  microBatchSize:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: 'The most rows in one forward pass on one rank. Default:
                      the largest size that fits and needs little padding.'
                  learningRate:
                    description: The peak learning rate. A new run refuses a rate
                      above 1.
                    exclusiveMinimum: true
                    type: number
                    minimum: 0
                  minLearningRateRatio:
                    default: 0.1
                    description: The final learning rate, as a share of the peak.
                    maximum: 1
                    minimum: 0
                    type: number
                  warmupSteps:
                    maximum: 2147483647
                    minimum: 0
                    type: integer
                    description: 'Steps over which the learning rate rises to its
                      peak. Default: no warm-up.'
                  warmupRatio:
                    maximum: 1
                    minimum: 0
                    type: number
                    description: The warm-up as a share of the run, in place of `warmupSteps`.
                  schedule:
                    default: cosine
                    description: How the learning rate falls after the warm-up. `wsd`
                      holds the peak, then falls linearly.
                    enum:
                    - cosine
                    - linear
                    - constant
                    - wsd
                    type: string
                  decaySteps:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: 'The step at which the learning rate reaches its
                      minimum. Default: the last step.'
                  cooldownRatio:
                    default: 0.1
                    description: The share of `decaySteps` over which `wsd` falls.
                    exclusiveMinimum: true
                    maximum: 1
                    type: number
                    minimum: 0
                  betas:
                    default:
                    - 0.9
                    - 0.95
                    description: AdamW's two decay rates.
                    items:
                      exclusiveMaximum: true
                      minimum: 0
                      type: number
                      maximum: 1
                    maxItems: 2
                    minItems: 2
                    type: array
                  weightDecay:
                    default: 0.1
                    description: Weight decay for matrices. Norms and biases get none.
                    minimum: 0
                    type: number
                  maxGradNorm:
                    default: 1.0
                    description: Gradients are clipped to this norm. 0 turns clipping
                      off.
                    minimum: 0
                    type: number
                  seed:
                    default: 0
                    description: The seed for new weights and for the order of the
                      data.
                    maximum: 2147483647
                    minimum: 0
                    type: integer
                  spikes:
                    default: report
                    description: What to do when the loss or gradient norm spikes.
                      `report` and `skip` replay the step, and discard a result that
                      does not repeat. If the spike repeats, `report` applies the
                      step and `skip` leaves it out. `ignore` replays nothing.
                    enum:
                    - report
                    - skip
                    - ignore
                    type: string
                  logEverySteps:
                    default: 10
                    description: Steps between updates of the history, status and
                      metrics. The last step is always logged.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  evalEverySteps:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: 'Steps between evaluations. The last step is always
                      evaluated if there is evaluation data. Default: only the last
                      step, or about ten times with `output.keepBest`.'
                  evalAtStart:
                    default: false
                    description: Also evaluate before the first step, as step 0.
                    type: boolean
                  compile:
                    type: boolean
                    description: 'Compile each block with `torch.compile`. Default:
                      true on a GPU.'
                  profile:
                    description: Profile some steps on rank 0, and write the trace
                      to `profile/` in the output folder.
                    properties:
                      firstStep:
                        default: 10
                        description: The first step to profile. A round's first few
                          steps are not typical.
                        maximum: 2147483647
                        minimum: 1
                        type: integer
                      steps:
                        default: 3
                        description: How many steps to profile.
                        maximum: 100
                        minimum: 1
                        type: integer
                    type: object
                required:
                - learningRate
                type: object
                x-kubernetes-validations:
                - message: set exactly one of steps and epochs
                  rule: '[has(self.steps), has(self.epochs)].exists_one(given, given)'
                - message: set warmupSteps or warmupRatio, not both
                  rule: '!(has(self.warmupSteps) && has(self.warmupRatio))'
                - rule: self == oldSelf
                  message: 'training can''t change while the job exists. Delete the
                    job and apply it again: the same run resumes from its output folder'
              script:
                description: Your own script, which runs under torchrun. Set exactly
                  one of `path` and `module`.
                properties:
                  path:
                    maxLength: 2048
                    pattern: ^(pvc://[a-z0-9]([-a-z0-9.]*[a-z0-9])?(/.*)?|[^:]+|[./][^:]*(:[^/].*)?)$
                    type: string
                    description: A Python file on a claim, or in the image.
                  module:
                    maxLength: 253
                    pattern: ^\w+(\.\w+)*$
                    type: string
                    description: A module to run, as with `python -m`.
                  args:
                    items:
                      maxLength: 1024
                      pattern: ^[^\x00]*$
                      type: string
                    maxItems: 128
                    type: array
                    description: The script's arguments. No shell expands them.
                type: object
                x-kubernetes-validations:
                - message: set exactly one of path and module
                  rule: '[has(self.path), has(self.module)].exists_one(given, given)'
                - rule: self == oldSelf
                  message: 'script can''t change while the job exists. Delete the
                    job and apply it again: the same run resumes from its output folder'
              precision:
                description: Number formats. Master weights and optimizer state are
                  always FP32.
                properties:
                  mode:
                    default: bf16
                    description: The format of the forward and backward passes.
                    enum:
                    - bf16
                    - fp16
                    - fp8
                    - fp32
                    type: string
                  reduceDtype:
                    default: fp32
                    description: The format in which ranks sum their gradients. `fp16`
                      is allowed only when `mode` is `fp16`.
                    enum:
                    - bf16
                    - fp16
                    - fp32
                    type: string
                  bufferDtype:
                    enum:
                    - bf16
                    - fp16
                    - fp32
                    type: string
                    description: 'The format of the model''s buffers. Rotary frequencies
                      always stay FP32. Default: the format of the activations.'
                  tf32:
                    default: true
                    description: Let FP32 matrix products use TF32 on GPUs that have
                      it.
                    type: boolean
                  lossScale:
                    description: Loss scaling, which applies while the job trains
                      in FP16.
                    properties:
                      dynamic:
                        default: true
                        description: Lower the scale on overflow, and raise it otherwise.
                        type: boolean
                      initial:
                        default: 65536
                        description: The first step's scale, or every step's if `dynamic`
                          is false.
                        exclusiveMinimum: true
                        maximum: 1.0e+18
                        type: number
                        minimum: 0
                      min:
                        default: 1
                        description: The lowest dynamic scale, at most `initial`.
                          Repeated overflow at this scale counts as divergence.
                        exclusiveMinimum: true
                        type: number
                        minimum: 0
                      growthInterval:
                        default: 1000
                        description: The scale doubles after this many steps in a
                          row without overflow.
                        maximum: 2147483647
                        minimum: 1
                        type: integer
                      hysteresis:
                        default: 2
                        description: Once there have been this many overflows since
                          the scale last grew, each overflow halves it.
                        maximum: 2147483647
                        minimum: 1
                        type: integer
                    type: object
                    x-kubernetes-validations:
                    - message: min must not be above initial
                      rule: '!self.dynamic || double(self.min) <= double(self.initial)'
                    default:
                      dynamic: true
                      initial: 65536.0
                      min: 1.0
                      growthInterval: 1000
                      hysteresis: 2
                  fallback:
                    default: none
                    description: The mode to switch to if the GPU lacks `mode`, or
                      if training diverges. It must differ from `mode`.
                    enum:
                    - none
                    - bf16
                    - fp16
                    - fp32
                    type: string
                  fp8:
                    description: FP8 settings, allowed only when `mode` is `fp8`.
                    properties:
                      recipe:
                        default: tensorwise
                        description: One scale per tensor, or one per row. `rowwise`
                          is slower, and confines an outlier's damage to its row.
                          Stacked experts always have one per row.
                        enum:
                        - tensorwise
                        - rowwise
                        type: string
                      exclude:
                        items:
                          maxLength: 253
                          minLength: 1
                          type: string
                        maxItems: 1024
                        type: array
                        description: Linear layers and experts to keep in BF16, by
                          name or name suffix. `*` is a wildcard, as in `layers.0.*`.
                      adaptive:
                        default: false
                        description: Move a linear layer to BF16 for the rest of the
                          run if its FP8 error is too large.
                        type: boolean
                    type: object
                type: object
                x-kubernetes-validations:
                - message: fallback must differ from mode
                  rule: self.fallback != self.mode
                - message: reduceDtype fp16 needs mode fp16, whose loss scale keeps
                    gradients in range
                  rule: self.reduceDtype != 'fp16' || self.mode == 'fp16'
                - message: 'the fp8 settings need mode fp8: set that, or remove them'
                  rule: '!has(self.fp8) || self.mode == ''fp8'''
                - rule: self == oldSelf
                  message: 'precision can''t change while the job exists. Delete the
                    job and apply it again: the same run resumes from its output folder'
                default:
                  mode: bf16
                  reduceDtype: fp32
                  tf32: true
                  lossScale:
                    dynamic: true
                    growthInterval: 1000
                    hysteresis: 2
                    initial: 65536.0
                    min: 1.0
                  fallback: none
              sharding:
                description: How the model is spread over the ranks. `contextParallel`
                  and `expertParallel` must divide `workers` times `gpusPerWorker`
                  or, with a lower `minWorkers`, `gpusPerWorker`. `expertParallel`
                  must divide `gpusPerWorker` under the `hybrid` strategy too, and
                  be 1 under `none`.
                properties:
                  strategy:
                    default: full
                    description: '`full` shards over all ranks, and `hybrid` shards
                      within each worker. `gradOp` is like `full`, but keeps the gathered
                      weights for the whole step. `none` gives each rank a whole copy.'
                    enum:
                    - full
                    - hybrid
                    - gradOp
                    - none
                    type: string
                  activationCheckpointing:
                    default: auto
                    description: 'What the backward pass recomputes: everything except
                      matrix products (`selective`), or whole blocks (`full`). `auto`
                      recomputes only as much as is needed to fit in memory.'
                    enum:
                    - auto
                    - none
                    - selective
                    - full
                    type: string
                  contextParallel:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: 'The number of ranks that split each row''s tokens.
                      Default: chosen in each round.'
                  expertParallel:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: 'The number of ranks that split each block''s experts.
                      Default: chosen in each round.'
                  cpuOffload:
                    default: false
                    description: Keep master weights, gradients and optimizer state
                      in host memory.
                    type: boolean
                type: object
                default:
                  strategy: full
                  activationCheckpointing: auto
                  cpuOffload: false
                x-kubernetes-validations:
                - rule: self == oldSelf
                  message: 'sharding can''t change while the job exists. Delete the
                    job and apply it again: the same run resumes from its output folder'
              output:
                description: Where the run keeps its history, checkpoints and model.
                properties:
                  uri:
                    description: The output folder, which all workers must share.
                      The same run resumes there, and a different run is refused.
                    maxLength: 2048
                    pattern: ^(pvc://[a-z0-9]([-a-z0-9.]*[a-z0-9])?(/.*)?|s3://.+|gs://.+|[^:]+|[./][^:]*(:[^/].*)?)$
                    type: string
                  checkpointEverySteps:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: Steps between checkpoints. A change applies at once.
                  checkpointEverySeconds:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: 'Seconds between checkpoints, in place of `checkpointEverySteps`.
                      A change applies at once. Default: 600.'
                  keepCheckpoints:
                    default: 3
                    description: How many checkpoints to keep. The last healthy checkpoint
                      is always kept. A change applies at the next save.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  keepBest:
                    type: boolean
                    description: 'Also keep a checkpoint of the step with the lowest
                      evaluation loss. Default: the value in the run''s previous job,
                      or false.'
                  reportTo:
                    items:
                      enum:
                      - tensorboard
                      - wandb
                      - mlflow
                      type: string
                    maxItems: 3
                    type: array
                    description: Trackers that receive the run's history. Configure
                      each with its usual variables in `env`.
                required:
                - uri
                type: object
                x-kubernetes-validations:
                - message: set checkpointEverySteps or checkpointEverySeconds, not
                    both
                  rule: '!(has(self.checkpointEverySteps) && has(self.checkpointEverySeconds))'
                - rule: '(has(self.uri) ? has(oldSelf.uri) && self.uri == oldSelf.uri
                    : !has(oldSelf.uri)) && (has(self.keepBest) ? has(oldSelf.keepBest)
                    && self.keepBest == oldSelf.keepBest : !has(oldSelf.keepBest))
                    && (has(self.reportTo) ? has(oldSelf.reportTo) && self.reportTo
                    == oldSelf.reportTo : !has(oldSelf.reportTo))'
                  message: 'output can''t change while the job exists, but for checkpointEverySteps,
                    checkpointEverySeconds, keepCheckpoints. Delete the job and apply
                    it again: the same run resumes from its output folder'
              recovery:
                description: How the job handles faults. A change applies at once,
                  unless the field says otherwise.
                properties:
                  maxFailures:
                    default: 3
                    description: How many rounds are retried after a crash, a stall,
                      an unknown ending, or a pod's lack of disk or host memory. Saving
                      a later step than ever before resets the count.
                    maximum: 2147483647
                    minimum: 0
                    type: integer
                  stallTimeoutSeconds:
                    default: 300
                    description: The time limit for one training or evaluation pass.
                      Very long rows get more time. If passes are short, a hang is
                      detected sooner.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  startupTimeoutSeconds:
                    default: 1800
                    description: The time limit for a scheduled pod to start. Also
                      how long downloading, tokenizing, compiling, loading, saving
                      or exporting may make no progress.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  gracePeriodSeconds:
                    default: 300
                    description: The time that a stopping worker has to finish its
                      step and save. A change replaces the pods when the round ends.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  storageTimeoutSeconds:
                    default: 3600
                    description: How long to wait for a volume, a bucket or the Hub
                      before failing the job.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  snapshots:
                    default: true
                    description: Keep snapshots in the workers' memory, so that a
                      fault loses few steps. A change applies from the next round.
                    type: boolean
                  preflight:
                    default: true
                    description: Check each new worker's arithmetic, speed and links
                      before its first step. A change applies from the next round.
                    type: boolean
                  stragglers:
                    default: replace
                    description: What to do about a worker that stays much slower
                      than its peers.
                    enum:
                    - replace
                    - report
                    type: string
                type: object
                default:
                  maxFailures: 3
                  stallTimeoutSeconds: 300
                  startupTimeoutSeconds: 1800
                  gracePeriodSeconds: 300
                  storageTimeoutSeconds: 3600
                  snapshots: true
                  preflight: true
                  stragglers: replace
              scheduling:
                description: The job's queue and priority.
                properties:
                  queue:
                    maxLength: 63
                    minLength: 1
                    type: string
                    description: The Kueue or Volcano queue, depending on the chart's
                      `gangScheduler`.
                  priorityClassName:
                    maxLength: 253
                    minLength: 1
                    type: string
                    description: The PriorityClass of the workers.
                  extraWorkersPriorityClassName:
                    maxLength: 253
                    minLength: 1
                    type: string
                    description: A lower PriorityClass for the workers above `minWorkers`,
                      so that other jobs can preempt them.
                type: object
                default: {}
              suspend:
                default: false
                description: Save a checkpoint and release the GPUs. Set false to
                  resume.
                type: boolean
              activeDeadlineSeconds:
                maximum: 2147483647
                minimum: 1
                type: integer
                description: Fail the job after this long, not counting time suspended.
              ttlSecondsAfterFinished:
                maximum: 2147483647
                minimum: 0
                type: integer
                description: 'Delete the job, but not its output, this long after
                  it finishes. Default: never.'
              image:
                maxLength: 1024
                minLength: 1
                type: string
                description: 'The trainer image. Default: the pool''s image, or else
                  the chart''s.'
              serviceAccountName:
                maxLength: 253
                minLength: 1
                type: string
                description: The workers' ServiceAccount, for cloud workload identity.
                  Workers get no API token.
              env:
                default: []
                description: Environment variables, each with a `name` and either
                  `value` or `valueFrom`. They override the pool's variables.
                items:
                  description: An environment variable, as in a container.
                  properties:
                    name:
                      description: The variable's name.
                      maxLength: 253
                      minLength: 1
                      type: string
                    value:
                      type: string
                      description: The variable's value.
                    valueFrom:
                      type: object
                      description: Where to read the value, such as a `secretKeyRef`,
                        in place of `value`.
                      x-kubernetes-preserve-unknown-fields: true
                  required:
                  - name
                  type: object
                  x-kubernetes-validations:
                  - message: set value or valueFrom, not both
                    rule: '!(has(self.value) && has(self.valueFrom))'
                maxItems: 256
                type: array
              envFrom:
                default: []
                description: Secrets and ConfigMaps to read environment variables
                  from.
                items:
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                maxItems: 64
                type: array
              resources:
                description: Resources of the trainer container besides its GPUs.
                properties:
                  requests:
                    additionalProperties:
                      x-kubernetes-int-or-string: true
                    default: {}
                    description: What each worker reserves.
                    type: object
                  limits:
                    additionalProperties:
                      x-kubernetes-int-or-string: true
                    default: {}
                    description: What each worker may use.
                    type: object
                type: object
                default:
                  requests: {}
                  limits: {}
              podTemplate:
                default: {}
                description: '`metadata` and `spec` to merge into each worker pod.
                  Lists merge by name. The main container is called `trainer`.'
                type: object
                x-kubernetes-preserve-unknown-fields: true
            required:
            - output
            type: object
            x-kubernetes-validations:
            - message: set exactly one of model and script
              rule: '[has(self.model), has(self.script)].exists_one(given, given)'
            - message: set exactly one of data and script
              rule: '[has(self.data), has(self.script)].exists_one(given, given)'
            - message: set exactly one of training and script
              rule: '[has(self.training), has(self.script)].exists_one(given, given)'
            - message: sharding.contextParallel must divide workers times gpusPerWorker
                or, with a lower minWorkers, gpusPerWorker. Choose such sizes or,
                in a new job, leave the width out
              rule: '!has(self.sharding.contextParallel) || (has(self.minWorkers)
                && self.minWorkers < self.workers ? 1 : self.workers) * self.gpusPerWorker
                % self.sharding.contextParallel == 0'
            - message: sharding.expertParallel must divide workers times gpusPerWorker
                or, with a lower minWorkers, gpusPerWorker. Choose such sizes or,
                in a new job, leave the width out
              rule: '!has(self.sharding.expertParallel) || (has(self.minWorkers) &&
                self.minWorkers < self.workers ? 1 : self.workers) * self.gpusPerWorker
                % self.sharding.expertParallel == 0'
            - message: 'sharding.expertParallel must divide the ranks that hold one
                copy of the weights: gpusPerWorker if sharding.strategy is hybrid,
                and 1 if it is none'
              rule: '!has(self.sharding.expertParallel) || self.sharding.strategy
                in [''full'', ''gradOp''] || (self.sharding.strategy == ''hybrid''
                ? self.gpusPerWorker : 1) % self.sharding.expertParallel == 0'
            - message: only mptj's own trainer obeys precision.reduceDtype, so remove
                it beside script
              rule: '!has(self.script) || self.precision.reduceDtype == ''fp32'''
            - message: only mptj's own trainer obeys precision.bufferDtype, so remove
                it beside script
              rule: '!has(self.script) || !has(self.precision.bufferDtype)'
            - message: only mptj's own trainer obeys precision.tf32, so remove it
                beside script
              rule: '!has(self.script) || self.precision.tf32'
            - message: only mptj's own trainer obeys precision.lossScale.dynamic,
                so remove it beside script
              rule: '!has(self.script) || self.precision.lossScale.dynamic'
            - message: only mptj's own trainer obeys precision.lossScale.initial,
                so remove it beside script
              rule: '!has(self.script) || double(self.precision.lossScale.initial)
                == 65536.0'
            - message: only mptj's own trainer obeys precision.lossScale.min, so remove
                it beside script
              rule: '!has(self.script) || double(self.precision.lossScale.min) ==
                1.0'
            - message: only mptj's own trainer obeys precision.lossScale.growthInterval,
                so remove it beside script
              rule: '!has(self.script) || double(self.precision.lossScale.growthInterval)
                == 1000.0'
            - message: only mptj's own trainer obeys precision.lossScale.hysteresis,
                so remove it beside script
              rule: '!has(self.script) || double(self.precision.lossScale.hysteresis)
                == 2.0'
            - message: only mptj's own trainer obeys precision.fp8, so remove it beside
                script
              rule: '!has(self.script) || !has(self.precision.fp8)'
            - message: only mptj's own trainer obeys sharding.strategy, so remove
                it beside script
              rule: '!has(self.script) || self.sharding.strategy == ''full'''
            - message: only mptj's own trainer obeys sharding.activationCheckpointing,
                so remove it beside script
              rule: '!has(self.script) || self.sharding.activationCheckpointing ==
                ''auto'''
            - message: only mptj's own trainer obeys sharding.contextParallel, so
                remove it beside script
              rule: '!has(self.script) || !has(self.sharding.contextParallel)'
            - message: only mptj's own trainer obeys sharding.expertParallel, so remove
                it beside script
              rule: '!has(self.script) || !has(self.sharding.expertParallel)'
            - message: only mptj's own trainer obeys sharding.cpuOffload, so remove
                it beside script
              rule: '!has(self.script) || !self.sharding.cpuOffload'
            - message: only mptj's own trainer obeys output.checkpointEverySteps,
                so remove it beside script
              rule: '!has(self.script) || !has(self.output.checkpointEverySteps)'
            - message: only mptj's own trainer obeys output.checkpointEverySeconds,
                so remove it beside script
              rule: '!has(self.script) || !has(self.output.checkpointEverySeconds)'
            - message: only mptj's own trainer obeys output.keepCheckpoints, so remove
                it beside script
              rule: '!has(self.script) || double(self.output.keepCheckpoints) == 3.0'
            - message: only mptj's own trainer obeys output.keepBest, so remove it
                beside script
              rule: '!has(self.script) || !has(self.output.keepBest)'
            - message: only mptj's own trainer obeys output.reportTo, so remove it
                beside script
              rule: '!has(self.script) || !has(self.output.reportTo)'
            - message: only mptj's own trainer obeys recovery.storageTimeoutSeconds,
                so remove it beside script
              rule: '!has(self.script) || double(self.recovery.storageTimeoutSeconds)
                == 3600.0'
            - message: only mptj's own trainer obeys recovery.snapshots, so remove
                it beside script
              rule: '!has(self.script) || self.recovery.snapshots'
            - message: only mptj's own trainer obeys recovery.preflight, so remove
                it beside script
              rule: '!has(self.script) || self.recovery.preflight'
            - message: only mptj's own trainer obeys recovery.stragglers, so remove
                it beside script
              rule: '!has(self.script) || self.recovery.stragglers == ''replace'''
            - rule: has(self.script) == has(oldSelf.script)
              message: script can't be added or removed. Delete the job and apply
                it again
          status:
            description: What the job is doing, and why. Fields that the manual does
              not list are internal.
            properties:
              version:
                description: The version of the status format.
                type: integer
              phase:
                description: The job's overall state.
                enum:
                - Pending
                - Running
                - Recovering
                - Suspended
                - Succeeded
                - Failed
                type: string
              conditions:
                description: Standard Kubernetes conditions.
                items:
                  description: One aspect of the job's state, in Kubernetes' standard
                    form.
                  properties:
                    type:
                      description: '`Running`, `Succeeded`, `Failed`, `FullSize`,
                        `Reachable`, `StorageAvailable`, `Optimised`, `Snapshots`,
                        `EvenPace` or `UpToDate`.'
                      type: string
                    status:
                      description: Whether the condition holds.
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                      type: string
                    reason:
                      description: The cause, in one word.
                      type: string
                    message:
                      description: The cause in full, and what to do.
                      type: string
                    lastTransitionTime:
                      description: When `status` last changed.
                      format: date-time
                      type: string
                    observedGeneration:
                      type: integer
                      description: The generation of the spec that the condition was
                        set for.
                  required:
                  - type
                  - status
                  - reason
                  - lastTransitionTime
                  type: object
                type: array
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - type
              observedGeneration:
                type: integer
                description: The generation of the spec that this status reflects.
              workers:
                description: Workers in the current round.
                type: integer
              selector:
                type: string
                description: The label selector of the job's pods.
              pool:
                type: string
                description: The pool in use, or being tried.
              queue:
                type: string
                description: The queue that Kueue chose, if the job names none.
              precision:
                enum:
                - bf16
                - fp16
                - fp8
                - fp32
                type: string
                description: The precision mode in use.
              layout:
                description: How the ranks of the latest round divide the work. `data`
                  times `context` is the number of ranks. Absent until that round
                  is ready to train, and for a script.
                properties:
                  data:
                    description: The number of shares that each batch's rows are dealt
                      into.
                    exclusiveMaximum: true
                    minimum: 1
                    type: integer
                    maximum: 1000000
                  context:
                    description: The number of ranks that split each row's tokens.
                    exclusiveMaximum: true
                    minimum: 1
                    type: integer
                    maximum: 1000000
                  expert:
                    description: The number of ranks that split each block's experts.
                    exclusiveMaximum: true
                    minimum: 1
                    type: integer
                    maximum: 1000000
                required:
                - data
                - context
                - expert
                type: object
              bf16Layers:
                items:
                  type: string
                type: array
                description: Up to 128 layers that `precision.fp8.adaptive` moved
                  to BF16, oldest first. Some may be missing if many moved at once.
              round:
                description: The number of the latest round, from 1.
                type: integer
              activity:
                type: string
                description: What the lead worker is doing, such as `training`, `saving`
                  or `compiling`. Updated as often as `progress`, so it can lag.
              progress:
                description: The last logged step.
                properties:
                  step:
                    description: The step's number, from 1. `training.evalAtStart`
                      reports step 0.
                    type: integer
                  totalSteps:
                    description: Steps in the whole run.
                    type: integer
                  loss:
                    type: number
                    description: The training loss. Absent if not finite.
                  evalLoss:
                    type: number
                    description: The latest evaluation loss. Absent if not finite.
                  evalStep:
                    type: integer
                    description: The step at which `evalLoss` was measured.
                  evalLosses:
                    additionalProperties:
                      type: number
                    type: object
                    description: The evaluation loss by source name, for the first
                      32 names.
                  bestStep:
                    type: integer
                    description: 'With `output.keepBest`: the step with the lowest
                      evaluation loss.'
                  learningRate:
                    type: number
                    description: The learning rate.
                  gradNorm:
                    type: number
                    description: The gradient norm before clipping. Absent if not
                      finite.
                  epoch:
                    type: number
                    description: Passes over the training data so far.
                  tokensPerSecond:
                    type: number
                    description: The throughput of all ranks together.
                  lossScale:
                    type: number
                    description: The loss scale, or 1 if there is no scaling.
                  etaSeconds:
                    type: integer
                    description: Time left at the present speed.
                  ofScript:
                    type: boolean
                    description: True if a script reported the step. Any figure may
                      then be absent.
                type: object
              lastCheckpoint:
                description: The `step` and `time` of the newest checkpoint.
                properties:
                  step:
                    description: The last step that was saved.
                    type: integer
                  time:
                    description: When the save was committed.
                    format: date-time
                    type: string
                required:
                - step
                - time
                type: object
              lastSnapshot:
                description: The `step` and `time` of the newest snapshot.
                properties:
                  step:
                    description: The last step that was saved.
                    type: integer
                  time:
                    description: When the save was committed.
                    format: date-time
                    type: string
                required:
                - step
                - time
                type: object
              rounds:
                description: The last few rounds that ended, oldest first.
                items:
                  description: A round that is over.
                  properties:
                    round:
                      description: The round's number.
                      type: integer
                    workers:
                      description: Workers in the round.
                      type: integer
                    pool:
                      description: The round's pool.
                      type: string
                    layout:
                      description: The round's layout. Absent if the round never became
                        ready to train.
                      properties:
                        data:
                          description: The number of shares that each batch's rows
                            are dealt into.
                          exclusiveMaximum: true
                          minimum: 1
                          type: integer
                          maximum: 1000000
                        context:
                          description: The number of ranks that split each row's tokens.
                          exclusiveMaximum: true
                          minimum: 1
                          type: integer
                          maximum: 1000000
                        expert:
                          description: The number of ranks that split each block's
                            experts.
                          exclusiveMaximum: true
                          minimum: 1
                          type: integer
                          maximum: 1000000
                      required:
                      - data
                      - context
                      - expert
                      type: object
                    startTime:
                      description: When the round began.
                      format: date-time
                      type: string
                    endTime:
                      description: When the round ended.
                      format: date-time
                      type: string
                    reason:
                      description: Why the round ended.
                      type: string
                    message:
                      description: The error that caused the end.
                      type: string
                    worker:
                      type: string
                      description: The pod that was first to fail or leave.
                    node:
                      type: string
                      description: The node of `worker`.
                    lastStep:
                      type: integer
                      description: The last step reached. Absent if the round never
                        became ready to train.
                    stepsLost:
                      description: Steps that must be redone. An estimate until a
                        later round has resumed.
                      type: integer
                    response:
                      description: What the operator did next.
                      type: string
                    log:
                      type: string
                      description: The file with the traceback and last output of
                        `worker`.
                  required:
                  - round
                  - workers
                  - pool
                  - startTime
                  - endTime
                  - reason
                  type: object
                type: array
              totals:
                description: Counters for the whole job. They never go down, even
                  when steps are redone.
                properties:
                  tokens:
                    description: Tokens trained on.
                    type: integer
                  skips:
                    description: Skipped steps, by reason.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  verdicts:
                    description: Suspect steps, by cause.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  rounds:
                    additionalProperties:
                      type: integer
                    description: Ended rounds, by reason.
                    type: object
                  stepsRedone:
                    description: Steps that a later round had to redo.
                    type: integer
                  retries:
                    description: How often the failed job was retried.
                    type: integer
                type: object
              lastRetry:
                type: string
                description: The last value that the operator saw in the annotation
                  `mptj.dev/retry`.
              startTime:
                format: date-time
                type: string
                description: When the operator first saw the job.
              completionTime:
                format: date-time
                type: string
                description: When the job succeeded or failed.
              image:
                type: string
                description: The trainer image of the latest round.
              recovery:
                description: What the operator remembers about the job's faults.
                properties:
                  failures:
                    description: Faults that count toward `maxFailures`, since the
                      last progress.
                    type: integer
                  gpuFaults:
                    description: GPU faults since the last progress, counting each
                      node once.
                    type: integer
                  gpuFaultNodes:
                    description: The node of each GPU fault since the last progress,
                      with repeats.
                    items:
                      type: string
                    type: array
                  partitions:
                    description: Rounds since the last progress whose workers could
                      not reach each other.
                    type: integer
                  roundsWithoutProgress:
                    description: Rounds in a row that saved nothing new; the back-off
                      grows with this count.
                    type: integer
                  bestCheckpointStep:
                    description: A checkpoint or snapshot beyond this step is progress.
                    type: integer
                  patientUntilStep:
                    description: Up to this step a pause may last the whole stall
                      timeout, after a round was ended sooner.
                    type: integer
                  remedies:
                    description: Settings that the operator changed after faults.
                      The global batch never changes.
                    properties:
                      microBatchSize:
                        type: integer
                        description: A cap on the micro-batch, after running out of
                          memory.
                      fullCheckpointing:
                        description: Recompute whole blocks, after running out of
                          memory with one row.
                        type: boolean
                      plannedBytes:
                        type: integer
                        description: A cap on the planned memory of a device, after
                          running out with whole blocks recomputed.
                      precision:
                        enum:
                        - bf16
                        - fp16
                        - fp8
                        - fp32
                        type: string
                        description: The fallback mode, after diverging.
                      unstagedSaves:
                        description: Keep no snapshots or checkpoint copies in host
                          memory, after running out of it.
                        type: boolean
                      without:
                        description: Optimisations that failed, and are turned off.
                        items:
                          type: string
                        type: array
                    type: object
                  omissions:
                    description: The optimisations that are left out, and how far
                      the search for another has come.
                    properties:
                      leftOut:
                        items:
                          description: An optimisation that the job goes without.
                          properties:
                            name:
                              type: string
                            why:
                              description: The failure for which the optimisation
                                was left out.
                              type: string
                            node:
                              description: The node of that failure. A round without
                                this node tries the optimisation again.
                              type: string
                            onTrial:
                              description: The omission is a guess that no progress
                                has confirmed yet.
                              type: boolean
                            forDivergence:
                              description: The omission is a guess at why the run
                                diverged, and holds until the run diverges again.
                              type: boolean
                          required:
                          - name
                          - why
                          type: object
                        type: array
                      suspects:
                        description: The optimisations that were in use at a failure
                          whose error named none.
                        items:
                          type: string
                        type: array
                      trials:
                        description: Rounds that have tried without some of the possible
                          culprits.
                        type: integer
                    type: object
                  pool:
                    type: string
                    description: The pool that the remedies were found in.
                  outOfMemoryWorkers:
                    type: integer
                    description: The size of the last round that ran out of memory.
                  suspectNodes:
                    description: Nodes that were once the first to fail.
                    items:
                      type: string
                    type: array
                  badPeerAccessNodes:
                    description: Nodes that had CUDA error 226 once. The second time
                      is a GPU fault.
                    items:
                      type: string
                    type: array
                  brokenLinkNodes:
                    description: Nodes that could not reach a peer.
                    items:
                      type: string
                    type: array
                  avoidedNodes:
                    description: 'Nodes to avoid if possible: they were lost or cut
                      off once, or twice the first to fail.'
                    items:
                      type: string
                    type: array
                  faultyNodes:
                    description: Nodes that the job will not use, because a GPU is
                      missing, broken or computes wrongly.
                    items:
                      type: string
                    type: array
                  bans:
                    description: Bans on faulty nodes and on nodes that were cut off
                      twice. Each has `node`, `reason`, `since`, `until` and `hadGpus`.
                      Other jobs heed only bans with `hadGpus`.
                    items:
                      description: A node that the job stays off for now.
                      properties:
                        node:
                          description: The node's name.
                          type: string
                        reason:
                          description: Why the node is banned.
                          type: string
                        since:
                          format: date-time
                          type: string
                          description: When the fault was seen.
                        until:
                          description: When the node may be tried again.
                          format: date-time
                          type: string
                        hadGpus:
                          description: Whether the job's pods had GPUs. If not, other
                            jobs are not told of the fault.
                          type: boolean
                      required:
                      - node
                      - reason
                      - until
                      type: object
                    type: array
                  wrongResults:
                    additionalProperties:
                      format: date-time
                      type: string
                    description: When each node computed a step wrongly. The job leaves
                      a node after the second time.
                    type: object
                  slowNodes:
                    description: Nodes of replaced stragglers, to avoid if possible.
                    items:
                      type: string
                    type: array
                  markedUntil:
                    additionalProperties:
                      format: date-time
                      type: string
                    description: When each node is dropped from the lists of suspect,
                      avoided and slow nodes.
                    type: object
                  stuckStarts:
                    description: Times since the last round that pods were moved off
                      nodes where they did not start.
                    type: integer
                  stragglersReplaced:
                    description: Stragglers replaced in a row. It is reset if all
                      workers keep pace an hour after the last.
                    type: integer
                  successorsWithdrawn:
                    description: Successors in a row that were withdrawn. Each doubles
                      the wait for the next.
                    type: integer
                  noSuccessorUntil:
                    format: date-time
                    type: string
                    description: No pod is started in a straggler's place until then,
                      after a successor was withdrawn.
                type: object
              usage:
                description: The job's GPU time, by pool. The times never go down.
                properties:
                  gpuSeconds:
                    additionalProperties:
                      type: number
                    description: GPU time held by scheduled pods, training or not,
                      up to `since`.
                    type: object
                  keptGpuSeconds:
                    additionalProperties:
                      type: number
                    description: GPU time spent on steps that were kept.
                    type: object
                  gpus:
                    additionalProperties:
                      type: integer
                    description: The GPUs that the job holds now.
                    type: object
                  since:
                    format: date-time
                    type: string
                    description: When `gpus` last changed.
                  countedSeconds:
                    description: 'The most that `clocks.keptSeconds` has been: steps
                      that are redone count once.'
                    type: number
                type: object
              pinnedImages:
                additionalProperties:
                  type: string
                description: The chart's images as this run first used them, by pool;
                  `*` is the chart's default.
                type: object
              protocol:
                description: The protocol number of the operator that pinned the images
                  and began the latest round.
                type: integer
              outdatedImage:
                type: string
                description: An image whose agent has a lower protocol number than
                  the operator. No round runs on it.
              current:
                description: The round in progress.
                properties:
                  members:
                    description: The round's workers, by rank.
                    items:
                      description: The pod of a worker in the current round.
                      properties:
                        name:
                          type: string
                        uid:
                          type: string
                        node:
                          type: string
                        address:
                          type: string
                        bootId:
                          type: string
                          description: The node's boot ID, which changes when the
                            node reboots.
                        rack:
                          type: integer
                          description: The number of the worker's rack, in the order
                            of ranks. Absent for the lead's rack.
                      required:
                      - name
                      - uid
                      - node
                      type: object
                    type: array
                  leadAddress:
                    description: The address at which the ranks meet.
                    type: string
                  startTime:
                    description: When the round began.
                    format: date-time
                    type: string
                  askedWorkers:
                    description: '`spec.workers` when the round began, less a scale-up
                      that was withheld.'
                    type: integer
                  snapshots:
                    description: '`spec.recovery.snapshots` when the round began.'
                    type: boolean
                  preflight:
                    description: '`spec.recovery.preflight` when the round began.'
                    type: boolean
                  replacesStragglers:
                    description: The operator would replace a worker that the preflight
                      finds slow.
                    type: boolean
                  knownCheckpoint:
                    type: object
                    description: The last checkpoint when the round began, which it
                      must find in the output folder.
                    x-kubernetes-preserve-unknown-fields: true
                  knownSnapshot:
                    type: object
                    description: The last snapshot when the round began.
                    x-kubernetes-preserve-unknown-fields: true
                  holders:
                    description: The addresses of earlier workers that may still hold
                      parts of that snapshot.
                    items:
                      type: string
                    type: array
                  setup:
                    type: object
                    description: 'How the trainer runs the round: `precision`, `microBatchSize`,
                      `activationCheckpointing`, `recomputedBlocks`, `tiledMlps`,
                      `offloadedBlocks`, `optimisations`, and the measured `allReduceBytesPerSecond`.'
                    x-kubernetes-preserve-unknown-fields: true
                  startupSeconds:
                    type: number
                    description: The time from the roster to the end of the first
                      step.
                  step:
                    type: integer
                    description: The last finished step, logged or not.
                  keptSeconds:
                    type: number
                    description: The time spent on steps that were kept, when the
                      round began.
                  stepSeconds:
                    type: number
                    description: The time of a step, as last reported.
                  checkpointStep:
                    type: integer
                    description: The latest checkpoint that this round has reported.
                  warnings:
                    description: The trainer's warnings that have been posted as Events.
                    items:
                      type: string
                    type: array
                  outages:
                    description: How often the round has had to wait for storage.
                    type: integer
                  storageOutage:
                    type: string
                    description: The first error of the storage outage that the round
                      is waiting out.
                  suspectStepsTold:
                    description: How many suspect steps have been posted as Events.
                    type: integer
                  lastSuspectStep:
                    type: integer
                    description: The latest suspect step that was posted, or held
                      against a node.
                  wrongWorkers:
                    description: The workers whose node has computed a second step
                      wrongly.
                    items:
                      description: A member's ending, and where that member ran.
                      properties:
                        ending:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        worker:
                          description: The pod that the ending comes from.
                          type: string
                        node:
                          type: string
                      required:
                      - ending
                      type: object
                    type: array
                  wrongNodesKept:
                    description: The nodes that the job stays on despite wrong results,
                      as posted in Events.
                    items:
                      type: string
                    type: array
                  layerMovesTold:
                    description: How many moves of layers from FP8 to BF16 have been
                      posted as Events.
                    type: integer
                  straggler:
                    description: A worker that was much slower than its peers at each
                      of the latest comparisons.
                    properties:
                      worker:
                        description: The pod's name.
                        type: string
                      node:
                        type: string
                      since:
                        description: When the first of those comparisons was made.
                        format: date-time
                        type: string
                      looks:
                        description: How many comparisons in a row found the worker
                          slow.
                        type: integer
                      step:
                        description: The latest logged step at the last comparison.
                        type: integer
                      slowdown:
                        type: number
                        description: The worker's compute time over its peers'. Absent
                          until the slowness has lasted.
                      successor:
                        type: integer
                        description: The serial of the pod that is to take the worker's
                          place.
                      successorSince:
                        format: date-time
                        type: string
                        description: When the successor was asked for.
                      response:
                        type: string
                        description: What the operator last said that it does about
                          the worker, or why the worker stays.
                    required:
                    - worker
                    - node
                    - since
                    - step
                    type: object
                  cause:
                    description: The best explanation so far of why the round is ending.
                    properties:
                      ending:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      worker:
                        description: The pod that the ending comes from.
                        type: string
                      node:
                        type: string
                    required:
                    - ending
                    type: object
                  endingSince:
                    format: date-time
                    type: string
                    description: When a cause was first seen.
                  stop:
                    description: The workers are asked to checkpoint and end the round.
                    type: boolean
                  handOver:
                    description: A snapshot will do in place of that checkpoint.
                    type: boolean
                  abortTime:
                    format: date-time
                    type: string
                    description: When the workers were told to end the round at once.
                required:
                - members
                - leadAddress
                - startTime
                - askedWorkers
                type: object
              placement:
                description: The pods that the job wants, all in one pool.
                properties:
                  pool:
                    type: string
                  group:
                    description: The value of the pods' `mptj.dev/group` label, and
                      the gang scheduler's name for them.
                    type: string
                  gangScheduler:
                    type: string
                    description: The gang scheduler that the pods were made for.
                  shape:
                    description: A digest of the settings that the pods were made
                      from.
                    type: string
                  serials:
                    description: The numbers that end the pods' names. A number that
                      leaves this list never returns.
                    items:
                      type: integer
                    type: array
                  shortSince:
                    format: date-time
                    type: string
                    description: Since when too few pods have had a node.
                  foreignLabels:
                    additionalProperties:
                      items:
                        type: string
                      type: array
                    description: Labels of other pools' nodes. The pods rule them
                      out, so that Kueue picks a right flavor.
                    type: object
                  ruledOutNodes:
                    description: The nodes that the group's first pods ruled out.
                      Kueue keeps to that for the whole group.
                    items:
                      type: string
                    type: array
                  deactivated:
                    type: string
                    description: The gang scheduler's message, while it has stopped
                      the group.
                  asking:
                    type: string
                    description: The group by which the job asks the gang scheduler
                      for the further workers of a scale-up.
                  specDigest:
                    type: string
                    description: A digest of the job's own pod settings and pools,
                      to tell an edit from a chart's change.
                  mostMebibytes:
                    type: integer
                    description: The most memory that a new worker requests, after
                      a larger request found no room.
                required:
                - pool
                - group
                - shape
                type: object
              givenUp:
                items:
                  description: A gang scheduler's object for some pods, such as a
                    Workload.
                  properties:
                    gangScheduler:
                      description: The gang scheduler that the object belongs to.
                      type: string
                    name:
                      description: The object's name, in the job's namespace.
                      type: string
                  required:
                  - gangScheduler
                  - name
                  type: object
                type: array
                description: Gang scheduler objects that the operator is still trying
                  to delete, each with its `gangScheduler` and `name`.
              search:
                description: The search for room since the last round began.
                properties:
                  tried:
                    description: Pools that had no room on this pass.
                    items:
                      type: string
                    type: array
                  passes:
                    description: Passes over all pools that found none.
                    type: integer
                  wrongLabels:
                    additionalProperties:
                      additionalProperties:
                        items:
                          type: string
                        type: array
                      type: object
                    description: 'By pool: the labels of the Kueue flavors that admitted
                      the job, and have no node there.'
                    type: object
                type: object
              size:
                description: The job's size when a round last had room for it.
                properties:
                  workers:
                    description: '`spec.workers` at that time.'
                    type: integer
                  least:
                    description: The fewest workers that the job could start on at
                      that time.
                    type: integer
                  group:
                    type: string
                    description: The group that a gang scheduler had admitted at that
                      time.
                  granted:
                    type: integer
                    description: A larger `spec.workers` that the gang scheduler has
                      shown room for.
                  refused:
                    type: integer
                    description: A larger `spec.workers` that the gang scheduler did
                      not admit.
                required:
                - workers
                - least
                type: object
              nextSerial:
                description: The number of the next pod.
                type: integer
              countedSerial:
                description: Pods below this number share in a failure to start that
                  was already counted.
                type: integer
              notBefore:
                format: date-time
                type: string
                description: No pod is made and no round begins until then.
              clocks:
                description: Origins of the deadline and of goodput. Both move forward
                  by the time spent suspended.
                properties:
                  activeSince:
                    format: date-time
                    type: string
                    description: The deadline counts from here.
                  trainingSince:
                    format: date-time
                    type: string
                    description: Goodput counts from here.
                  suspendedSince:
                    format: date-time
                    type: string
                    description: Set while the job is suspended.
                  keptSeconds:
                    description: Time spent on steps that were kept.
                    type: number
                type: object
            type: object
