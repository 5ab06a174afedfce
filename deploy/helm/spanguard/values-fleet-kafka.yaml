# Goes on top of values-fleet.yaml, with
#   --set-file collector.config=deploy/collector/fleet-kafka-consumer.yaml
collector:
  env:
    - {name: KAFKA_BROKER, value: "kafka:9092"}
    - {name: KAFKA_TOPIC, value: otlp_spans}
