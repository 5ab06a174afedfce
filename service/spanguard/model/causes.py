"""Why a span is missing, who can fix that, and how."""

from typing import Final, NamedTuple

from spanguard.model.kinds import KINDS, LOST, MODEL_LOST

# Keys of a finding's evidence: since when history shows its cause, and that it is no page.
CAUSE_SINCE: Final = "cause_since_unix_nano"
NO_TOOL_SPANS: Final = "agent_has_no_tool_spans"


class Cause(NamedTuple):
    name: str
    # "application" or "pipeline"; empty if that is not known.
    fixed_by: str
    fix: str


DROPPED: Final = Cause(
    "dropped",
    "pipeline",
    "The application made the span, so leave its instrumentation alone. Follow the drop counters "
    "from the SDK's exporter through each Collector, and check their filters.",
)
QUEUE_OVERFLOW: Final = Cause(
    "queue_overflow",
    "application",
    "Raise `OTEL_BSP_MAX_QUEUE_SIZE`, and export to a Collector that is close by.",
)
FILTERED: Final = Cause(
    "filtered",
    "pipeline",
    "Find the filter or sampling rule that was changed at that time, and let these spans through.",
)
NOT_INSTRUMENTED: Final = Cause(
    "not_instrumented",
    "application",
    "Wrap the tool in an `execute_tool` span that carries `gen_ai.tool.call.id`, and end it. "
    "Exempt it if it is meant to have none.",
)
REGRESSION: Final = Cause(
    "regression", "application", "Roll that version back, or find what it changed about tracing."
)
CONTEXT_LOST: Final = Cause(
    "context_lost",
    "application",
    "Carry the trace context to the thread, queue or process that runs the tool "
    "(`contextvars.copy_context().run`, or `run.bind` from `spanguard.sdk`), or link the traces.",
)
PROCESS_EXITED: Final = Cause(
    "process_exited",
    "application",
    "Find why the process ended. On SIGTERM, let runs finish and shut the tracer provider down.",
)
SPLIT_ROUTING: Final = Cause(
    "split_routing",
    "pipeline",
    "Send every span of a trace to the same hop: balance by trace id, as the Collector's "
    "`loadbalancing` exporter does.",
)
UNKNOWN: Final = Cause(
    "unknown",
    "",
    "Check the drop counters of the SDK and each Collector. If the application has no "
    "`spanguard.sdk.ManifestProcessor`, add it: it shows whether the span was made.",
)

CAUSES: Final = {
    cause.name: cause
    for cause in (
        *(DROPPED, QUEUE_OVERFLOW, FILTERED, NOT_INSTRUMENTED, REGRESSION, CONTEXT_LOST),
        *(PROCESS_EXITED, SPLIT_ROUTING, UNKNOWN),
    )
}


def advice(kind: str, cause: str | None) -> Cause:
    """A span that is there, but in the wrong place or time, has one fix whatever the cause."""
    if cause is None:
        return Cause("", "", KINDS[kind].fix)
    if cause == UNKNOWN.name and kind not in (LOST.name, MODEL_LOST.name):
        return Cause(cause, "application", KINDS[kind].fix)
    return CAUSES[cause]
