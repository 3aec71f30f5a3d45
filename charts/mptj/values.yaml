# A comment that starts with two dashes describes the value below it in docs/values.md.

operator:
  image:
    # -- The operator's image. A released chart sets this; a checkout's chart requires it.
    repository: ""
    # -- Empty means the chart's `appVersion`.
    tag: ""
    # -- The operator's pull policy.
    pullPolicy: IfNotPresent
  # -- Pull secrets in the release's namespace, as `[{name: ...}]`.
  imagePullSecrets: []
  # -- One replica leads, and the others stand by.
  replicas: 2
  # -- `debug`, `info`, `warning` or `error`. Logs are JSON lines.
  logLevel: info
  # -- Each replica's resources.
  resources:
    requests: {cpu: 100m, memory: 192Mi}
    limits: {memory: 1Gi}
  # -- The operator's PriorityClass.
  priorityClassName: ""
  # -- The operator's node selector.
  nodeSelector: {}
  # -- The operator's tolerations.
  tolerations: []
  # -- Replaces the default affinity, which spreads the replicas over nodes.
  affinity: {}
  # -- More labels for the operator's pods.
  podLabels: {}
  # -- More annotations for the operator's pods.
  podAnnotations: {}

trainer:
  image:
    # -- The trainer's image. A released chart sets this; a checkout's chart requires it.
    repository: ""
    # -- Empty means the chart's `appVersion`. A job keeps the image of its first round.
    tag: ""
    # -- The workers' pull policy.
    pullPolicy: IfNotPresent
  # -- Pull secrets, as `[{name: ...}]`. Each must exist in every job's namespace.
  imagePullSecrets: []

# -- The namespaces to serve, with a Role in each. Empty means all, with a ClusterRole.
watchNamespaces: []

crd:
  # -- Install and upgrade the CRD. Uninstalling keeps the CRD and all jobs.
  install: true

rbac:
  # -- Let the built-in `view` role read jobs, and `edit` and `admin` write them.
  aggregateRoles: true

networkPolicy:
  # -- Let only a job's own pods, and the operator on port 8471, reach its workers.
  isolateJobs: true
  # -- More ingress rules for workers, such as for scraping a sidecar.
  workerIngress: []
  # -- Let only the release's namespace and `metricsNamespaces` reach the operator's `/metrics`.
  isolateMetrics: true
  # -- Other namespaces that may scrape the operator.
  metricsNamespaces:
    - monitoring
    - prometheus
    - observability
    - kube-system
    - gmp-system
    - gke-gmp-system
    - cattle-monitoring-system
    - openshift-monitoring
    - openshift-user-workload-monitoring
  # -- NetworkPolicy peers that may scrape the operator, in place of any namespaces.
  metricsFrom: []
  # -- Also limit the workers' and the operator's egress. Needed in a default-deny cluster.
  enabled: false
  # -- With `enabled`: the namespaces that have jobs. Empty means `watchNamespaces`.
  namespaces: []
  # -- With `enabled`: the workers' egress rules, besides DNS and each other. The default allows all
  # HTTPS.
  workerEgress:
    - ports: [{port: 443, protocol: TCP}]
  # -- With `enabled`: the operator's egress rules for the API server.
  apiServerEgress:
    - ports: [{port: 443, protocol: TCP}, {port: 6443, protocol: TCP}]

# -- `none`, `kueue` or `volcano`.
gangScheduler: none
# -- The gang scheduler's queue for jobs that name none.
defaultQueue: ""

# -- Set no user or group id on pods, because OpenShift assigns its own.
openshift: false

badNodes:
  # -- Bar a node for all jobs once jobs in this many namespaces have had GPU faults or wrong
  # results there. Until then, jobs only prefer other nodes. 0 means never.
  namespacesToBar: 0
  # -- Keep jobs off bad nodes by labelling the nodes, as Karpenter needs. Lets the operator patch
  # nodes.
  label: false

# -- Keys of taints that announce a node's removal. A job saves and leaves such a node.
leavingTaints:
  - karpenter.sh/disrupted
  - ToBeDeletedByClusterAutoscaler
  - cloud.google.com/impending-node-termination
  - aws-node-termination-handler/spot-itn
  - aws-node-termination-handler/asg-lifecycle-termination

