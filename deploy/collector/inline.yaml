# Agents -> this Collector -> spanguard -> your backend, which is spanguard's --forward.
#
# Variables, whose defaults stand where they are used:
#   COLLECTOR_GRPC_LISTEN   Where agents send gRPC; `:4317` is every interface, IPv4 and IPv6.
#   COLLECTOR_HTTP_LISTEN   The same for HTTP.
#   HOP_URL                 The hop's gRPC listener.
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
  otlp_grpc/spanguard: &hop
    endpoint: ${env:HOP_URL:-http://127.0.0.1:14317}
    tls: {insecure: true}
    auth: {authenticator: headers_setter}
    timeout: 30s
    # The default gives up after 5 minutes. With 0, only a full queue ends the wait for the hop.
    retry_on_failure:
      max_interval: 5s
      max_elapsed_time: 0s
    sending_queue: &queue
      sizer: bytes
      queue_size: 268435456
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
  # One request at a time, because many stores reject a sample that is older than their last.
  otlp_grpc/metrics:
    <<: *hop
    sending_queue:
      <<: *queue
      num_consumers: 1

service:
  extensions: [headers_setter]
  pipelines:
    traces:
      receivers: [otlp]
      exporters: [otlp_grpc/spanguard]
    # Some instrumentations put model messages in log records, which the checks read too.
    logs:
      receivers: [otlp]
      exporters: [otlp_grpc/spanguard]
    metrics:
      receivers: [otlp]
      exporters: [otlp_grpc/metrics]
