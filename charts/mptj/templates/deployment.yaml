apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "mptj.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.operator.replicas }}
  {{- /* Not `strategy: Recreate`: server-side apply can't switch a live Deployment to it. The Lease allows one writer. */}}
  selector:
    matchLabels:
      {{- include "mptj.selectorLabels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "mptj.labels" . | fromYaml) .Values.operator.podLabels | toYaml | nindent 8 }}
      annotations:
        checksum/config: {{ include "mptj.config" . | sha256sum }}
        {{- if .Values.monitoring.scrapeAnnotations }}
        prometheus.io/scrape: "true"
        prometheus.io/port: "8080"
        {{- end }}
        {{- with .Values.operator.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      serviceAccountName: {{ include "mptj.fullname" . }}
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        {{- if not .Values.openshift }}
        runAsUser: 65532
        runAsGroup: 65532
        {{- end }}
        seccompProfile: {type: RuntimeDefault}
      {{- range $key := list "imagePullSecrets" "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
      {{- with get $.Values.operator $key }}
      {{- toYaml (dict $key .) | nindent 6 }}
      {{- end }}
      {{- end }}
      {{- if not .Values.operator.affinity }}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    {{- include "mptj.selectorLabels" . | nindent 20 }}
      {{- end }}
      containers:
        - name: operator
          image: {{ include "mptj.image" (list . "operator") | quote }}
          imagePullPolicy: {{ .Values.operator.image.pullPolicy }}
          command: [python, -m, mptj_operator]
          ports:
            - {name: metrics, containerPort: 8080}
          startupProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            timeoutSeconds: 10
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            {{- toYaml .Values.operator.resources | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/mptj-operator, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: config
          configMap:
            name: {{ include "mptj.fullname" . }}
        - name: tmp
          emptyDir: {sizeLimit: 16Mi}
{{- if gt (int .Values.operator.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "mptj.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "mptj.selectorLabels" . | nindent 6 }}
{{- end }}
