# The Collector that spanguard is compared with: it groups spans by trace, and nothing more.
# benchmarks/subjects.py sets the variables. Its own metrics are off, and it has no memory limiter.
receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:GRPC_LISTEN}
      http:
        endpoint: ${env:HTTP_LISTEN}

processors:
  groupbytrace:
    # As long as spanguard's --settle.
    wait_duration: ${env:WAIT}
    # The default, and more than is ever held, so no trace is evicted.
    num_traces: 1000000
  batch:
    # Batches of about 2 MiB. The maximum keeps them under a receiver's 4 MiB, and is far enough
    # above the usual size that no CPU goes on splitting them.
    send_batch_size: ${env:BATCH_SPANS}
    send_batch_max_size: ${env:BATCH_MAX_SPANS}

exporters:
  otlp_grpc:
    endpoint: ${env:FORWARD}
    compression: ${env:COMPRESSION}
    tls:
      insecure: true
  otlp_http:
    endpoint: ${env:FORWARD}
    compression: ${env:COMPRESSION}

service:
  pipelines:
    traces:
      receivers: [otlp]
      processors: [groupbytrace, batch]
      exporters: ["${env:EXPORTER}"]
