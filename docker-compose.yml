# A demonstration: simulated agents -> Collector -> spanguard -> Jaeger, with alerts and dashboards.
#
#   spanguard     http://localhost:9464   (any user name; the password is ADMIN_TOKEN, or "demo")
#   Grafana       http://localhost:3000
#   Jaeger        http://localhost:16686
#   Prometheus    http://localhost:9090
#   Alertmanager  http://localhost:9093
name: spanguard

services:
  agents:
    build: .
    command: [demo, --agents-only, "http://collector:4318"]
    healthcheck:
      disable: true
    depends_on: [collector]

  collector:
    image: otel/opentelemetry-collector-contrib:0.165.0
    command: [--config=/etc/collector.yaml]
    environment:
      COLLECTOR_GRPC_LISTEN: ":4317"
      COLLECTOR_HTTP_LISTEN: ":4318"
      HOP_URL: http://spanguard:4317
    volumes:
      - ./deploy/collector/inline.yaml:/etc/collector.yaml:ro
    ports: ["127.0.0.1:4317:4317", "127.0.0.1:4318:4318"]
    depends_on:
      spanguard:
        condition: service_healthy

  spanguard:
    build: .
    environment:
      SPANGUARD_FORWARD: http://jaeger:4317
      SPANGUARD_FORWARD_SIGNALS: traces
      SPANGUARD_ADMIN_TOKEN: ${ADMIN_TOKEN:-demo}
      SPANGUARD_TRACE_URL: http://localhost:16686/trace/{trace_id}
    volumes:
      - spanguard:/var/lib/spanguard
    ports: ["127.0.0.1:9464:9464"]
    # Longer than the hop's drain, which Docker's 10 seconds are not.
    stop_grace_period: 30s
    depends_on: [jaeger]

  jaeger:
    image: jaegertracing/jaeger:2.10.0
    environment:
      JAEGER_LISTEN_HOST: 0.0.0.0
    ports: ["127.0.0.1:16686:16686"]

  prometheus:
    image: prom/prometheus:v3.13.7
    command:
      - --config.file=/etc/spanguard/prometheus.yaml
      - --storage.tsdb.path=/prometheus
      - --enable-feature=exemplar-storage
      - --web.external-url=http://localhost:9090
    volumes:
      - ./deploy/prometheus:/etc/spanguard:ro
      - prometheus:/prometheus
    ports: ["127.0.0.1:9090:9090"]

  alertmanager:
    image: prom/alertmanager:v0.35.1
    command:
      - --config.file=/etc/spanguard/alertmanager.yaml
      - --storage.path=/alertmanager
      - --cluster.listen-address=
      - --web.external-url=http://localhost:9093
    volumes:
      - ./deploy/alertmanager:/etc/spanguard:ro
    ports: ["127.0.0.1:9093:9093"]

  grafana:
    image: grafana/grafana:12.1.1
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/spanguard/dashboards/integrity.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
    volumes:
      - ./deploy/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./deploy/grafana/dashboards:/etc/spanguard/dashboards:ro
    ports: ["127.0.0.1:3000:3000"]

volumes:
  spanguard:
  prometheus:
