# Agents -> this Collector -> Kafka, partitioned by trace id. fleet-kafka-consumer.yaml reads it.
receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:COLLECTOR_GRPC_LISTEN:-127.0.0.1:4317}
      http:
        endpoint: ${env:COLLECTOR_HTTP_LISTEN:-127.0.0.1:4318}

exporters:
  kafka:
    brokers: ["${env:KAFKA_BROKER:-kafka:9092}"]
    traces:
      topic: ${env:KAFKA_TOPIC:-otlp_spans}
    partition_traces_by_id: true
    producer:
      required_acks: -1
      compression: zstd
      # A message holds one trace's spans of one request, and a larger one is dropped.
      # Keep this within the topic's max.message.bytes.
      max_message_bytes: ${env:KAFKA_MAX_MESSAGE_BYTES:-1000000}
    retry_on_failure:
      max_interval: 5s
      max_elapsed_time: 0s

service:
  pipelines:
    traces:
      receivers: [otlp]
      exporters: [kafka]
