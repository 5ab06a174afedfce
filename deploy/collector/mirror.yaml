# The first trial: your path stays as it is, and `spanguard serve --mode observe` gets a copy.
receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:COLLECTOR_GRPC_LISTEN:-127.0.0.1:4317}
      http:
        endpoint: ${env:COLLECTOR_HTTP_LISTEN:-127.0.0.1:4318}

# With `insecure`, the URL's scheme decides: https:// still uses TLS.
exporters:
  otlp_grpc/backend:
    endpoint: ${env:BACKEND_URL:-http://127.0.0.1:24317}
    tls: {insecure: true}
  otlp_grpc/spanguard:
    endpoint: ${env:HOP_URL:-http://127.0.0.1:14317}
    tls: {insecure: true}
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

service:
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
