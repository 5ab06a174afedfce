# Routes for spanguard's alerts. The receivers notify nobody until you give them an integration.
route:
  receiver: ticket
  # One notification per agent, so that each carries its own call ids and link.
  group_by: ['...']
  routes:
    # Nobody is woken for these environments. Any other counts as production.
    - receiver: ticket
      matchers: ['environment=~"(?i)(.*[-_.])?(dev|test|stag|stg|qa|uat|sandbox|preview|local|(pre|non).?prod).*"']
      group_wait: 5m
      group_interval: 1h
      repeat_interval: 3d
    - receiver: page
      matchers: ['severity="page"']
      group_wait: 30s
      group_interval: 5m
      repeat_interval: 12h
      # With --owner-attributes team, each team can have its own pager:
      # routes:
      #   - {receiver: payments, matchers: ['team="payments"']}
    - receiver: ticket
      matchers: ['severity="ticket"']
      group_wait: 5m
      group_interval: 1h
      repeat_interval: 3d

# No alert about the hop silences a loss page: the hop already leaves out the runs that it touched.
inhibit_rules:
  # One fault in one agent gives one notification.
  - source_matchers: ['alertname="SpanguardToolSpanLoss"']
    target_matchers:
      - alertname=~"SpanguardToolSpanLossSlowBurn|SpanguardToolCoverageCollapse|SpanguardToolsNotTraced|SpanguardNewVersionLosesSpans"
    equal: [service_name, agent, environment, namespace, tenant, team]
  # Traces that are split look like runs that lack their span, and like tools that have none.
  - source_matchers: ['alertname="SpanguardTracesSplit"']
    target_matchers:
      - alertname=~"SpanguardRunSpansMissing|SpanguardToolSpansOrphaned|SpanguardToolCoverageCollapse"
  # These two follow from a hop that is down or refusing.
  - source_matchers: ['alertname=~"SpanguardDown|SpanguardDiskFilling"']
    target_matchers: ['alertname=~"SpanguardRunsVanished|SpanguardRunsInconclusive"']

receivers:
  - name: page
    # webhook_configs:
    #   - url: https://pager.example.com/spanguard
  - name: ticket
