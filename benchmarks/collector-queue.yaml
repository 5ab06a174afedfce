# Laid over collector.yaml: the exporter's queue is on disk and synced. The queue comes after
# groupbytrace, so spans that are still being grouped do not survive a crash.
extensions:
  file_storage:
    directory: ${env:QUEUE_DIRECTORY}
    create_directory: true
    fsync: true

exporters:
  otlp_grpc:
    sending_queue:
      storage: file_storage
  otlp_http:
    sending_queue:
      storage: file_storage

service:
  extensions: [file_storage]
