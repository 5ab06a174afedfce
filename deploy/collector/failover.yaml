# Through spanguard while it answers, and straight to the backend, unchecked, while it does not.
# Run the hop with `--diverted-for 15s`, which is longer than `retry_interval` below.
#
# Variables, whose defaults stand where they are used:
#   COLLECTOR_GRPC_LISTEN   Where agents send gRPC; `:4317` is every interface, IPv4 and IPv6.
#   COLLECTOR_HTTP_LISTEN   The same for HTTP.
#   HOP_URL                 The hop's gRPC listener.
#   BACKEND_URL             Your backend's gRPC listener.
#   BACKEND_MAX_BYTES       Larger requests are divided, and a single span above it is dropped.
#
# To pass on another header, add it under `headers_setter` and to `metadata_keys`. One that the
# sender left out goes on empty, which the hop ignores, unless its entry has a `default_value`.
receivers:
  # It takes 32 MiB, as the hop does.
  otlp:
    protocols:
      grpc:
        endpoint: ${env:COLLECTOR_GRPC_LISTEN:-127.0.0.1:4317}
        max_recv_msg_size_mib: 32
        include_metadata: true
      http:
        endpoint: ${env:COLLECTOR_HTTP_LISTEN:-127.0.0.1:4318}
        max_request_body_size: 33554432
        include_metadata: true

extensions:
  # The headers by which senders pick a tenant or a project.
  headers_setter:
    headers:
      - {action: upsert, key: x-scope-orgid, from_context: x-scope-orgid}
      - {action: upsert, key: x-project-name, from_context: x-project-name}
      - {action: upsert, key: langsmith-project, from_context: langsmith-project}
      - {action: upsert, key: x-honeycomb-dataset, from_context: x-honeycomb-dataset}
      - action: upsert
        key: x-langfuse-ingestion-version
        from_context: x-langfuse-ingestion-version
      - {action: upsert, key: x-mlflow-experiment-id, from_context: x-mlflow-experiment-id}
      - {action: upsert, key: x-mlflow-workspace, from_context: x-mlflow-workspace}

connectors:
  failover:
    priority_levels:
      - [traces/spanguard]
      - [traces/direct]
    retry_interval: 10s
  failover/logs:
    priority_levels:
      - [logs/spanguard]
      - [logs/direct]
    retry_interval: 10s

# With `insecure`, the URL's scheme decides: https:// still uses TLS.
exporters:
  otlp_grpc/spanguard:
    endpoint: ${env:HOP_URL:-http://127.0.0.1:14317}
    tls: {insecure: true}
    auth: {authenticator: headers_setter}
    # The connector sees a failure only if the exporter neither queues nor retries.
    timeout: 3s
    sending_queue:
      enabled: false
    retry_on_failure:
      enabled: false
  otlp_grpc/backend:
    endpoint: ${env:BACKEND_URL:-http://127.0.0.1:24317}
    tls: {insecure: true}
    auth: {authenticator: headers_setter}
    sending_queue:
      sizer: bytes
      queue_size: 268435456
      # Larger requests are divided, since a stock gRPC server refuses them for good.
      batch:
        sizer: bytes
        min_size: 0
        max_size: ${env:BACKEND_MAX_BYTES:-4194304}

service:
  extensions: [headers_setter]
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
    # Some instrumentations put model messages in log records, which the checks read too.
    logs:
      receivers: [otlp]
      exporters: [failover/logs]
    logs/spanguard:
      receivers: [failover/logs]
      exporters: [otlp_grpc/spanguard]
    logs/direct:
      receivers: [failover/logs]
      exporters: [otlp_grpc/backend]
    metrics:
      receivers: [otlp]
      exporters: [otlp_grpc/backend]