# -- Conditions that mark a node as broken, as `Type` or `Type=False`. A job saves, and stays off
# the node until the condition clears.
leavingConditions:
  # EKS's node monitoring agent
  - AcceleratedHardwareReady=False
  # node-problem-detector, and its GPU checks on AKS
  - KernelDeadlock
  - ReadonlyFilesystem
  - XfsShutdown
  - CperHardwareErrorFatal
  - GPUMissing
  - NVLinkStatusInactive
  - XIDErrors
  # NVSentinel, which sets a condition only for a fatal fault
  - GpuDriverWatch
  - GpuInforomWatch
  - GpuMcuWatch
  - GpuMemWatch
  - GpuNvlinkWatch
  - GpuNvswitchFatalWatch
  - GpuPcieWatch
  - GpuPmuWatch
  - GpuPowerWatch
  - GpuSmWatch
  - GpuThermalWatch
  - GpuXidError
  - SysLogsGPUFallenOff
  - SysLogsSXIDError
  - SysLogsXIDError

# -- Node labels for location, widest first. Nearby workers get neighbouring ranks, and a snapshot's
# second copy is kept elsewhere. Unused labels are ignored.
topologyLabels:
  - topology.kubernetes.io/zone
  - cloud.google.com/gce-topology-block
  - cloud.google.com/gce-topology-subblock
  - topology.k8s.aws/network-node-layer-1
  - topology.k8s.aws/network-node-layer-2
  - topology.k8s.aws/network-node-layer-3

# -- GPUs to add to the catalogue: `name`, `memoryGib`, and optionally `bf16Tflops` (dense), `fp8`,
# `devicePattern` and `source`.
gpus: []

# -- Pools to add after `pools`, or to merge into them by `name`.
extraPools: []

# -- Pools, in order of preference. See docs/scheduling.md.
pools:
  # GPU Feature Discovery's label is exact: MIG and time-slicing add a suffix to it. It exists only
  # once a node is up, so the clouds' own labels count for as long as it is absent.
  - name: h100
    family: h100
    gpu: h100
    tolerations: &tolerations
      - {key: nvidia.com/gpu, operator: Exists}
      - {key: sku, operator: Equal, value: gpu}
      - {key: kubernetes.azure.com/scalesetpriority, operator: Equal, value: spot}
    nodeSelectorTerms:
      - matchExpressions:
          - {key: nvidia.com/gpu.product, operator: In, values: [NVIDIA-H100-80GB-HBM3]}
          - &unpartitioned {key: cloud.google.com/gke-gpu-partition-size, operator: DoesNotExist}
          - &unshared {key: cloud.google.com/gke-gpu-sharing-strategy, operator: DoesNotExist}
      - matchExpressions:
          - key: cloud.google.com/gke-accelerator
            operator: In
            values: [nvidia-h100-80gb, nvidia-h100-mega-80gb]
          - &undiscovered {key: nvidia.com/gpu.product, operator: DoesNotExist}
          - *unpartitioned
          - *unshared
      - matchExpressions:
          - key: node.kubernetes.io/instance-type
            operator: In
            values: [p5.48xlarge, p5.4xlarge, Standard_ND96isr_H100_v5]
          - *undiscovered
  - name: h100-nvl
    family: h100
    gpu: h100-nvl
    tolerations: *tolerations
    nodeSelectorTerms:
      - matchExpressions:
          - {key: nvidia.com/gpu.product, operator: In, values: [NVIDIA-H100-NVL]}
      - matchExpressions:
          - key: node.kubernetes.io/instance-type
            operator: In
            values: [Standard_NC40ads_H100_v5, Standard_NC80adis_H100_v5]
          - *undiscovered
  - name: h100-pcie
    family: h100
    gpu: h100-pcie
    tolerations: *tolerations
    nodeSelectorTerms:
      - matchExpressions:
          - {key: nvidia.com/gpu.product, operator: In, values: [NVIDIA-H100-PCIe]}
  - name: a100-80gb
    family: a100
    gpu: a100-80gb
    tolerations: *tolerations
    nodeSelectorTerms:
      - matchExpressions:
          - key: nvidia.com/gpu.product
            operator: In
            values: [NVIDIA-A100-SXM4-80GB, NVIDIA-A100-80GB-PCIe]
          - *unpartitioned
          - *unshared
      - matchExpressions:
          - {key: cloud.google.com/gke-accelerator, operator: In, values: [nvidia-a100-80gb]}
          - *undiscovered
          - *unpartitioned
          - *unshared
      - matchExpressions:
          - key: node.kubernetes.io/instance-type
            operator: In
            values:
              - p4de.24xlarge
              - Standard_ND96amsr_A100_v4
              - Standard_NC24ads_A100_v4
              - Standard_NC48ads_A100_v4
              - Standard_NC96ads_A100_v4
          - *undiscovered
  - name: a100-40gb
    family: a100
    gpu: a100-40gb
    tolerations: *tolerations
    nodeSelectorTerms:
      - matchExpressions:
          - key: nvidia.com/gpu.product
            operator: In
            values: [NVIDIA-A100-SXM4-40GB, A100-SXM4-40GB, NVIDIA-A100-PCIE-40GB]
          - *unpartitioned
          - *unshared
      - matchExpressions:
          - {key: cloud.google.com/gke-accelerator, operator: In, values: [nvidia-tesla-a100]}
          - *undiscovered
          - *unpartitioned
          - *unshared
      - matchExpressions:
          - key: node.kubernetes.io/instance-type
            operator: In
            values: [p4d.24xlarge, Standard_ND96asr_v4]
          - *undiscovered
  # These yield to `extraPools`, where earlier values may describe the same nodes: they come after
  # the pools added there, and an entry with their name and a `gpu` replaces them whole.
  - name: h200
    family: h200
    gpu: h200
    yields: true
    tolerations: *tolerations
    nodeSelectorTerms:
      - matchExpressions:
          - {key: nvidia.com/gpu.product, operator: In, values: [NVIDIA-H200]}
          - *unpartitioned
          - *unshared
      - matchExpressions:
          - {key: cloud.google.com/gke-accelerator, operator: In, values: [nvidia-h200-141gb]}
          - *undiscovered
          - *unpartitioned
          - *unshared
      - matchExpressions:
          - key: node.kubernetes.io/instance-type
            operator: In
            values: [p5e.48xlarge, p5en.48xlarge, Standard_ND96isr_H200_v5]
          - *undiscovered
  - name: b200
    family: b200
    gpu: b200
    yields: true
    tolerations: *tolerations
    nodeSelectorTerms:
      - matchExpressions:
          - {key: nvidia.com/gpu.product, operator: In, values: [NVIDIA-B200]}
          - *unpartitioned
          - *unshared
      - matchExpressions:
          - {key: cloud.google.com/gke-accelerator, operator: In, values: [nvidia-b200]}
          - *undiscovered
          - *unpartitioned
          - *unshared
      - matchExpressions:
          - key: node.kubernetes.io/instance-type
            operator: In
            values: [p6-b200.48xlarge]
          - *undiscovered
  - name: cpu

