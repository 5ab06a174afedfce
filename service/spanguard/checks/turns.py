"""Lays a run out as turns: one model call each, and the time after it in which tools can run."""

from bisect import bisect_right
from enum import Enum, auto
from itertools import pairwise
from typing import NamedTuple

from spanguard.checks.rules import HAS_SPAN
from spanguard.checks.runs import Run, by_start
from spanguard.dialects.parsing.calls import is_unique
from spanguard.model.policy import MS
from spanguard.model.spans import (
    AGENT,
    ASKED,
    ENCLOSES_TOOLS,
    FAILED,
    FINISHED,
    MODEL,
    NESTS_TURNS,
    Call,
    Messages,
    SpanSummary,
)


class Turn:
    def __init__(self, span: SpanSummary) -> None:
        self.span = span
        # The model spans that record this one call, innermost first.
        self.spans = [span]
        self.output = span.output
        self.traits = span.traits
        # When its tools can run.
        self.opens = span.start if span.traits & ENCLOSES_TOOLS else span.end
        self.closes = span.end
        self.next: Turn | None = None
        self.tools: list[SpanSummary] = []
        # Whether a model call that has no span came next.
        self.followed = False

    def absorb(self, other: SpanSummary) -> None:
        """Take what this turn lacks from another span for the same model call."""
        self.spans.append(other)
        self.traits |= other.traits & (ASKED | FINISHED)
        if other.output is not None and (self.output is None or self.output.cut):
            self.output = other.output

    def read(self) -> Messages | None:
        """Read the messages that were put off, and return the model's input."""
        told = None
        for span in self.spans:
            span.read()
            if span.input is not None and (told is None or told.cut or span.input.answering):
                told = span.input
        return told

    @property
    def unread(self) -> bool:
        return any(span.unread for span in self.spans)

    @property
    def tokens(self) -> tuple[int, int] | None:
        for span in self.spans:
            if span.tokens_in >= 0 and span.tokens_out >= 0:
                return span.tokens_in, span.tokens_out
        return None

    def seems_to_ask(self, run: Run, min_tool_time: int) -> bool:
        """Whether a turn whose output is unseen asked for tools."""
        if self.traits & ASKED:
            return True
        # Some providers finish with "stop" whether or not they call a tool. In an agent's loop,
        # a pause and another model call is sign enough; in a chain it is just the next step.
        loops = run.span.role == AGENT or (bool(run.agent) and not self.traits & FINISHED)
        goes_on = self.next is not None or (run.span.role == AGENT and not self.traits & FINISHED)
        # An agent takes a moment to wind up after its last answer, unless it was stopped.
        ends_well = self.next is None and not run.span.traits & FAILED
        paused = self.closes - self.opens >= min_tool_time * (10 if ends_well else 1)
        return loops and goes_on and paused and not self.traits & FAILED


def turns_of(
    run: Run, tolerance: int, duplicates: list[tuple[SpanSummary, SpanSummary]]
) -> list[Turn]:
    """Return each model call once, and add the spans that record one again to `duplicates`."""
    found = [*map(Turn, sorted(run.models, key=by_start))]
    turns: list[Turn] = []
    for turn in _collapse(found, run) if run.nested else found:
        last = turns[-1].span if turns else None
        if last and last.traits & NESTS_TURNS and turn.span.parent == last.id:
            turns[-1].traits |= ASKED
            turns[-1].opens, turns[-1].next = last.start, turn
        elif last and turn.span.start < last.end and same_call(last, turn.span):
            duplicates.append((turn.span, turns[-1].span))
            turns[-1].absorb(turn.span)
            continue
        turns.append(turn)
        for inner, outer in pairwise(turn.spans) if run.nested else ():
            # One instrumentation may wrap its own span; it takes two to count a call twice.
            if inner.origin.scope != outer.origin.scope and _same_tokens(outer, inner):
                duplicates.append((inner, outer))
    _link(run, turns, tolerance)
    return turns


def total_tokens(turns: list[Turn]) -> tuple[int, int] | None:
    total_in = total_out = 0
    for turn in turns:
        tokens = turn.tokens
        if tokens is not None:
            total_in += tokens[0]
            total_out += tokens[1]
        elif not turn.traits & FAILED:
            return None
    return total_in, total_out


