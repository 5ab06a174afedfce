{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "spanguard.name" . }}
  labels:
    {{- include "spanguard.labels" . | nindent 4 }}
    {{- with .Values.serviceMonitor.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels:
      {{- include "spanguard.selector" . | nindent 6 }}
      app.kubernetes.io/component: replicas
  endpoints:
    - port: admin
      # An agent's `namespace` must not give way to the pod's.
      honorLabels: true
      interval: {{ .Values.serviceMonitor.interval }}
      scheme: {{ include "spanguard.scheme" . }}
      {{- with .Values.serviceMonitor.tlsConfig }}
      tlsConfig: {{- toYaml . | nindent 8 }}
      {{- end }}
      relabelings:
        - {targetLabel: job, replacement: spanguard}
        # A pod's name, like its counters, survives a restart. Its address does not.
        - {targetLabel: instance, sourceLabels: [__meta_kubernetes_pod_name]}
{{- end }}