timing:
  # -- Seconds that a job may hold too few workers in a pool before releasing them.
  placement: 30
  # -- Replaces `placement` in an `autoscaled` pool.
  autoscaledPlacement: 900
  # -- Seconds to wait for all workers to report after a round is aborted. Keep this longer than the
  # cluster takes to mark a lost node not ready.
  ending: 60
  # -- Seconds of failed polls after which a job's `Reachable` condition turns false.
  unreachable: 30
  # -- Seconds that a finished job's workers have to exit before deletion.
  exit: 60
  # -- Seconds between polls of a lead worker. Other workers are polled a fifth as often. Polling
  # slows down beyond 250 running jobs.
  poll: 2
  # -- Minimum seconds between progress updates in a job's status. Grows to keep all jobs within
  # five updates a second. Metrics are not delayed.
  progress: 5
  # -- Seconds until a standby replaces a dead leader.
  lease: 15

monitoring:
  # -- Put `prometheus.io/scrape` and `prometheus.io/port` on the operator's pods.
  scrapeAnnotations: true
  # -- Job labels to copy to `mptj_job_info`, as `metric label: job label`. The fleet dashboard sums
  # costs by `team`.
  jobLabels:
    team: team
  serviceMonitor:
    # -- Create a ServiceMonitor. Needs the Prometheus Operator.
    enabled: false
    # -- The ServiceMonitor's labels. kube-prometheus-stack selects by `release`.
    labels: {}
    # -- How often to scrape.
    interval: 15s
  alerts:
    # -- Create a PrometheusRule. Needs the Prometheus Operator.
    enabled: false
    # -- The PrometheusRule's labels.
    labels: {}
    # -- Where you host docs/runbook.md, for the alerts to link to.
    runbookUrl: ""
  dashboards:
    # -- Create ConfigMaps for Grafana's sidecar.
    enabled: true
    # -- The ConfigMaps' namespace. Empty means the release's.
    namespace: ""
    # -- The labels by which the sidecar finds the ConfigMaps.
    labels:
      grafana_dashboard: "1"
    # -- The ConfigMaps' annotations, such as the sidecar's folder.
    annotations: {}
