"""A run's spans are its own, and each hangs where it belongs."""

import re
from collections.abc import Iterator
from operator import attrgetter

from spanguard.checks.calls import RunCalls
from spanguard.checks.context import CheckContext, describe
from spanguard.model import kinds
from spanguard.model.spans import TOOL, SpanSummary

_conversation = attrgetter("conversation")


def _misplaced(calls: RunCalls) -> Iterator[tuple[SpanSummary, str, str]]:
    run, own = calls.run, calls.run.span.conversation
    members = run.models + run.tools if own else []
    # A provider's id for a thread is of another make than the application's for a session.
    comparable = any(span.conversation == own for span in members)
    for span in members:
        other = span.conversation
        if other and other != own and (comparable or _make(other) == _make(own)):
            yield span, "other_conversation", "belongs to another conversation than its run"
    if run.inner:
        turn_of = {e.span.id: e.turn for e in calls.calls + calls.open if e.span and e.turn}
        for span in run.inner:
            outer = run.nested[span.id]
            if span.role == TOOL and turn_of.get(span.id, 0) is turn_of.get(outer.id):
                yield span, "chained_calls", "is under that of another call of the same turn"


def _make(conversation: str) -> tuple[str, ...]:
    """Return an id's leading word, if it has one, and its punctuation."""
    return tuple(re.findall(r"^[a-z]*[g-z][a-z]*(?=[\W_])|[\W_]", conversation))


def verify(context: CheckContext, calls: RunCalls) -> str:
    run, own = calls.run, calls.run.span.conversation
    suspect = run.inner or (own and set(map(_conversation, run.models + run.tools)) - {"", own})
    return "fails" if suspect and any(_misplaced(calls)) else "holds"


def diagnose(context: CheckContext, calls: RunCalls) -> str:
    for span, rule, what in _misplaced(calls):
        message = f"{describe(span)} {what}."
        context.find(kinds.WRONG_PARENT, span, calls.run, message, {"rule": rule})
    return "fails"
