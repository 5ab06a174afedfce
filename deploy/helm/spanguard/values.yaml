# Build the image from the Dockerfile, and push it to where your cluster can pull it.
image:
  repository: spanguard
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# A hop must see all of a trace. With more than one, OTLP is offered on the headless Service only,
# for a sender that routes by trace id, and secrets.store is needed: see docs/fleet.md.
replicas: 1

# The hop's settings file: any key of docs/reference/settings.md but the listeners, data_dir and
# the secrets. A change to `rules` is picked up without a restart.
settings:
  # Needed unless `mode` is observe, or extraEnv sets the downstream.
  forward: ""
  mode: forward
  # These two must be below resources.limits.memory and persistence.size.
  memory_limit: 512MiB
  disk_limit: 2GiB
  # Keep this below the termination grace.
  drain_timeout: 20s

# Each is a key in a Secret of yours, such as admin_token: {name: spanguard, key: admin-token}.
# The others are intake_token, forward_headers and store. The API and the page need admin_token.
secrets: {}

persistence:
  # To change it later, follow SpanguardDiskFilling in docs/runbooks.md.
  size: 4Gi
  # Empty means the cluster's default.
  storageClassName: ""

resources:
  requests: {cpu: 250m, memory: 640Mi}
  limits: {memory: 640Mi}

# A stopping replica serves for this long, while senders learn that it is leaving, and then drains.
stopDelaySeconds: 5
terminationGracePeriodSeconds: 45

# With more than one replica: how many a node drain may take at once.
maxUnavailable: 1

# A Collector in each replica's pod, which feeds it. It runs if `config` holds a configuration.
collector:
  image: otel/opentelemetry-collector-contrib:0.165.0
  config: ""
  env: []
  resources:
    requests: {cpu: 250m, memory: 512Mi}
    limits: {memory: 512Mi}

# These two need the Prometheus Operator. Its selectors may ask for labels.
serviceMonitor:
  enabled: false
  labels: {}
  interval: 30s
  # Used when settings.tls_cert is set.
  tlsConfig: {}
prometheusRule:
  # Enable it in one release per Prometheus, since the rules cover every hop that is scraped.
  enabled: false
  labels: {}
  # Null or empty keeps what deploy/prometheus/rules.yaml says. Give a fraction in a values file or
  # with --set-json, since --set reads it as text.
  objective: null
  minimumMissingCalls: null
  wholeRunsObjective: 0.99
  # Where your copy of docs/runbooks.md can be read, and where a browser reaches the hop's page.
  runbookUrl: ""
  pageUrl: ""

podAnnotations: {}
podLabels: {}
nodeSelector: {}
tolerations: []
affinity: {}
extraEnv: []
# For certificates, which settings then name by path.
extraVolumes: []
extraVolumeMounts: []
