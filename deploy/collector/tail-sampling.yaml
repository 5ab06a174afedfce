# Agents -> this Collector -> spanguard -> this Collector's tail sampler -> your backend.
# Start the hop with --forward http://127.0.0.1:15317 --forward-protocol grpc.
# The sampler forgets a request's headers, so this file serves one tenant and one project.
#
# Variables, whose defaults stand where they are used:
#   COLLECTOR_GRPC_LISTEN   Where agents send gRPC; `:4317` is every interface, IPv4 and IPv6.
#   COLLECTOR_HTTP_LISTEN   The same for HTTP.
#   HOP_URL                 The hop's gRPC listener.
#   BACKEND_URL             Your backend's gRPC listener.
#   BACKEND_MAX_BYTES       Larger requests are divided, and a single span above it is dropped.
#   CHECKED_LISTEN          Where the hop forwards to.
#   SAMPLING_PERCENTAGE     The share of unmarked traces that is kept.
receivers:
  # It takes 32 MiB, as the hop does.
  otlp:
    protocols:
      grpc:
        endpoint: ${env:COLLECTOR_GRPC_LISTEN:-127.0.0.1:4317}
        max_recv_msg_size_mib: 32
      http:
        endpoint: ${env:COLLECTOR_HTTP_LISTEN:-127.0.0.1:4318}
        max_request_body_size: 33554432
  otlp/checked:
    protocols:
      grpc:
        endpoint: ${env:CHECKED_LISTEN:-127.0.0.1:15317}
        # The hop's marks can take a span of 32 MiB past that size.
        max_recv_msg_size_mib: 33

processors:
  tail_sampling:
    # The hop has already gathered the trace, so the sampler need not wait long.
    decision_wait: 5s
    # A late or backfilled span follows a trace that was kept. Dropped traces are not cached,
    # so that a marked span gets a new decision once the sampler has forgotten its trace.
    decision_cache:
      sampled_cache_size: 100000
    policies:
      - name: marked
        type: ottl_condition
        ottl_condition:
          error_mode: ignore
          span:
            - span.attributes["spanguard.findings"] != nil
            - span.attributes["spanguard.backfilled"] == true
      - name: the-rest
        type: probabilistic
        probabilistic:
          sampling_percentage: ${env:SAMPLING_PERCENTAGE:-10}

# With `insecure`, the URL's scheme decides: https:// still uses TLS.
exporters:
  otlp_grpc/spanguard:
    endpoint: ${env:HOP_URL:-http://127.0.0.1:14317}
    tls: {insecure: true}
    timeout: 30s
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
        max_size: 33554432
  otlp_grpc/backend:
    endpoint: ${env:BACKEND_URL:-http://127.0.0.1:24317}
    tls: {insecure: true}
    sending_queue:
      sizer: bytes
      queue_size: 268435456
      # Larger requests are divided, since a stock gRPC server refuses them for good.
      batch:
        sizer: bytes
        min_size: 0
        max_size: ${env:BACKEND_MAX_BYTES:-4194304}

service:
  pipelines:
    traces:
      receivers: [otlp]
      exporters: [otlp_grpc/spanguard]
    traces/checked:
      receivers: [otlp/checked]
      processors: [tail_sampling]
      exporters: [otlp_grpc/backend]
    # Some instrumentations put model messages in log records, which the checks read too.
    logs:
      receivers: [otlp]
      exporters: [otlp_grpc/spanguard]
    logs/checked:
      receivers: [otlp/checked]
      exporters: [otlp_grpc/backend]
    metrics:
      receivers: [otlp]
      exporters: [otlp_grpc/backend]
