# Kafka -> this Collector -> the one spanguard replica beside it.
#
# Variables, whose defaults stand where they are used:
#   HOP_URL                 The hop's gRPC listener.
#   KAFKA_BROKER            host:port.
#   KAFKA_TOPIC             For spans. Create each topic before the consumers start.
#   KAFKA_LOGS_TOPIC        For logs.
#   KAFKA_METRICS_TOPIC     For metrics, which Kafka does not keep in order.
#
# To pass on another header, add it under `headers_setter` and to `metadata_keys`. One that the
# sender left out goes on empty, which the hop ignores, unless its entry has a `default_value`.
receivers:
  kafka:
    brokers: ["${env:KAFKA_BROKER:-kafka:9092}"]
    traces:
      topics: ["${env:KAFKA_TOPIC:-otlp_spans}"]
    logs:
      topics: ["${env:KAFKA_LOGS_TOPIC:-otlp_logs}"]
    metrics:
      topics: ["${env:KAFKA_METRICS_TOPIC:-otlp_metrics}"]
    group_id: spanguard
    initial_offset: earliest
    # An offset moves only once the replica has acknowledged the message.
    message_marking:
      after: true
      on_error: false
      on_permanent_error: true
    error_backoff:
      enabled: true
      initial_interval: 1s
      max_interval: 5s
      multiplier: 1.5
    # A message is only one trace, so many must be in flight to fill a request.
    partition_processing:
      independent: true
      max_in_flight:
        records: 256
        bytes: 16777216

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
  otlp_grpc/spanguard:
    endpoint: ${env:HOP_URL:-http://127.0.0.1:4317}
    tls: {insecure: true}
    auth: {authenticator: headers_setter}
    compression: none
    timeout: 30s
    retry_on_failure:
      initial_interval: 1s
      max_interval: 5s
      max_elapsed_time: 0s
    sending_queue:
      wait_for_result: true
      block_on_overflow: true
      sizer: bytes
      queue_size: 67108864
      batch:
        sizer: bytes
        min_size: 1048576
        max_size: 33554432
        flush_timeout: 100ms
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
    traces:
      receivers: [kafka]
      exporters: [otlp_grpc/spanguard]
    logs:
      receivers: [kafka]
      exporters: [otlp_grpc/spanguard]
    metrics:
      receivers: [kafka]
      exporters: [otlp_grpc/spanguard]
