"""Lays a run out as turns: one model call each, and the time after it in which tools can run."""

from bisect import bisect_right
from typing import NamedTuple

from spanguard.checks.runs import Run, by_start
from spanguard.facts.model import (
    AGENT,
    ASKED,
    ENCLOSES_TOOLS,
    FAILED,
    FINISHED,
    MODEL,
    Call,
    Fact,
    Messages,
)


class Turn:
    __slots__ = ("closes", "fact", "next", "opens", "output", "spans", "tools", "traits")

    def __init__(self, fact: Fact) -> None:
        self.fact = fact
        # The model spans that record this one call, innermost first.
        self.spans = [fact]
        self.output = fact.output
        self.traits = fact.traits
        # When its tools can run.
        self.opens = fact.start if fact.traits & ENCLOSES_TOOLS else fact.end
        self.closes = fact.end
        self.next: Turn | None = None
        self.tools: list[Fact] = []

    def absorb(self, other: Fact) -> None:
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
        paused = self.closes - self.opens >= min_tool_time
        return loops and goes_on and paused and not self.traits & FAILED


def turns_of(run: Run) -> list[Turn]:
    turns = [*map(Turn, sorted(run.models, key=by_start))]
    return _collapse(turns, run) if run.nested else turns


def link_turns(run: Run, turns: list[Turn], tolerance: int) -> None:
    """Give each turn its successor and the tool spans that start in it."""
    starts = [turn.fact.start for turn in turns]
    for number, turn in enumerate(turns, 1):
        # Model calls that overlap this one are another branch, not its continuation.
        number = bisect_right(starts, turn.fact.end - tolerance, number)
        if number < len(turns):
            turn.next = turns[number]
            turn.closes = starts[number]
        else:
            turn.closes = max(run.span.end, turn.fact.end)
    for tool in run.tools:
        if number := bisect_right(starts, tool.start):
            turns[number - 1].tools.append(tool)


def _collapse(turns: list[Turn], run: Run) -> list[Turn]:
    """Keep the innermost model spans. A span that wraps exactly one lends it what it lacks."""
    wrapped: dict[bytes, int] = {}
    for turn in turns:
        if (outer := run.nested.get(turn.fact.id)) is not None:
            wrapped[outer.id] = wrapped.get(outer.id, 0) + 1
    innermost = [turn for turn in turns if turn.fact.id not in wrapped]
    for turn in innermost:
        outer = run.nested.get(turn.fact.id)
        while outer is not None and outer.role == MODEL and wrapped[outer.id] == 1:
            turn.absorb(outer)
            outer = run.nested.get(outer.id)
    return innermost


class Fit(NamedTuple):
    """The times between which a span must start, and must end, to fill a gap."""

    earliest_start: int
    latest_start: int
    earliest_end: int
    latest_end: int


class Declared:
    """A call that a run asked for, or a turn that asked for tools unseen (`call` is None)."""

    __slots__ = ("call", "closes", "fit", "number", "opens", "resumed_by", "run", "span", "turn")

    def __init__(
        self,
        run: Run,
        turn: Turn | None,
        call: Call | None,
        number: int,
        fit: Fit | None = None,
    ) -> None:
        self.run = run
        # None if it is the agent span that speaks.
        self.turn = turn
        self.call = call
        # Its place among its span's calls; below zero if no output declares it.
        self.number = number
        self.fit = fit
        # For a call that entered the run approved: the turn that gets its result.
        self.resumed_by: Turn | None = None
        self.opens = run.span.start if turn is None else turn.opens
        self.closes = run.span.end if turn is None else turn.closes
        # The span that covers it.
        self.span: Fact | None = None

    @property
    def since(self) -> int:
        """The earliest that its tool could start: a streamed call can precede its turn's end."""
        return self.opens if self.turn is None else self.turn.fact.start