def coincide(one: SpanSummary, other: SpanSummary) -> bool:
    return abs(one.start - other.start) <= MS and abs(one.end - other.end) <= MS


def _same_tokens(one: SpanSummary, other: SpanSummary) -> bool:
    return 0 < one.tokens_in == other.tokens_in and one.tokens_out == other.tokens_out


def same_call(one: SpanSummary, other: SpanSummary) -> bool:
    """For model spans that overlap and are not nested. Parallel calls can have equal tokens."""
    ids, others = ([call.id for call in s.output.calls] if s.output else [] for s in (one, other))
    same_calls = ids == others and any(ids)
    if one.response_id and one.response_id == other.response_id:
        # Stand-in servers give every response the same id.
        if is_unique(one.response_id) or one.origin.scope != other.origin.scope:
            return True
    if coincide(one, other) or one.origin.scope != other.origin.scope:
        return same_calls or _same_tokens(one, other)
    return same_calls and any(map(is_unique, ids))


def _link(run: Run, turns: list[Turn], tolerance: int) -> None:
    """Give each turn its successor and the tool spans that start in it."""
    starts = [turn.span.start for turn in turns]
    for number, turn in enumerate(turns, 1):
        # Model calls that overlap this one are another branch, not its continuation.
        number = bisect_right(starts, turn.span.end - tolerance, number)
        if turn.next is not None or number < len(turns):
            turn.next = turn.next or turns[number]
            turn.closes = turn.next.span.start
        else:
            turn.closes = max(run.span.end, turn.span.end)
    for tool in run.tools:
        if number := bisect_right(starts, tool.start):
            turns[number - 1].tools.append(tool)


def _collapse(turns: list[Turn], run: Run) -> list[Turn]:
    """Keep the innermost model spans. A span that wraps exactly one lends it what it lacks."""
    wrapped: dict[bytes, int] = {}
    for turn in turns:
        if (outer := run.nested.get(turn.span.id)) and not outer.traits & NESTS_TURNS:
            wrapped[outer.id] = wrapped.get(outer.id, 0) + 1
    innermost = [turn for turn in turns if turn.span.id not in wrapped]
    for turn in innermost:
        outer = run.nested.get(turn.span.id)
        while outer is not None and outer.role == MODEL and wrapped.get(outer.id) == 1:
            turn.absorb(outer)
            outer = run.nested.get(outer.id)
    return innermost


class Fit(NamedTuple):
    """The times between which a span must start, and must end, to fill a gap."""

    earliest_start: int
    latest_start: int
    earliest_end: int
    latest_end: int


class Source(Enum):
    """Why a tool span is expected."""

    MODEL_OUTPUT = auto()
    # Only the agent span records messages.
    AGENT_OUTPUT = auto()
    # The call entered the run approved and unanswered.
    APPROVED = auto()
    # Its result opens the run's first prompt, after a pause.
    RESUMED = auto()
    # A model call that has no span asked for it.
    LOST_TURN = auto()
    # These have no call on record: a turn that seems to have asked for tools, a step that a
    # framework opened for a call, and a stretch between a turn's tool spans.
    UNSEEN_TURN = auto()
    EMPTY_STEP = auto()
    PAUSE = auto()


class ExpectedCall:
    def __init__(
        self,
        source: Source,
        run: Run,
        turn: Turn | None,
        call: Call | None = None,
        number: int = 0,
        *,
        fit: Fit | None = None,
        before: Turn | None = None,
    ) -> None:
        """`before` is the first turn, for a call that ran ahead of it."""
        self.source = source
        self.run = run
        self.turn = turn
        self.call = call
        # It tells the findings of one turn apart.
        self.number = number
        self.fit = fit
        self.next_turn = turn.next if turn else before
        self.opens = turn.opens if turn else run.span.start
        self.closes = turn.closes if turn else before.span.start if before else run.span.end
        # The span that covers it, and the rule that decided about it.
        self.span: SpanSummary | None = None
        self.rule = HAS_SPAN

    @property
    def since(self) -> int:
        """The earliest that its tool could start: a streamed call can precede its turn's end."""
        return self.opens if self.turn is None else self.turn.span.start
