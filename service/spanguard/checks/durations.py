"""A span lasts as long as the work that it records."""

from bisect import bisect_left
from collections.abc import Iterator

from spanguard.checks.calls import RunCalls
from spanguard.checks.context import CheckContext, describe
from spanguard.checks.turns import Turn
from spanguard.model import kinds
from spanguard.model.policy import MS
from spanguard.model.spans import (
    ASKED,
    BACKFILLED,
    EXPORTED,
    FAILED,
    FINISHED,
    ORDINARY,
    TOOL,
    SpanSummary,
)
from spanguard.model.text import duration

# A span that is started and ended in one go lasts some microseconds.
_NO_WIDTH = MS // 40
_LONG_PAUSE = 1000 * MS


def _wrong(context: CheckContext, calls: RunCalls) -> Iterator[tuple[SpanSummary, str, str]]:
    run, starts = calls.run, None
    for turn in calls.turns:
        if turn.closes - turn.opens >= _LONG_PAUSE and turn.spans[0].start:
            for found in _in_a_long_pause(turn):
                if starts is None:
                    others = context.tree.plain_work(run) + run.subrun_spans
                    starts = sorted(span.start for span in others)
                # Any other work in the pause explains it.
                if bisect_left(starts, turn.opens) == bisect_left(starts, turn.closes):
                    yield found
    for expected in calls.calls:
        tool, following = expected.span, expected.next_turn
        if tool and following and tool.end - following.span.start > context.policy.clock_skew:
            told, call = following.read(), expected.call
            results = [r for r in told.results if call and r.id == call.id != ""] if told else []
            if tool.role == TOOL and tool.id in context.tree.spans and tool.end <= run.span.end:
                if results and results[0].outcome == ORDINARY:
                    over = duration(tool.end - following.span.start)
                    yield tool, "open_after_result", f"ends {over} after its result was used"


def _has_no_width(span: SpanSummary) -> bool:
    """A backend that keeps milliseconds takes the width from any quick span."""
    rounded = span.traits & EXPORTED and span.end % MS == 0
    return span.end - span.start < _NO_WIDTH and not rounded


def _in_a_long_pause(turn: Turn) -> Iterator[tuple[SpanSummary, str, str]]:
    span, pause = turn.span, turn.closes - turn.opens
    if pause - sum(tool.end - tool.start for tool in turn.tools) >= _LONG_PAUSE:
        for tool in turn.tools:
            if _has_no_width(tool) and not tool.traits & (FAILED | BACKFILLED):
                yield tool, "no_width", f"has no width, in a pause of {duration(pause)}"
    idle = min((tool.start for tool in turn.tools), default=turn.closes) - span.end
    silent = turn.output is None and not turn.traits & (ASKED | FINISHED | FAILED)
    if silent and span.tokens_out <= 0 and idle >= max(_LONG_PAUSE, span.end - span.start):
        if turn.read() is not None:
            yield span, "ended_before_stream", f"has no answer, and a pause of {duration(idle)}"


def verify(context: CheckContext, calls: RunCalls) -> str:
    return "fails" if next(_wrong(context, calls), None) else "holds"


def diagnose(context: CheckContext, calls: RunCalls) -> str:
    for span, rule, what in _wrong(context, calls):
        message = f"{describe(span)} {what}."
        context.find(kinds.WRONG_DURATION, span, calls.run, message, {"rule": rule})
    return "fails"
