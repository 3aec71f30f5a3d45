{{- define "mptj.fullname" -}}
{{- ternary .Release.Name (printf "%s-mptj" .Release.Name) (contains "mptj" .Release.Name) | trunc 50 | trimSuffix "-" -}}
{{- end -}}

{{- define "mptj.selectorLabels" -}}
app.kubernetes.io/name: mptj
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end -}}

{{- define "mptj.labels" -}}
{{ include "mptj.selectorLabels" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{- end -}}

{{- define "mptj.metadata" -}}
name: {{ include "mptj.fullname" . }}
namespace: {{ .Release.Namespace }}
labels:
  {{- include "mptj.labels" . | nindent 2 }}
{{- end -}}

{{/* Takes a list: the root context, and "operator" or "trainer". */}}
{{- define "mptj.image" -}}
{{- $root := first . -}}
{{- $part := last . -}}
{{- $image := (get $root.Values $part).image -}}
{{- $help := printf "Set %s.image.repository. Or run `make release REGISTRY=...` and install the chart that it pushes, which names its images, as docs/install.md shows." $part -}}
{{- required $help $image.repository }}:{{ $image.tag | default $root.Chart.AppVersion -}}
{{- end -}}

{{/* Takes a list: the root context, and the name of a switch. A switch that is missing is on. */}}
{{- define "mptj.isolates" -}}
{{- if dig (last .) true (first .).Values.networkPolicy }}true{{ end -}}
{{- end -}}

{{/* Who may reach a worker, besides other workers. */}}
{{- define "mptj.workerIngress" -}}
- from:
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: {{ quote .Release.Namespace }}
      podSelector:
        matchLabels:
          {{- include "mptj.selectorLabels" . | nindent 10 }}
  ports: [{port: 8471, protocol: TCP}]
{{- with .Values.networkPolicy.workerIngress }}
{{ toYaml . }}
{{- end }}
{{- end -}}

{{- define "mptj.config" -}}
{{- $pools := list -}}
{{- $yielding := list -}}
{{- range $pool := deepCopy .Values.pools -}}
  {{- $replaced := false -}}
  {{- range $extra := $.Values.extraPools -}}
    {{- if and (eq $pool.name $extra.name) $extra.gpu }}{{ $replaced = true }}{{ end -}}
  {{- end -}}
  {{- if not $pool.yields -}}
    {{- $pools = append $pools (omit $pool "yields") -}}
  {{- else if not $replaced -}}
    {{- $yielding = append $yielding (omit $pool "yields") -}}
  {{- end -}}
{{- end -}}
{{- range $extra := .Values.extraPools -}}
  {{- $known := false -}}
  {{- range $pool := concat $pools $yielding -}}
    {{- if eq $pool.name $extra.name -}}
      {{- $known = true -}}
      {{- range $key, $value := $extra }}{{ $_ := set $pool $key $value }}{{ end -}}
    {{- end -}}
  {{- end -}}
  {{- if not $known }}{{ $pools = append $pools $extra }}{{ end -}}
{{- end -}}
{{- toYaml (dict
  "namespace" .Release.Namespace
  "leaseName" (include "mptj.fullname" .)
  "watchNamespaces" .Values.watchNamespaces
  "image" (include "mptj.image" (list . "trainer"))
  "imagePullPolicy" .Values.trainer.image.pullPolicy
  "imagePullSecrets" .Values.trainer.imagePullSecrets
  "gangScheduler" .Values.gangScheduler
  "defaultQueue" .Values.defaultQueue
  "gpus" .Values.gpus
  "pools" (concat $pools $yielding)
  "openshift" (.Values.openshift | default false)
  "badNodes" (.Values.badNodes | default dict)
  "leavingTaints" (.Values.leavingTaints | default list)
  "leavingConditions" (.Values.leavingConditions | default list)
  "topologyLabels" (.Values.topologyLabels | default list)
  "jobLabels" (.Values.monitoring.jobLabels | default dict)
  "timing" .Values.timing
  "logLevel" .Values.operator.logLevel
) -}}
{{- if include "mptj.isolates" (list . "isolateJobs") }}
jobIngress:
  {{- include "mptj.workerIngress" . | nindent 2 }}
{{- end -}}
{{- end -}}

{{/* What the operator may do in a namespace that has jobs. */}}
{{- define "mptj.jobRules" -}}
- apiGroups: [mptj.dev]
  resources: [mixedprecisiontrainingjobs]
  verbs: [get, list, watch, delete]
- apiGroups: [mptj.dev]
  resources: [mixedprecisiontrainingjobs/status]
  verbs: [patch]
# For blockOwnerDeletion on its pods. The operator adds no finalizer.
- apiGroups: [mptj.dev]
  resources: [mixedprecisiontrainingjobs/finalizers]
  verbs: [update]
- apiGroups: [""]
  resources: [pods]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [""]
  resources: [events]
  verbs: [create]
{{- if include "mptj.isolates" (list . "isolateJobs") }}
- apiGroups: [networking.k8s.io]
  resources: [networkpolicies]
  verbs: [create, patch]
{{- end }}
{{- if eq .Values.gangScheduler "kueue" }}
- apiGroups: [kueue.x-k8s.io]
  resources: [workloads]
  verbs: [get, create, delete]
{{- else if eq .Values.gangScheduler "volcano" }}
- apiGroups: [scheduling.volcano.sh]
  resources: [podgroups]
  verbs: [create, patch, delete]
{{- end }}
{{- end -}}

{{- define "mptj.subjects" -}}
subjects:
  - kind: ServiceAccount
    name: {{ include "mptj.fullname" . }}
    namespace: {{ .Release.Namespace }}
{{- end -}}
