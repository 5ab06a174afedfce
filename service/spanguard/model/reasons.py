"""Why a run is inconclusive, and what would let it be judged."""

from typing import Final

REASONS: Final = {
    "content_off": "Turn on message capture, in most stacks with "
    "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT. Without it, "
    "`spanguard.sdk.ManifestProcessor` proves losses.",
    "content_cut": "Raise or unset OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT.",
    "no_output": "Messages are on, yet a model span has no answer. End a streamed span only "
    "once the stream is consumed.",
    "attributes_dropped": "Raise OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT and OTEL_SPAN_EVENT_COUNT_LIMIT.",
    "call_unconfirmed": "A call has no span, and nothing shows whether it ran. Give cached and "
    "refused calls a span too, or exempt the tool.",
    "maybe_resumed": "The run begins with a call that nothing in it asked for. Set "
    "gen_ai.tool.call.id on tool spans, so that it can be joined to the run that did.",
    "room_for_a_turn": "A stretch that no span covers could hide a model call. If none was made, "
    "give that work a span, or report the run's tokens on its span.",
    "run_span_missing": "The run's own span never came. End it in `finally`, and flush before the "
    "process exits.",
    "no_model_spans": "The run has tool spans or calls, and no model span. Instrument the model "
    "client, for streamed calls too.",
    "empty_run": "The run has no span below it. Instrument the model client, and make the agent "
    "span current while it runs.",
    "calls_in_text": "The model writes its calls as text or code. Use the provider's native tool "
    "calling, or declare each call with `spanguard.sdk`.",
    "warning": "A warning says that a span is missing, misplaced or mistimed. See the run's "
    "findings.",
    "accepted": "A rule hides a fault in the run. Mend the fault before the rule ends.",
    "sampling": "Sample whole traces: their spans carry different `ot=th` thresholds.",
    "hop_trouble": "The hop may itself have missed spans of the run. Its log and "
    "`spanguard_held_back_total` say why.",
    "not_read": "Spans of the run may lie beyond what `check --from` read. Widen --since or "
    "--until, or raise --limit.",
    "split": "The trace reached more than one replica. That is usual while replicas change; at "
    "other times, route by trace id.",
    "check_failed": "A check raised an exception. Please report the hop's log.",
}

# By reason, and then by a part of the name of the scope that recorded the run.
_BY_STACK: Final = {
    "content_off": {
        "openinference": "Unset OPENINFERENCE_HIDE_INPUTS, OPENINFERENCE_HIDE_OUTPUTS and their "
        "_MESSAGES forms.",
        "langfuse": "Have Langfuse's `mask` function keep tool calls and their ids.",
        "langsmith": "Unset LANGSMITH_HIDE_INPUTS and LANGSMITH_HIDE_OUTPUTS.",
        "claude_code": "Claude Code's model spans name no calls, so only whole turns are checked.",
        "codex": "Codex's model spans name no calls, so only whole turns are checked.",
        "quarkus": "Quarkus LangChain4j's model spans name no calls, so only whole turns are "
        "checked. A `ChatModelSpanContributor` can add `gen_ai.output.messages`.",
        "openlit": "Pass `capture_message_content=True` to `openlit.init`.",
        "pydantic-ai": "Set `include_content=True` in `InstrumentationSettings`.",
        "springframework": "Spring AI puts no messages on spans, so only whole turns are checked. "
        "An `ObservationFilter` can add `gen_ai.output.messages`.",
        "litellm": "Set USE_OTEL_LITELLM_REQUEST_SPAN=true, and unset `turn_off_message_logging`.",
    },
    "no_model_spans": {
        "autogen": "AutoGen records no model calls. Instrument the model client, as with "
        "opentelemetry-instrumentation-openai-v2.",
    },
    "calls_in_text": {
        "smolagents": "A CodeAgent writes its calls as code. A ToolCallingAgent's can be checked.",
    },
}


def remedy(reason: str, scope: str) -> str:
    particular = (text for part, text in _BY_STACK.get(reason, {}).items() if part in scope)
    return next(particular, REASONS[reason])
