# Agents -> this Collector -> a fleet of spanguard replicas, chosen by trace id.
# Any number of these Collectors agree on the routes, as long as they resolve the same addresses.
receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:COLLECTOR_GRPC_LISTEN:-127.0.0.1:4317}
      http:
        endpoint: ${env:COLLECTOR_HTTP_LISTEN:-127.0.0.1:4318}

exporters:
  load_balancing:
    routing_key: traceID
    resolver:
      dns:
        hostname: ${env:HOP_HOSTNAME:-spanguard-headless}
        port: "${env:HOP_PORT:-4317}"
    # The queue and the retries are ahead of the routing, so a retry finds the trace's new replica.
    # A queue behind it would be stranded when its replica is removed.
    protocol:
      otlp:
        tls: {insecure: true}
        compression: none
        timeout: 10s
        sending_queue: {enabled: false}
        retry_on_failure: {enabled: false}
    retry_on_failure:
      enabled: true
      initial_interval: 1s
      max_interval: 5s
      max_elapsed_time: 0s
    sending_queue:
      enabled: true
      sizer: bytes
      queue_size: 268435456
      num_consumers: 32
      # A batch is divided among the replicas, and small requests cost them more per span.
      batch:
        sizer: bytes
        min_size: 4194304
        max_size: 16777216
        flush_timeout: 500ms

service:
  pipelines:
    traces:
      receivers: [otlp]
      exporters: [load_balancing]
    # Log records that hold model messages follow their trace.
    logs:
      receivers: [otlp]
      exporters: [load_balancing]
