# Prometheus rules for spanguard, explained in docs/alerts.md. Scrape the hop as job "spanguard",
# with honor_labels, so that a target's `namespace` does not replace an agent's.
#
# These are yours to set. The Helm chart does each for you.
# - The objectives and the minimum count, in the first three rules.
# - The labels of --owner-attributes, which stand after `tenant` in each list of labels.
# - The base of runbook_url, docs/runbooks.md, which is a path in the repository.
# - The base of findings_url, http://localhost:9464, which is the hop's admin listener.
groups:
  - name: spanguard-integrity
    rules:
      # The share of tool calls that should have their span. For a service that needs its own,
      # record spanguard:service_objective:ratio with a service_name label.
      - record: spanguard:objective:ratio
        expr: vector(0.999)
      # Fewer missing calls than this raise no alert, whatever their share.
      - record: spanguard:minimum_missing:calls
        expr: vector(5)
      # The share of runs that should be seen whole, over 30 days.
      - record: spanguard:whole_runs_objective:ratio
        expr: vector(0.99)

      # A tally is one data folder's counters for one agent. Its start time names it, so it stays
      # one series when its hop comes back at another address or is scraped twice.
      - record: spanguard:tally:since
        expr: |
          max by (service_name, agent, environment, namespace, tenant, team, tally) (
            count_values without () ("tally", spanguard_counted_since_timestamp_seconds)
            * ignoring (tally) group_left () spanguard_counted_since_timestamp_seconds
          )
      - record: spanguard:events:total
        expr: |
          max by (service_name, agent, environment, namespace, tenant, team, tally, what) (
            (
              label_replace(
                sum without () (spanguard_missing_calls_total),
                "what", "missing", "", "")
              or label_replace(
                sum without (verdict, reason) (spanguard_runs_total{verdict="ok"}),
                "what", "whole_runs", "", "")
              or label_replace(
                sum without (verdict, reason) (
                  spanguard_runs_total{reason!~"accepted|hop_trouble|split|check_failed"}),
                "what", "judged_runs", "", "")
              or label_replace(
                sum without (outcome) (spanguard_tool_calls_total{outcome!~"exempt|accepted"}),
                "what", "calls", "", "")
              or label_replace(
                sum without (covered) (spanguard_tool_turns_total),
                "what", "turns", "", "")
              or label_replace(
                sum without (covered) (spanguard_tool_turns_total{covered="true"})
                + sum without (kind, by) (spanguard_findings_resolved_total{
                  kind=~"tool_span_(lost|unconfirmed)", by=~"late_span|backfill"}),
                "what", "covered", "", "")
              or label_replace(
                sum without () (spanguard_tool_spans_total), "what", "tool_spans", "", "")
              or label_replace(
                sum without (verdict, reason) (spanguard_runs_total),
                "what", "runs", "", "")
              or label_replace(
                sum without (verdict, reason) (
                  spanguard_runs_total{reason=~"content_off|content_cut|no_output|attributes_dropped"}),
                "what", "blind_runs", "", "")
              or label_replace(
                sum without (verdict, reason) (
                  spanguard_runs_total{reason=~"hop_trouble|check_failed"}),
                "what", "held_back_runs", "", "")
              or label_replace(
                sum without (kind, severity) (
                  spanguard_findings_total{kind="agent_truncated", severity="error"}),
                "what", "agent_truncated", "", "")
              or label_replace(
                sum without (kind, by) (
                  spanguard_findings_resolved_total{kind=~"tool_span_(lost|unconfirmed)", by="rule"}),
                "what", "muted", "", "")
              or label_replace(
                sum without (kind, severity) (
                  spanguard_findings_total{kind="tool_span_orphaned", severity="error"}),
                "what", "tool_span_orphaned", "", "")
              or label_replace(
                sum without (kind, severity) (
                  spanguard_findings_total{kind="parent_missing", severity!="info"}),
                "what", "parent_missing", "", "")
            )
            * ignoring (what, tally) group_left (tally)
            count_values without () ("tally", spanguard_counted_since_timestamp_seconds)
          )

      # increase() would miss a new agent's first value, and extrapolate 4 calls into 5. A tally
      # never falls, so this is exact: its whole value if it began in the window, else its growth.
      - record: spanguard:events:increase
        labels: {window: 5m}
        expr: |
          sum without (tally) (
            last_over_time(spanguard:events:total[5m])
              and ignoring (what) last_over_time(spanguard:tally:since[5m]) > time() - 5 * 60
            or last_over_time(spanguard:events:total[5m])
              - min_over_time(spanguard:events:total[5m])
          )
      - record: spanguard:events:increase
        labels: {window: 30m}
        expr: |
          sum without (tally) (
            last_over_time(spanguard:events:total[30m])
              and ignoring (what) last_over_time(spanguard:tally:since[30m]) > time() - 30 * 60
            or last_over_time(spanguard:events:total[30m])
              - min_over_time(spanguard:events:total[30m])
          )
      - record: spanguard:events:increase
        labels: {window: 1h}
        expr: |
          sum without (tally) (
            last_over_time(spanguard:events:total[1h])
              and ignoring (what) last_over_time(spanguard:tally:since[1h]) > time() - 3600
            or last_over_time(spanguard:events:total[1h])
              - min_over_time(spanguard:events:total[1h])
          )
      - record: spanguard:events:increase
        labels: {window: 6h}
        expr: |
          sum without (tally) (
            last_over_time(spanguard:events:total[6h])
              and ignoring (what) last_over_time(spanguard:tally:since[6h]) > time() - 6 * 3600
            or last_over_time(spanguard:events:total[6h])
              - min_over_time(spanguard:events:total[6h])
          )

      # A resolution counts in the windows that hold its loss, whichever replica made it.
      - record: spanguard:missing_calls:resolved
        expr: |
          max by (service_name, agent, environment, namespace, tenant, team, tally, window) (
            spanguard_recent_calls_resolved
            * ignoring (window, tally) group_left (tally)
            count_values without () ("tally", spanguard_counted_since_timestamp_seconds)
          )
      - record: spanguard:missing_calls:open
        expr: |
          clamp_min(
            spanguard:events:increase{what="missing"}
              - ignoring (what)
              sum without (tally) (last_over_time(spanguard:missing_calls:resolved[10m]))
            or sum without (what) (spanguard:events:increase{what="missing"}),
            0
          )
      - record: spanguard:findings:resolved
        expr: |
          max by (service_name, agent, environment, namespace, tenant, team, tally, kind, window) (
            spanguard_recent_findings_resolved
            * ignoring (kind, window, tally) group_left (tally)
            count_values without () ("tally", spanguard_counted_since_timestamp_seconds)
          )
      - record: spanguard:findings:raised
        expr: |
          sum without (what) (label_replace(
            spanguard:events:increase{what=~"agent_truncated|tool_span_orphaned", window="6h"}
            or spanguard:events:increase{what="parent_missing", window="1h"},
            "kind", "$1", "what", "(.*)"
          ))
      - record: spanguard:findings:open
        expr: |
          spanguard:findings:raised
            - sum without (tally) (last_over_time(spanguard:findings:resolved[10m]))
          or spanguard:findings:raised
      - record: spanguard:missing_calls:ratio
        expr: |
          clamp_max(
            spanguard:missing_calls:open
            / ignoring (what) clamp_min(spanguard:events:increase{what="calls"}, 1),
            1
          )
      - record: spanguard:missing_calls:burn_rate
        expr: |
          spanguard:missing_calls:ratio
            / on (service_name) group_left () (1 - spanguard:service_objective:ratio)
          or spanguard:missing_calls:ratio / (1 - scalar(spanguard:objective:ratio))

      - record: spanguard:tool_coverage:ratio
        expr: |
          clamp_max(
            spanguard:events:increase{what="covered"}
            / ignoring (what) (spanguard:events:increase{what="turns"} > 0),
            1
          )
      # The three days before each window, where they hold 100 turns or more.
      - record: spanguard:tool_coverage:usual_ratio
        expr: |
          clamp_max(
            (
              spanguard:events:increase{what="covered", window="3d"}
              - ignoring (window) group_right ()
              spanguard:events:increase{what="covered", window=~"30m|6h"}
            )
            / ignoring (what) (
              spanguard:events:increase{what="turns", window="3d"}
              - ignoring (window) group_right ()
              spanguard:events:increase{what="turns", window=~"30m|6h"}
              >= 100
            ),
            1
          )

      - record: spanguard:version:since
        expr: min by (service_name, agent, environment, namespace, tenant, team, service_version) (spanguard_version_since_timestamp_seconds)
      - record: spanguard:version_runs:increase6h
        expr: |
          sum by (service_name, agent, environment, namespace, tenant, team, service_version, damaged) (
            spanguard_version_runs_total
              and ignoring (damaged) spanguard_version_since_timestamp_seconds > time() - 6 * 3600
            or increase(spanguard_version_runs_total[6h])
          )
      - record: spanguard:newest_version_runs:increase6h
        expr: |
          spanguard:version_runs:increase6h and ignoring (damaged) (
            spanguard:version:since
            == ignoring (service_version) group_left ()
            max without (service_version) (spanguard:version:since)
          )
      - record: spanguard:older_version_runs:increase6h
        expr: |
          sum without (service_version) (
            spanguard:version_runs:increase6h unless spanguard:newest_version_runs:increase6h
          )

      # A quiet half hour ends the page only if it had calls enough to expect five losses.
      # Fires when an agent burns at over 14.4 in 1 h and 5 min, or over 6 in 6 h and 30 min, with 5
      # or more missing calls. It then stays on while traffic is too low to show that the loss has
      # ended.
      - alert: SpanguardToolSpanLoss
        expr: |
          max without (window) (
            spanguard:missing_calls:open >= scalar(spanguard:minimum_missing:calls)
            and (
              spanguard:missing_calls:burn_rate{window="1h"} > 14.4
                and ignoring (window) spanguard:missing_calls:burn_rate{window="5m"} > 14.4
              or spanguard:missing_calls:burn_rate{window="6h"} > 6
                and ignoring (window) spanguard:missing_calls:burn_rate{window="30m"} > 6
            )
            or spanguard:missing_calls:open{window="6h"} >= scalar(spanguard:minimum_missing:calls)
              and spanguard:missing_calls:burn_rate > 6
              and ignoring (window, alertname, alertstate, severity)
                ALERTS{alertname="SpanguardToolSpanLoss", alertstate="firing"}
              and spanguard:missing_calls:ratio * ignoring (what, window) group_left ()
                spanguard:events:increase{what="calls", window="30m"} < 5
          )
        for: 2m
        labels: {severity: page}
        annotations:
          summary: An agent is losing tool spans.
          description: >-
            {{ $labels.service_name }} / {{ $labels.agent }} has {{ printf "%.0f" $value }} recent
            tool or model calls whose span is lost or detached.
          fault: &fault >-
            {{ $who := "" }}{{ range $k, $v := $labels }}{{ $who = printf "%s, %s=%q" $who $k $v }}{{ end }}
            {{- with printf "topk(1, spanguard_missing_call_fault{agent=%q, environment=%q, namespace=%q, tenant=%q, team=%q%s})"
            $labels.agent $labels.environment $labels.namespace $labels.tenant $labels.team $who | query }}
            {{- with (first .).Labels }}{{ .kind }}{{ with .tool }} of tool {{ . }}{{ end }}
            {{- with .service_version }} in version {{ . }}{{ end }}; cause {{ .cause }}
            {{- with .fixed_by }}, for the {{ . }} to fix{{ end }}{{ end }}{{ end }}
          call_ids: &call_ids >-
            {{ $who := "" }}{{ range $k, $v := $labels }}{{ $who = printf "%s, %s=%q" $who $k $v }}{{ end }}
            {{- with printf "topk(1, spanguard_missing_call_sample{agent=%q, environment=%q, namespace=%q, tenant=%q, team=%q%s})"
            $labels.agent $labels.environment $labels.namespace $labels.tenant $labels.team $who | query }}
            {{- . | first | label "call_ids" }}{{ end }}
          findings_url: &its_findings >-
            http://localhost:9464/#/findings?status=open&severity=error&
            {{- $who := "" }}{{ range $k, $v := $labels }}{{ $who = printf "%s, %s=%q" $who $k $v }}{{ end }}
            {{- with printf "topk(1, spanguard_missing_call_fault{agent=%q, environment=%q, namespace=%q, tenant=%q, team=%q%s})"
            $labels.agent $labels.environment $labels.namespace $labels.tenant $labels.team $who | query }}
            {{- . | first | label "filters" }}{{ else }}service={{ urlquery $labels.service_name }}{{ end }}
          runbook_url: docs/runbooks.md#spanguardtoolspanloss

      # Where messages are recorded, they tell a loss from a cache hit, and the alert above decides.
      # Fires when an agent without recorded messages covers under half of its usual share of
      # tool-asking turns, in 30 min or 6 h, and is 20 or more turns short. Usual is the three days
      # before, given 100 turns of which half were covered.
      - alert: SpanguardToolCoverageCollapse
        expr: |
          min without (window) (
            spanguard:tool_coverage:ratio < (spanguard:tool_coverage:usual_ratio >= 0.5) / 2
            and (spanguard:tool_coverage:usual_ratio - spanguard:tool_coverage:ratio)
              * ignoring (what) spanguard:events:increase{what="turns"}
              - ignoring (what) spanguard:events:increase{what="muted"} >= 20
            and ignoring (what) spanguard:events:increase{what="blind_runs"} >= 5
            unless spanguard:tool_coverage:usual_ratio / 2
              <= ignoring (window) group_left () spanguard:tool_coverage:ratio{window="30m"}
          )
        for: 5m
        labels: {severity: page}
        annotations:
          summary: An agent's tool coverage has collapsed.
          description: >-
            Only {{ humanizePercentage $value }} of the turns in which
            {{ $labels.service_name }} / {{ $labels.agent }} asked for tools have a tool span,
            which is under half of its usual share.
          # Any label that is not named here is an owner's.
          findings_url: &findings >-
            http://localhost:9464/#/findings?status=open
            {{- with $labels.kind }}&kind={{ . }}{{ end }}
            {{- with $labels.service_version }}&service_version={{ urlquery . }}{{ end }}
            {{- if ne $labels.service_name "_other" }}&service={{ urlquery $labels.service_name }}{{ end }}
            {{- if ne $labels.agent "_other" }}
            {{- range args "agent" "environment" "namespace" "tenant" }}&{{ . }}={{ or (index $labels .) "(none)" | urlquery }}{{ end }}
            {{- range $k, $v := $labels }}
            {{- if not (match "^(service_name|service_version|agent|environment|namespace|tenant|kind)$" $k) }}&owner={{ $k }}%3D{{ urlquery $v }}{{ end }}
            {{- end }}{{ end }}
          runbook_url: docs/runbooks.md#spanguardtoolcoveragecollapse

      # Fires when an agent burns at over 1 in 3 d and 6 h, with 5 or more missing calls.
      - alert: SpanguardToolSpanLossSlowBurn
        expr: |
          max without (window) (
            spanguard:missing_calls:open{window="3d"} >= scalar(spanguard:minimum_missing:calls)
            and spanguard:missing_calls:burn_rate > 1
            and ignoring (window) spanguard:missing_calls:burn_rate{window="6h"} > 1
          )
        for: 1h
        labels: {severity: ticket}
        annotations:
          summary: An agent loses more tool spans than its objective allows.
          description: >-
            {{ $labels.service_name }} / {{ $labels.agent }} has {{ printf "%.0f" $value }}
            tool calls of the last 3 days whose span is lost or detached.
          call_ids: *call_ids
          fault: *fault
          findings_url: *its_findings
          runbook_url: docs/runbooks.md#spanguardtoolspanlossslowburn

      # Fires when 5 or more spans outlived their run in 6 h, and over 1 per 100 runs.
      - alert: SpanguardRunsTruncated
        expr: |
          max without (window) (
            (spanguard:findings:open{kind="agent_truncated"} >= 5)
            > ignoring (what, kind) group_left () spanguard:events:increase{what="runs"} / 100
          )
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: An agent's runs end before their children.
          description: >-
            In 6 hours, {{ printf "%.0f" $value }} spans of
            {{ $labels.service_name }} / {{ $labels.agent }} ended after their run.
          findings_url: *findings
          runbook_url: docs/runbooks.md#spanguardrunstruncated

      # Fires when 5 or more tool spans were orphaned in 6 h, and over 1 per 100 calls.
      - alert: SpanguardToolSpansOrphaned
        expr: |
          max without (window) (
            (spanguard:findings:open{kind="tool_span_orphaned"} >= 5)
            > ignoring (what, kind) group_left () spanguard:events:increase{what="calls"} / 100
          )
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: Tool spans have no run above them.
          description: >-
            In 6 hours, {{ printf "%.0f" $value }} tool spans of
            {{ $labels.service_name }} / {{ or $labels.agent "an unknown agent" }} were orphaned.
          findings_url: *findings
          runbook_url: docs/runbooks.md#spanguardtoolspansorphaned

      # A canary takes too little of the traffic to burn its agent's budget.
      # Fires when in 6 h, 5 or more runs of an agent's newest version are damaged, and their share
      # is over three times the older versions' plus 5%, until their faults are resolved.
      - alert: SpanguardNewVersionLosesSpans
        expr: |
          sum without (damaged) (
            spanguard:newest_version_runs:increase6h{damaged="true"}
            >= scalar(spanguard:minimum_missing:calls)
          ) / sum without (damaged) (spanguard:newest_version_runs:increase6h)
          > ignoring (service_version) group_left () 0.05 + 3 * (
            sum without (damaged) (spanguard:older_version_runs:increase6h{damaged="true"})
            / (sum without (damaged) (spanguard:older_version_runs:increase6h) >= 20)
          )
          and sum by (service_name, agent, environment, namespace, tenant, team, service_version) (
            spanguard_version_open_faults
          ) >= scalar(spanguard:minimum_missing:calls)
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: An agent's newest version loses clearly more spans than those before.
          description: >-
            {{ humanizePercentage $value }} of the runs of {{ $labels.service_name }} /
            {{ $labels.agent }} in version {{ $labels.service_version }} have an error or lack spans.
          findings_url: *findings
          runbook_url: docs/runbooks.md#spanguardnewversionlosesspans

      # Fires when an agent that has never had a tool span asked for tools in 5 or more turns in 6
      # h.
      - alert: SpanguardToolsNotTraced
        expr: |
          max without (window) (
            spanguard:events:increase{what="turns", window="6h"}
            - ignoring (what) spanguard:events:increase{what="muted"} >= 5
          )
          unless max without (what, tally) (spanguard:events:total{what=~"tool_spans|covered"} > 0)
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: An agent calls tools, and has never had a tool span.
          description: >-
            In 6 hours, {{ printf "%.0f" $value }} turns of {{ $labels.service_name }} /
            {{ $labels.agent }} asked for tools.
          runbook_url: docs/runbooks.md#spanguardtoolsnottraced

      # Fires when a finding of the last 30 min has the cause `split_routing`.
      - alert: SpanguardTracesSplit
        expr: sum(increase(spanguard_causes_total{cause="split_routing"}[30m])) > 0
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: Parts of many services' traces are not reaching this hop.
          description: >-
            In 30 minutes, {{ printf "%.0f" $value }} findings had the cause split_routing. Until
            that is mended, these services' own losses page nobody.
          findings_url: http://localhost:9464/#/findings?status=open&cause=split_routing
          runbook_url: docs/runbooks.md#spanguardtracessplit

      # Fires when a span that GenAI spans hang from did not come in the last hour, as after a kill.
      - alert: SpanguardRunSpansMissing
        expr: |
          max without (window) (spanguard:findings:open{kind="parent_missing"} > 0)
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: Runs are ending without their own span.
          description: >-
            In the last hour, {{ printf "%.0f" $value }} spans of {{ $labels.service_name }} that
            GenAI spans hang from never came, as when a process is killed in a run.
          findings_url: *findings
          runbook_url: docs/runbooks.md#spanguardrunspansmissing

      # The same hour last week knows about nights and weekends. Younger agents have less to go by.
      # Fires when an agent had no run for 1 h, where the same hour a week ago, or else a day ago,
      # had 30 or more.
      - alert: SpanguardRunsVanished
        expr: |
          max without (what, window) (
            (
              spanguard:events:increase{what="runs", window="1h"} offset 1w
              or spanguard:events:increase{what="runs", window="1h"} offset 1d
              or max_over_time(spanguard:events:increase{what="runs", window="1h"}[1d])
            ) >= 30
            unless spanguard:events:increase{what="runs", window="1h"} > 0
          )
          # An agent that has gained labels has not vanished.
          unless max by (service_name, agent) (spanguard:events:increase{what="runs", window="1h"}) > 0
          and on () spanguard_build_info
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: An agent's runs have stopped arriving.
          description: >-
            No run of {{ $labels.service_name }} / {{ $labels.agent }} has arrived for an hour,
            where {{ printf "%.0f" $value }} are usual.
          runbook_url: docs/runbooks.md#spanguardrunsvanished

      # The 30 minutes and `for` together let the runs that one restart touches pass.
      # Fires when gaps in the hop's own intake left 10 or more runs unjudged in 1 h, over 5% of
      # all, and it goes on.
      - alert: SpanguardRunsInconclusive
        expr: |
          max without (window) (
            (sum by (window) (spanguard:events:increase{what="held_back_runs", window="1h"}) >= 10)
            / sum by (window) (spanguard:events:increase{what="runs"}) > 0.05
          )
          and on () sum(spanguard:events:increase{what="held_back_runs", window="30m"}) > 0
        for: 35m
        labels: {severity: ticket}
        annotations:
          summary: spanguard may itself have missed spans, so it cannot judge runs.
          description: >-
            {{ humanizePercentage $value }} of the last hour's runs are inconclusive because the hop
            refused requests, restarted, reached a limit or failed in a check.
          runbook_url: docs/runbooks.md#spanguardrunsinconclusive

  # Apart, because it reads three days of samples.
  - name: spanguard-history
    interval: 2m
    rules:
      - record: spanguard:events:increase
        labels: {window: 3d}
        expr: |
          sum without (tally) (
            last_over_time(spanguard:events:total{what=~"missing|calls|turns|covered"}[3d])
              and ignoring (what) last_over_time(spanguard:tally:since[3d]) > time() - 3 * 86400
            or last_over_time(spanguard:events:total{what=~"missing|calls|turns|covered"}[3d])
              - min_over_time(spanguard:events:total{what=~"missing|calls|turns|covered"}[3d])
          )

  - name: spanguard-objective
    interval: 4m
    rules:
      # Runs that a rule accepts, or that the hop itself could not judge, are left out.
      - record: spanguard:runs:increase30d
        expr: |
          sum without (window) (sum_over_time(
            spanguard:events:increase{what=~"whole_runs|judged_runs", window="1h"}[30d:1h]
          ) or spanguard:events:increase{what=~"whole_runs|judged_runs", window="1h"})
      - record: spanguard:whole_runs:ratio30d
        expr: |
          spanguard:runs:increase30d{what="whole_runs"}
          / ignoring (what) (spanguard:runs:increase30d{what="judged_runs"} > 0)
      - record: spanguard:whole_runs:budget_left30d
        expr: |
          1 - (1 - spanguard:whole_runs:ratio30d) / (1 - scalar(spanguard:whole_runs_objective:ratio))

  - name: spanguard-hop
    rules:
      # Fires when a changed settings file cannot be read.
      - alert: SpanguardRulesRejected
        expr: count by (job) (spanguard_rules_loaded == 0)
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: spanguard has rejected its changed settings file.
          description: >-
            {{ printf "%.0f" $value }} of spanguard's replicas go on with their old rules, and would
            not start again.
          runbook_url: docs/runbooks.md#spanguardrulesrejected

      # A replica that is scaled away leaves service discovery, and is not down.
      # Fires when a replica cannot be scraped, or the job has no target.
      - alert: SpanguardDown
        expr: |
          count by (job) (up{job="spanguard"} == 0)
          or absent(up{job="spanguard"}) * 0
        for: 3m
        labels: {severity: page}
        annotations:
          summary: spanguard is down.
          description: >-
            {{ if gt $value 0.0 }}{{ printf "%.0f" $value }} of spanguard's replicas cannot be scraped.
            {{- else }}Prometheus has no target in the job "spanguard".{{ end }}
          runbook_url: docs/runbooks.md#spanguarddown

      # A damaged spool is found at a start and takes the counters with it. The offsets compare
      # with the value from before the hop went down, which increase() no longer sees.
      # Fires when an acknowledged span was dropped, or a spool was damaged, in the last 10 min.
      - alert: SpanguardDroppingSpans
        expr: |
          count by (job, reason) (
            increase(spanguard_spans_dropped_total{reason!="observe"}[10m]) > 0
            or spanguard_spans_dropped_total{reason!="observe"}
              > last_over_time(spanguard_spans_dropped_total[1d] offset 10m)
            or label_replace(
              increase(spanguard_spool_damaged_total[10m]) > 0
              or spanguard_spool_damaged_total
                > last_over_time(spanguard_spool_damaged_total[1d] offset 10m),
              "reason", "damaged", "", "")
          )
        labels: {severity: page}
        annotations:
          summary: spanguard is dropping spans.
          description: >-
            Spans that were acknowledged have not been delivered, on
            {{ printf "%.0f" $value }} of spanguard's replicas. The reason is "{{ $labels.reason }}".
          runbook_url: docs/runbooks.md#spanguarddroppingspans

      # A busy hop always has a short outage capacity. It matters only while a backlog grows.
      # Fires when a growing backlog will fill the disk within 30 min, under 10% is free, or senders
      # are refused for disk.
      - alert: SpanguardDiskFilling
        expr: |
          count by (job) (
            (
              predict_linear(spanguard_disk_free_bytes[5m], 30 * 60) < 0
                and delta(spanguard_backlog_bytes[2m]) > 0
              or spanguard_disk_free_bytes < (spanguard_disk_free_bytes + spanguard_disk_used_bytes) / 10
              or sum without (reason) (increase(spanguard_requests_refused_total{reason="disk"}[5m])) > 0
            )
            and ignoring (mode, version) spanguard_build_info{mode="forward"}
          )
        for: 2m
        labels: {severity: page}
        annotations:
          summary: spanguard is about to fill its disk.
          description: >-
            On {{ printf "%.0f" $value }} of spanguard's replicas the disk is nearly full, or will be
            within 30 minutes. Senders are then refused.
          runbook_url: docs/runbooks.md#spanguarddiskfilling

      # Under light traffic a dead downstream can go unnoticed for days before the disk is at risk.
      # Fires when something has waited for the downstream for over 15 min.
      - alert: SpanguardDeliveryStalled
        expr: count by (job) (spanguard_oldest_held_span_age_seconds > 15 * 60)
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: spanguard cannot deliver.
          description: >-
            {{ printf "%.0f" $value }} of spanguard's replicas have held data for over 15 minutes.
          runbook_url: docs/runbooks.md#spanguarddeliverystalled

      # While findings wait for another replica's answer, the loss alerts cannot fire.
      # Fires when findings have waited over 5 min for PostgreSQL or another replica.
      - alert: SpanguardFleetWaiting
        expr: count by (job) (spanguard_fleet_oldest_wait_seconds > 300)
        for: 2m
        labels: {severity: ticket}
        annotations:
          summary: spanguard's replicas cannot confirm findings.
          description: >-
            On {{ printf "%.0f" $value }} of spanguard's replicas, findings have waited over 5 minutes
            for PostgreSQL or for another replica.
          runbook_url: docs/runbooks.md#spanguardfleetwaiting
