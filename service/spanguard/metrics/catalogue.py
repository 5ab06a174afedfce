"""Every metric. The exposition and the metrics reference both come from here."""

from typing import Final, Literal, NamedTuple

PREFIX: Final = "spanguard_"
# In the order of `Who`. The labels of `--owner-attributes` follow them.
AGENT: Final = ("service_name", "agent", "environment", "namespace", "tenant")


class Metric(NamedTuple):
    name: str
    type: Literal["counter", "gauge"]
    labels: tuple[str, ...]
    help: str


def _counter(name: str, labels: tuple[str, ...], says: str) -> Metric:
    return Metric(f"{name}_total", "counter", labels, says)


def _gauge(name: str, labels: tuple[str, ...], says: str) -> Metric:
    return Metric(name, "gauge", labels, says)


INTEGRITY: Final = (
    _counter("runs", (*AGENT, "verdict", "reason"), "Runs by their first verdict."),
    _counter("tool_calls", (*AGENT, "outcome"), "Tool calls by their first outcome."),
    _counter("findings", (*AGENT, "kind", "severity"), "Findings raised."),
    _counter(
        "findings_resolved",
        (*AGENT, "kind", "by"),
        "Findings closed by a late span, a reclassification, a backfill or a rule.",
    ),
    _counter(
        "missing_calls",
        AGENT,
        "Lost model calls and lost or detached tool calls raised as errors, including those that "
        "content off shows only as an orphan. The loss alerts read this, so it leaves out split "
        "routing and agents that have never had a tool span.",
    ),
    _counter("missing_calls_resolved", AGENT, "Those of them that were closed since."),
    _gauge(
        "recent_calls_resolved",
        (*AGENT, "window"),
        "How many of the missing calls that were raised within the window have been closed.",
    ),
    _gauge(
        "recent_findings_resolved",
        (*AGENT, "kind", "window"),
        "The same for the other kinds that raise a ticket.",
    ),
    _counter(
        "findings_accepted", AGENT, "Findings that a mute or a severity of `off` hid or closed."
    ),
    _counter(
        "version_runs",
        (*AGENT, "service_version", "damaged"),
        "Runs of an agent's 8 latest versions, by whether they have an error or lack spans.",
    ),
    _counter(
        "version_calls",
        (*AGENT, "service_version", "outcome"),
        "Their calls that were `matched`, or raised as `missing`.",
    ),
    _gauge(
        "version_open_faults",
        (*AGENT, "service_version"),
        "What damaged those runs, less what has been resolved. Sum it over replicas.",
    ),
    _gauge(
        "version_since_timestamp_seconds",
        (*AGENT, "service_version"),
        "When the version's first run was judged.",
    ),
    _gauge(
        "missing_call_sample",
        (*AGENT, "call_ids"),
        "How many ids the label holds: up to 5 open missing calls of the last 6 hours, chosen "
        "anew at most every 3 minutes. Absent when there are none.",
    ),
    _gauge(
        "missing_call_fault",
        (*AGENT, "kind", "cause", "fixed_by", "tool", "service_version", "filters"),
        "The commonest fault among an agent's last 20 open missing calls of the last 6 hours, and "
        "how many have it. Absent when there are none.",
    ),
    _counter("causes", ("cause",), "Findings by the cause that they were raised with."),
    _counter(
        "tool_turns",
        (*AGENT, "covered"),
        "Turns that asked for tools, by whether spans cover them. Runs in an ingest gap are "
        "left out.",
    ),
    _counter("tool_spans", AGENT, "Tool spans that belong to a run."),
    _counter(
        "unaccounted_seconds", AGENT, "Time that no child covers, in runs with a missing tool span."
    ),
    _counter(
        "held_back",
        ("tenant", "service_name", "cause"),
        "Runs, and traces without one, where an absence is no finding because the hop may itself "
        "have missed spans. A series begins with its first count.",
    ),
    _counter(
        "unrecognised_spans",
        ("service_name", "scope"),
        "Spans that look like an LLM's and match no dialect, so that none of them is checked.",
    ),
    _gauge("last_run_timestamp_seconds", AGENT, "When the latest run was judged."),
    _gauge(
        "counted_since_timestamp_seconds",
        AGENT,
        "When this agent's counters were zero. Like them, it survives a restart.",
    ),
)
FLOW: Final = (
    _counter("spans_received", (), "Spans accepted. Equals forwarded + held + dropped."),
    _counter("spans_forwarded", (), "Spans that the downstream has taken, each counted once."),
    _gauge("spans_held", (), "Spans in the window or waiting for the downstream."),
    _counter(
        "spans_dropped",
        ("reason",),
        "Spans that the downstream `rejected` or turned down by `partial_success`, that were in a "
        "`damaged` spool, or that were only there to `observe`.",
    ),
    _counter("spans_invalid", (), "Malformed spans rejected at intake through `partial_success`."),
    _counter("spans_repaired", (), "Spans whose invalid text was replaced."),
    _counter("spans_left_early", (), "Spans that left the window early for want of memory."),
    _counter("spans_replayed", (), "Spans sent twice because a crash came before their release."),
    _counter("requests_refused", ("reason",), "Requests that were not accepted."),
    _counter(
        "relayed",
        ("signal", "state"),
        "Log records and metrics `received`, `forwarded`, `dropped`.",
    ),
    _counter("forward_attempts", ("result",), "Batches sent, by the downstream's answer."),
)
HEALTH: Final = (
    _gauge("window_spans", (), "Spans in the window."),
    _gauge("window_traces", (), "Traces in the window."),
    _gauge("oldest_held_span_age_seconds", (), "How long the oldest held span has waited."),
    _gauge("backlog_bytes", (), "Batches on disk that wait for the downstream."),
    _gauge(
        "set_aside_items",
        (),
        "Items that the downstream rejected or has no endpoint for, and that can be resent.",
    ),
    _gauge("disk_used_bytes", (), "What the data folder holds."),
    _gauge("disk_free_bytes", (), "What the data folder may still take."),
    _gauge(
        "outage_capacity_seconds",
        (),
        "How long a downstream outage the disk can still take at the recent rate of intake.",
    ),
    _gauge("memory_limit_bytes", (), "The limit on `process_resident_memory_bytes`."),
    _gauge("remembered_traces", (), "GenAI traces whose state is kept."),
    _gauge("remember_horizon_seconds", (), "How far back they reach; at most `--remember`."),
    _counter("check_failures", (), "Exceptions in a check. The trace left unmarked."),
    _counter("spool_damaged", (), "Times that the spool was found damaged or incomplete."),
    _gauge(
        "spool_writable",
        (),
        "Whether the spool can be written. While it cannot, every counter stands still.",
    ),
    _counter(
        "findings_unstored", ("reason",), "Findings counted but not stored: `sampled` or `flood`."
    ),
    _gauge("rules_loaded", (), "0 if the settings file was changed, and rejected."),
    _gauge("store_up", (), "Whether the findings store can be written."),
    _gauge("store_backlog_bytes", (), "Findings in the spool that wait for the store."),
    _gauge("build_info", ("version", "mode"), "Always 1."),
)
FLEET: Final = (
    _gauge("fleet_up", (), "Whether the latest exchange with the fleet's tables succeeded."),
    _gauge("fleet_replicas", (), "Replicas whose answer a finding needs, this one included."),
    _gauge(
        "fleet_backlog",
        (),
        "Traces whose index entries wait to be shared, and keys yet to be read.",
    ),
    _gauge("fleet_waiting_traces", (), "Traces with a finding that waits for other replicas."),
    _gauge(
        "fleet_oldest_wait_seconds",
        (),
        "How long the oldest of them has waited. It grows while any replica does not answer.",
    ),
    _counter("fleet_posts", (), "Index entries shared with other replicas since the start."),
    _counter("fleet_split_traces", (), "Traces found to have a part on another replica."),
    _counter(
        "fleet_unanswered_traces",
        (),
        "Traces judged without the other replicas' answers. They are judged again with them.",
    ),
)
METRICS: Final = {metric.name: metric for metric in (*INTEGRITY, *FLOW, *HEALTH, *FLEET)}
