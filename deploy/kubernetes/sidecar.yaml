# spanguard beside a Collector in one pod. The Collector keeps 4317 and 4318, and the hop takes
# 14317 and 14318 on loopback. Keep it to one replica: a hop must see all of a trace.
#
#   kubectl create configmap collector --from-file=deploy/collector/inline.yaml
#   kubectl create secret generic spanguard --from-literal=admin-token="$(openssl rand -hex 16)"
apiVersion: v1
kind: Service
metadata:
  name: collector
spec:
  clusterIP: None
  selector: {app: collector}
  ports:
    - {name: otlp-grpc, port: 4317, appProtocol: grpc}
    - {name: otlp-http, port: 4318}
    - {name: admin, port: 9464}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: collector
spec:
  serviceName: collector
  replicas: 1
  selector:
    matchLabels: {app: collector}
  template:
    metadata:
      labels: {app: collector}
    spec:
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      # As a restartable init container (Kubernetes 1.29 or newer), the hop starts before the
      # Collector and stops after it, so the Collector can empty its queue.
      initContainers:
        - name: spanguard
          image: spanguard:0.1.0
          restartPolicy: Always
          env:
            - {name: SPANGUARD_GRPC_LISTEN, value: "127.0.0.1:14317"}
            - {name: SPANGUARD_HTTP_LISTEN, value: "127.0.0.1:14318"}
            - {name: SPANGUARD_FORWARD, value: "http://your-backend:4317"}
            - name: SPANGUARD_ADMIN_TOKEN
              valueFrom:
                secretKeyRef: {name: spanguard, key: admin-token}
          ports:
            - {name: admin, containerPort: 9464}
          # /readyz fails on a full disk, which the hop must stay up to empty.
          startupProbe:
            httpGet: {path: /healthz, port: 9464}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: 9464}
            timeoutSeconds: 5
            failureThreshold: 6
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          resources:
            requests: {cpu: 250m, memory: 640Mi}
            limits: {memory: 640Mi}
          volumeMounts:
            - {name: data, mountPath: /var/lib/spanguard}
      containers:
        - name: collector
          image: otel/opentelemetry-collector-contrib:0.165.0
          args: [--config=/etc/collector/inline.yaml]
          env:
            - {name: COLLECTOR_GRPC_LISTEN, value: ":4317"}
            - {name: COLLECTOR_HTTP_LISTEN, value: ":4318"}
            - {name: HOP_URL, value: "http://127.0.0.1:14317"}
          ports:
            - {name: otlp-grpc, containerPort: 4317}
            - {name: otlp-http, containerPort: 4318}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: collector, mountPath: /etc/collector, readOnly: true}
      volumes:
        - name: collector
          configMap: {name: collector}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 4Gi}
