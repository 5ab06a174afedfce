# A fleet, for either topology in docs/fleet.md. Alone, it suits deploy/collector/fleet-balancer.yaml.
replicas: 3

secrets:
  store: {name: spanguard, key: store}

# A replica serves one core.
resources:
  requests: {cpu: "1", memory: 640Mi}
  limits: {memory: 640Mi}

# Traffic moves away within seconds. The replica then outlasts the grace of what it still holds, so
# that it decides and marks those runs itself, and then drains.
stopDelaySeconds: 60
terminationGracePeriodSeconds: 100
