# Agents -> this Collector -> spanguard -> your backend, which is spanguard's --forward.
# No variable starts with SPANGUARD_, because the hop refuses a setting that it does not know.
receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:COLLECTOR_GRPC_LISTEN:-127.0.0.1:4317}
      http:
        endpoint: ${env:COLLECTOR_HTTP_LISTEN:-127.0.0.1:4318}

# With `insecure`, the URL's scheme decides: https:// still uses TLS.
exporters:
  otlp_grpc/spanguard:
    endpoint: ${env:HOP_URL:-http://127.0.0.1:14317}
    tls: {insecure: true}
    # The default gives up after 5 minutes. With 0, only a full queue ends the wait for the hop.
    retry_on_failure:
      max_interval: 5s
      max_elapsed_time: 0s
    sending_queue:
      sizer: bytes
      queue_size: 268435456
      batch:
        sizer: bytes
        min_size: 1048576

service:
  pipelines:
    traces:
      receivers: [otlp]
      exporters: [otlp_grpc/spanguard]
    # Some instrumentations put model messages in log records, which the checks read too.
    logs:
      receivers: [otlp]
      exporters: [otlp_grpc/spanguard]
