# Through spanguard while it answers, and straight to the backend, unchecked, while it does not.
# Run the hop with `--diverted-for 15s`, which is longer than `retry_interval` below.
receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:COLLECTOR_GRPC_LISTEN:-127.0.0.1:4317}
      http:
        endpoint: ${env:COLLECTOR_HTTP_LISTEN:-127.0.0.1:4318}

connectors:
  failover:
    priority_levels:
      - [traces/spanguard]
      - [traces/direct]
    retry_interval: 10s

# With `insecure`, the URL's scheme decides: https:// still uses TLS.
exporters:
  otlp_grpc/spanguard:
    endpoint: ${env:HOP_URL:-http://127.0.0.1:14317}
    tls: {insecure: true}
    # The connector sees a failure only if the exporter neither queues nor retries.
    timeout: 3s
    sending_queue:
      enabled: false
    retry_on_failure:
      enabled: false
  otlp_grpc/backend:
    endpoint: ${env:BACKEND_URL:-http://127.0.0.1:24317}
    tls: {insecure: true}

service:
  pipelines:
    traces:
      receivers: [otlp]
      exporters: [failover]
    traces/spanguard:
      receivers: [failover]
      exporters: [otlp_grpc/spanguard]
    traces/direct:
      receivers: [failover]
      exporters: [otlp_grpc/backend]
