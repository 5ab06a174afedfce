# Agents -> this Collector -> a fleet of spanguard replicas, chosen by trace id.
# Any number of these Collectors agree on the routes, as long as they resolve the same addresses.
#
# Variables, whose defaults stand where they are used:
#   COLLECTOR_GRPC_LISTEN   Where agents send gRPC; `:4317` is every interface, IPv4 and IPv6.
#   COLLECTOR_HTTP_LISTEN   The same for HTTP.
#   HOP_HOSTNAME            The name that resolves to the replicas.
#   HOP_PORT                Their gRPC port.
#   REPLICA_WAIT            How long a batch waits for a sick replica. Keep it at --grace or below.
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

exporters:
  load_balancing: &replicas
    routing_key: traceID
    resolver:
      dns:
        hostname: ${env:HOP_HOSTNAME:-spanguard-headless}
        port: "${env:HOP_PORT:-4317}"
    protocol:
      otlp:
        tls: {insecure: true}
        auth: {authenticator: headers_setter}
        compression: none
        timeout: 10s
        # A replica's own queue would be dropped when the replica is removed.
        sending_queue: {enabled: false}
        # These retries repeat only the share of the replica that failed.
        retry_on_failure:
          initial_interval: 1s
          max_interval: 2s
          max_elapsed_time: 0s
    # Only this ends those retries, even once their replica has left the routes. It is long enough
    # for a replica to recover or leave, and short enough that the fleet still expects the spans.
    timeout: ${env:REPLICA_WAIT:-30s}
    # These route the batch anew, so nothing is lost, but the other replicas get their share again.
    retry_on_failure:
      enabled: true
      initial_interval: 1s
      max_interval: 5s
      max_elapsed_time: 0s
    sending_queue: &queue
      enabled: true
      sizer: bytes
      queue_size: 268435456
      # Each batch that waits for a sick replica takes one.
      num_consumers: 256
      # A batch is divided among the replicas, and small requests cost them more per span.
      batch:
        sizer: bytes
        min_size: 4194304
        max_size: 33554432
        flush_timeout: 500ms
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
  load_balancing/metrics:
    <<: *replicas
    routing_key: resource
    sending_queue:
      <<: *queue
      num_consumers: 1

service:
  extensions: [headers_setter]
  pipelines:
    traces:
      receivers: [otlp]
      exporters: [load_balancing]
    # The exporter hashes a log record's trace id as text and a span's as bytes, so the two often
    # reach different replicas.
    logs:
      receivers: [otlp]
      exporters: [load_balancing]
    metrics:
      receivers: [otlp]
      exporters: [load_balancing/metrics]
