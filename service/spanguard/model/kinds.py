"""Every kind of finding. The checks reference is generated from this."""

from dataclasses import dataclass
from typing import Final, Literal

Severity = Literal["error", "warning", "info"]


@dataclass(frozen=True, slots=True)
class Kind:
    name: str
    severity: Severity
    # Whether a span that has not arrived yet could make it untrue. These wait for `--grace`.
    from_absence: bool
    meaning: str
    causes: str
    fix: str


LOST: Final = Kind(
    "tool_span_lost",
    "error",
    True,
    "The model asked for a call, the call ran, and no span records it. Its time and cost land on "
    "the model.",
    "The tool's code path has no instrumentation (resumed approvals, shell or custom tools); the "
    "SDK's export queue overflowed; a filter or sampler ahead of the hop dropped the span; the "
    "worker that ran the tool exited before it flushed.",
    "Wrap the tool in an `execute_tool` span that carries `gen_ai.tool.call.id`, and flush "
    "workers before they exit. `spanguard backfill` restores past spans from the tool's logs. If "
    "the tool is meant to have no span, exempt it.",
)
MODEL_LOST: Final = Kind(
    "model_span_lost",
    "error",
    True,
    "A model call of the run happened and has no span, so its tokens and time are missing. A "
    "warning where only tokens or timing show it.",
    "The SDK's export queue overflowed, which drops neighbouring spans; one code path, such as "
    "streaming, is not instrumented; a filter ahead of the hop dropped the span.",
    "Raise `OTEL_BSP_MAX_QUEUE_SIZE`, export to a nearby Collector, and filter whole traces.",
)
UNCONFIRMED: Final = Kind(
    "tool_span_unconfirmed",
    "info",
    True,
    "A call, or a turn that asked for tools, has no span, and nothing proves that it ran or that "
    "it did not.",
    "A cache answered at once; the run ended before the call was carried out; message content is "
    "off or cut, so a refusal would look like a loss.",
    "Nothing, for a steady share. Turn message content on, or raise the attribute limits, to have "
    "these decided.",
)
DETACHED: Final = Kind(
    "tool_span_detached",
    "error",
    True,
    "The call's span is in another trace, and no link joins the two.",
    "The tool was handed to a thread pool, queue or subprocess without the trace context.",
    "Carry the context across (`contextvars.copy_context().run`, or `run.bind` from "
    "`spanguard.sdk`), or add a span link between the traces.",
)
ORPHANED: Final = Kind(
    "tool_span_orphaned",
    "error",
    True,
    "A tool span has no run above it, yet belongs to one: it is the sibling of an open agent, or "
    "a root that carries a model's call id or coincides with an uncovered turn of its process.",
    "The agent span was started but never made current, or the context was lost on the way to the "
    "tool.",
    "Make the agent span current for the whole loop, and carry the context to wherever tools run.",
)
BEFORE_PARENT: Final = Kind(
    "child_before_parent",
    "error",
    False,
    "A tool or model span starts before its run.",
    "The agent span is created lazily, after the loop has begun; or two hosts' clocks differ by "
    "more than `--clock-skew`.",
    "Open the agent span on entering the loop, before any model call.",
)
TRUNCATED: Final = Kind(
    "agent_truncated",
    "error",
    False,
    "A tool or model span ends after its run, so the run's duration and tokens are not final. "
    "Info if the application has set `gen_ai.agent.truncated` itself.",
    "A timeout or cancellation stopped the wait for a tool but not the tool; a tool was started "
    "and never awaited.",
    "Wait for tools in flight before ending the agent span. If you cannot, set "
    "`gen_ai.agent.truncated=true` on it.",
)
PARENT_MISSING: Final = Kind(
    "parent_missing",
    "warning",
    True,
    "A span that GenAI spans hang from, and that is not known to be remote, never arrived.",
    "The parent was never ended (a crash, an abandoned stream), or a filter exports only some "
    "spans.",
    "End spans in `finally`, and filter whole traces rather than single spans.",
)
CHILDLESS: Final = Kind(
    "agent_childless",
    "warning",
    True,
    "An empty agent span overlaps sibling model spans that should be under it.",
    "The agent span was started but never made current, often in streaming code.",
    "Make the agent span current while the stream is consumed.",
)
WRONG_DURATION: Final = Kind(
    "wrong_duration",
    "warning",
    False,
    "A tool span has no width in a long pause, or is still open after its result went to the "
    "model; or a model span ended before its stream.",
    "The span is written after the fact without its start time, is ended with the run, or wraps "
    "only the call that opens a stream.",
    "Start the span when the work starts, and end it when the result or the last chunk is in.",
)
WRONG_PARENT: Final = Kind(
    "wrong_parent",
    "warning",
    False,
    "A span's conversation id differs from its run's, or one turn's calls are chained under each "
    "other.",
    "Concurrent runs share one variable for the current span, or each tool span is left current "
    "for the next.",
    "Keep the context per task, and start each tool span from the run's own context.",
)
SPAN_DETACHED: Final = Kind(
    "span_detached",
    "warning",
    False,
    "A model span, or a tool's own work, started a trace of its own while its run was open. Info "
    "where only process and time suggest it.",
    "The work was handed to a background task, a callback or a server without the trace context.",
    "Carry the context to the task, or add a span link.",
)
DUPLICATE: Final = Kind(
    "duplicate_span",
    "warning",
    False,
    "One tool call or model call is recorded twice, so counts or cost double.",
    "Two instrumentations cover the same layer, such as a framework's and a model client's; or "
    "several span processors export to the same place.",
    "Switch one of the two off. The evidence names both scopes.",
)
USAGE: Final = Kind(
    "usage_mismatch",
    "warning",
    True,
    "The run's tokens disagree with the sum over its model spans, each counted once. Info if "
    "it continues a conversation and reports the total so far.",
    "The agent span reports its last call only, or a total over the agent's lifetime.",
    "Report the run's own sum. Until then, read `spanguard.usage.*` on the run's span.",
)
LATENCY: Final = Kind(
    "unexplained_latency",
    "info",
    False,
    "A run whose messages declare no call took longer than its baseline.",
    "Ordinary variation; or tools are called through the prompt template, where the "
    "instrumentation does not see them as calls.",
    "If it is frequent, check that the prompt template's instrumentation records tool calls.",
)
UNLABELLED: Final = Kind(
    "tool_span_unlabelled",
    "info",
    False,
    "A `gen_ai.*` tool span lacks `gen_ai.operation.name`. It still covers its call.",
    "Hand-written or older instrumentation.",
    "Set `gen_ai.operation.name` to `execute_tool`.",
)

KINDS: Final = {
    kind.name: kind
    for kind in (
        *(LOST, MODEL_LOST, UNCONFIRMED, DETACHED, ORPHANED, BEFORE_PARENT, TRUNCATED),
        *(PARENT_MISSING, CHILDLESS, WRONG_DURATION, WRONG_PARENT, SPAN_DETACHED),
        *(DUPLICATE, USAGE, LATENCY, UNLABELLED),
    )
}

OUTCOMES: Final = ("matched", "lost", "detached", "unconfirmed", "exempt", "accepted")
