# Agents -> this Collector -> Kafka, partitioned by trace id. fleet-kafka-consumer.yaml reads it.
#
# Variables, whose defaults stand where they are used:
#   COLLECTOR_GRPC_LISTEN   Where agents send gRPC; `:4317` is every interface, IPv4 and IPv6.
#   COLLECTOR_HTTP_LISTEN   The same for HTTP.
#   KAFKA_BROKER            host:port.
#   KAFKA_TOPIC             For spans. Create each topic before the consumers start.
#   KAFKA_LOGS_TOPIC        For logs.
#   KAFKA_METRICS_TOPIC     For metrics, which Kafka does not keep in order.
#   KAFKA_MAX_MESSAGE_BYTES At most the topics' max.message.bytes; 33564432 for spans of 32 MiB.
#   KAFKA_MAX_BATCH_BYTES   10 kB less than that. A single span above it is dropped.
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

exporters:
  kafka:
    brokers: ["${env:KAFKA_BROKER:-kafka:9092}"]
    traces:
      topic: ${env:KAFKA_TOPIC:-otlp_spans}
    logs:
      topic: ${env:KAFKA_LOGS_TOPIC:-otlp_logs}
    metrics:
      topic: ${env:KAFKA_METRICS_TOPIC:-otlp_metrics}
    partition_traces_by_id: true
    partition_metrics_by_resource_attributes: true
    # The headers by which senders pick a tenant or a project.
    include_metadata_keys: &headers
      - x-scope-orgid
      - x-project-name
      - langsmith-project
      - x-honeycomb-dataset
      - x-langfuse-ingestion-version
      - x-mlflow-experiment-id
      - x-mlflow-workspace
    producer:
      required_acks: -1
      compression: zstd
      # Keep this within the topics' max.message.bytes.
      max_message_bytes: ${env:KAFKA_MAX_MESSAGE_BYTES:-1000000}
    # Until then, only the partitions that failed are tried again. After it, all of the batch is.
    timeout: 1m
    retry_on_failure:
      max_interval: 5s
      max_elapsed_time: 0s
    sending_queue:
      sizer: bytes
      queue_size: 268435456
      # Each batch that waits for a partition takes one.
      num_consumers: 256
      # Larger requests are divided. Keep this 10 kB below max_message_bytes, for the headers.
      batch:
        sizer: bytes
        min_size: 524288
        max_size: ${env:KAFKA_MAX_BATCH_BYTES:-990000}
        partition:
          metadata_keys: *headers

service:
  pipelines:
    traces:
      receivers: [otlp]
      exporters: [kafka]
    logs:
      receivers: [otlp]
      exporters: [kafka]
    metrics:
      receivers: [otlp]
      exporters: [kafka]
