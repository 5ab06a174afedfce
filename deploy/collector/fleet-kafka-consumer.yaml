# Kafka -> this Collector -> the one spanguard replica beside it.
receivers:
  kafka:
    brokers: ["${env:KAFKA_BROKER:-kafka:9092}"]
    traces:
      topics: ["${env:KAFKA_TOPIC:-otlp_spans}"]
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

exporters:
  otlp_grpc/spanguard:
    endpoint: ${env:HOP_URL:-http://127.0.0.1:4317}
    tls: {insecure: true}
    compression: none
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
        flush_timeout: 100ms

service:
  pipelines:
    traces:
      receivers: [kafka]
      exporters: [otlp_grpc/spanguard]
