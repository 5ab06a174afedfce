# The first trial: your path stays as it is, and `spanguard serve --mode observe` gets a copy.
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
  # The headers by which senders pick a tenant or a project. `metadata_keys` must list them too.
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

# With `insecure`, the URL's scheme decides: https:// still uses TLS.
exporters:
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
  otlp_grpc/spanguard:
    endpoint: ${env:HOP_URL:-http://127.0.0.1:14317}
    tls: {insecure: true}
    auth: {authenticator: headers_setter}
    # A full queue is an error to the sender, who then sends the backend the same spans again.
    # So the queue must empty even while the hop is dead or hangs: no retries, a short timeout,
    # and large batches. These settings shed 20 MiB every 2 seconds.
    timeout: 2s
    retry_on_failure:
      enabled: false
    sending_queue:
      sizer: bytes
      queue_size: 268435456
      num_consumers: 20
      batch:
        sizer: bytes
        min_size: 1048576
        max_size: 33554432
        partition:
          metadata_keys:
            - x-scope-orgid
            - x-project-name
            - langsmith-project
            - x-honeycomb-dataset
            - x-langfuse-ingestion-version
            - x-mlflow-experiment-id
            - x-mlflow-workspace

service:
  extensions: [headers_setter]
  pipelines:
    # Samplers and filters go in this pipeline only, so that the copy is whole.
    traces:
      receivers: [otlp]
      exporters: [otlp_grpc/backend]
    traces/mirror:
      receivers: [otlp]
      exporters: [otlp_grpc/spanguard]
    # Some instrumentations put model messages in log records, which the checks read too.
    logs:
      receivers: [otlp]
      exporters: [otlp_grpc/backend, otlp_grpc/spanguard]
    metrics:
      receivers: [otlp]
      exporters: [otlp_grpc/backend]
