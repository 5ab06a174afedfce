"""What is true of every whole run.

`verify` is cheap, and says "holds", "fails", "unseen" or, where the run claims nothing, "n/a".
Only a failure is diagnosed, which raises the findings and has the last word, since it may find an
innocent explanation.
"""

from collections.abc import Callable
from typing import Final, NamedTuple

from spanguard.checks import (
    accounting,
    durations,
    enclosure,
    membership,
    missing_calls,
    missing_turns,
    placement,
)
from spanguard.checks.calls import RunCalls
from spanguard.checks.context import CheckContext

Check = Callable[[CheckContext, RunCalls], str]


class Invariant(NamedTuple):
    id: str
    statement: str
    verify: Check
    diagnose: Check


def _verify_calls(context: CheckContext, calls: RunCalls) -> str:
    missing = calls.open and any(expected.span is None for expected in calls.open)
    return "fails" if missing else calls.visibility


INVARIANTS: Final = (
    # This comes first, since a lost turn's calls are judged with the others.
    Invariant(
        "turns", "Every model call has its span.", missing_turns.verify, missing_turns.diagnose
    ),
    Invariant("calls", "Every call has its span.", _verify_calls, missing_calls.diagnose),
    Invariant(
        "enclosure",
        "Tool and model spans lie within the run.",
        enclosure.verify,
        enclosure.diagnose,
    ),
    Invariant(
        "durations", "Each span lasts as long as its work.", durations.verify, durations.diagnose
    ),
    Invariant(
        "membership", "Each span hangs where it belongs.", membership.verify, membership.diagnose
    ),
    Invariant(
        "once",
        "Each call is recorded once.",
        accounting.verify_once,
        accounting.diagnose_duplicates,
    ),
    Invariant(
        "usage", "The run's tokens add up.", accounting.verify_usage, accounting.diagnose_usage
    ),
    # A missing parent is reported once for the trace, however many runs it leaves hanging.
    Invariant(
        "parent", "The run's parent has arrived.", placement.verify_parent, lambda *_: "fails"
    ),
)
