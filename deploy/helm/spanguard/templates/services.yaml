apiVersion: v1
kind: Service
metadata:
  name: {{ include "spanguard.name" . }}
  labels: {{- include "spanguard.labels" . | nindent 4 }}
spec:
  selector: {{- include "spanguard.selector" . | nindent 4 }}
  ports:
    - {name: admin, port: 9464}
    {{- /* Spread over replicas at random, a trace's spans would look lost. */}}
    {{- if le (int .Values.replicas) 1 }}
    {{- include "spanguard.otlpPorts" . | nindent 4 }}
    {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "spanguard.name" . }}-headless
  labels:
    {{- include "spanguard.labels" . | nindent 4 }}
    app.kubernetes.io/component: replicas
spec:
  clusterIP: None
  selector: {{- include "spanguard.selector" . | nindent 4 }}
  ports:
    - {name: admin, port: 9464}
    {{- include "spanguard.otlpPorts" . | nindent 4 }}
