{{- $scheme := include "spanguard.scheme" . | upper }}
{{- include "spanguard.fits" (dict "values" .Values "setting" "memory_limit" "fallback" "512MiB" "named" "resources.limits.memory" "room" (dig "limits" "memory" "" (.Values.resources | default dict))) }}
{{- include "spanguard.fits" (dict "values" .Values "setting" "disk_limit" "fallback" "2GiB" "named" "persistence.size" "room" .Values.persistence.size) }}
{{- /* Kubernetes refuses another size too, but only after Helm has applied the new disk_limit. */}}
{{- with lookup "apps/v1" "StatefulSet" .Release.Namespace (include "spanguard.name" .) }}
{{- $size := (first .spec.volumeClaimTemplates).spec.resources.requests.storage }}
{{- if ne (include "spanguard.bytes" $size) (include "spanguard.bytes" $.Values.persistence.size) }}
{{- fail (printf "persistence.size is %s in the cluster, and an upgrade alone cannot change it: see SpanguardDiskFilling in docs/runbooks.md" $size) }}
{{- end }}
{{- end }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ include "spanguard.name" . }}
  labels: {{- include "spanguard.labels" . | nindent 4 }}
spec:
  serviceName: {{ include "spanguard.name" . }}-headless
  replicas: {{ .Values.replicas }}
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "spanguard.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "spanguard.labels" . | nindent 8 }}
        {{- with .Values.podLabels }}{{ toYaml . | nindent 8 }}{{ end }}
      annotations:
        checksum/settings: {{ omit .Values.settings "rules" | toYaml | sha256sum | quote }}
        {{- with .Values.collector.config }}
        checksum/collector: {{ sha256sum . | quote }}
        {{- end }}
        {{- with .Values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      # Service links are variables named SPANGUARD_*, which is how the hop's settings are named.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ .Values.terminationGracePeriodSeconds }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      {{- range $key := list "imagePullSecrets" "nodeSelector" "tolerations" "affinity" }}
      {{- with index $.Values $key }}
      {{ $key }}: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
      containers:
        - name: spanguard
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [serve, --config, /etc/spanguard/spanguard.yaml]
          env:
            {{- range $setting, $reference := .Values.secrets }}
            - name: SPANGUARD_{{ upper $setting }}
              valueFrom:
                secretKeyRef: {{- toYaml $reference | nindent 18 }}
            {{- end }}
            {{- with .Values.extraEnv }}{{ toYaml . | nindent 12 }}{{ end }}
          ports:
            - {name: otlp-grpc, containerPort: 4317}
            - {name: otlp-http, containerPort: 4318}
            - {name: admin, containerPort: 9464}
          # A start replays the spool first.
          startupProbe:
            httpGet: {path: /healthz, port: admin, scheme: {{ $scheme }}}
            periodSeconds: 2
            failureThreshold: 150
          # A replica that refuses for disk or memory leaves the Services, and must stay up to empty.
          readinessProbe:
            httpGet: {path: /readyz, port: admin, scheme: {{ $scheme }}}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /healthz, port: admin, scheme: {{ $scheme }}}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:
              exec:
                command: [sleep, {{ .Values.stopDelaySeconds | quote }}]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources: {{- toYaml .Values.resources | nindent 12 }}
          volumeMounts:
            - {name: data, mountPath: /var/lib/spanguard}
            - {name: settings, mountPath: /etc/spanguard, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            {{- with .Values.extraVolumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
        {{- if .Values.collector.config }}
        # It has no stop delay, so it hands over its partitions while the hop still accepts.
        - name: collector
          image: {{ quote .Values.collector.image }}
          args: [--config=/etc/spanguard/collector.yaml]
          env: {{- toYaml .Values.collector.env | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources: {{- toYaml .Values.collector.resources | nindent 12 }}
          volumeMounts:
            - {name: settings, mountPath: /etc/spanguard, readOnly: true}
        {{- end }}
      volumes:
        - name: settings
          configMap:
            name: {{ include "spanguard.name" . }}
        - name: tmp
          emptyDir: {}
        {{- with .Values.extraVolumes }}{{ toYaml . | nindent 8 }}{{ end }}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.persistence.storageClassName }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests:
            storage: {{ .Values.persistence.size }}
