"""Says why a span is missing. A trace gives part of the evidence, and history the rest."""

from typing import Final

from msgspec import Struct

from spanguard.checks.rules import Rule


class CauseEvidence(Struct, kw_only=True):
    """What is known of one finding. Each text is history's account, and empty if it has none."""

    # Whether a span of a call is nowhere to be found, or is in another trace.
    is_absent: bool = False
    is_elsewhere: bool = False
    # Whether a manifest lists it, or is complete without it.
    listed: bool = False
    unlisted: bool = False
    # Whether a span from the time of the call hangs from a parent that never came.
    has_child: bool = False
    # Whether a span of another sort, which ended just before or after it, is missing too.
    lacks_neighbour: bool = False
    # When the last span of a run that breaks off ended; else 0.
    broke_off_at: int = 0
    process_silent: bool = False
    # Whether this version has made spans of the same tool in other traces.
    goes_astray: bool = False
    overflow_nearby: bool = False
    split: str = ""
    stopped: str = ""
    new_version: str = ""
    never_spanned: str = ""


_E: Final = CauseEvidence
# fmt: off
CAUSE_RULES: Final[tuple[Rule[CauseEvidence], ...]] = (
    Rule("other_trace", "context_lost", "the span is in another trace",
         lambda e: e.is_elsewhere, _E(is_elsewhere=True)),
    Rule("others_astray", "context_lost",
         "the run's manifest lacks the span, and this tool's others are in other traces",
         lambda e: e.unlisted and e.goes_astray, _E(unlisted=True, goes_astray=True)),
    Rule("unlisted", "not_instrumented", "the run's manifest shows that no span was made",
         lambda e: e.unlisted and not e.has_child, _E(unlisted=True)),
    Rule("many_services", "split_routing", "parts of many traces of many services are missing",
         lambda e: e.split, _E(split="?", listed=True)),
    Rule("listed", "dropped", "the run's manifest lists the span",
         lambda e: e.listed, _E(listed=True, stopped="?")),
    Rule("silent_process", "process_exited",
         "the run breaks off, and its process has been silent since",
         lambda e: e.process_silent, _E(process_silent=True)),
    Rule("always_then_never", "filtered",
         "the tool's spans stopped with no new version, while their neighbours arrive",
         lambda e: e.stopped, _E(stopped="?", has_child=True)),
    Rule("new_version", "regression", "it began with a version",
         lambda e: e.new_version, _E(new_version="?")),
    Rule("never_spanned", "not_instrumented", "the tool has never had a span, while others do",
         lambda e: not e.has_child and e.never_spanned, _E(never_spanned="?")),
    Rule("neighbours", "queue_overflow",
         "spans of other sorts that its process ended at that time are missing too",
         lambda e: e.lacks_neighbour or e.overflow_nearby, _E(lacks_neighbour=True)),
    Rule("named_as_parent", "dropped", "a span from the time of the call names a missing parent",
         lambda e: e.has_child and not e.unlisted, _E(has_child=True)),
    Rule("no_evidence", "unknown", "nothing shows why",
         lambda e: True, _E()),
)
# fmt: on
# These rules' causes also hold for the findings that made the history.
FROM_HISTORY: Final = ("always_then_never", "new_version", "never_spanned")
