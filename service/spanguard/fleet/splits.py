"""What a trace posts and watches in a fleet, beyond what its checks did, in case it is split."""

from itertools import islice
from typing import Final

from msgspec import structs

from spanguard.checks import joins
from spanguard.checks.joins import Claim, Part, Stray
from spanguard.checks.knowledge import Knowledge, scoped
from spanguard.checks.report import Report
from spanguard.facts.model import BACKFILLED, TOOL
from spanguard.window.dossier import Dossier
from spanguard.window.held import tenant_name_of, trace_id_of

_MAX_VOUCHED: Final = 256


def is_backfill(dossier: Dossier) -> bool:
    """Any replica may backfill. That splits nothing, and the store has resolved the finding."""
    return bool(dossier.facts) and all(f.traits & BACKFILLED for f in dossier.facts.values())


def has_other_parts(key: bytes, replica: int, knowledge: Knowledge) -> bool:
    parts = knowledge.look(scoped(tenant_name_of(key), joins.parts_of(trace_id_of(key))))
    return any(part != Part(replica) for part in parts)


def has_only_tools(dossier: Dossier, report: Report) -> bool:
    """Whether all that is here of a trace is tool spans under a missing parent."""
    return not report.whole and {f.role for f in dossier.facts.values() if f.role} == {TOOL}


def extend(
    key: bytes, dossier: Dossier, report: Report, replica: int, knowledge: Knowledge
) -> None:
    trace_id = trace_id_of(key)
    unsettled = dossier.split or report.unfinished or not report.whole
    if unsettled or report.findings or report.posts:
        report.watches += joins.parts_of(trace_id), joins.in_trace(trace_id)
    if dossier.split or (dossier.seen_before and not report.whole):
        # The link that makes a stray healthy may be on a span that went elsewhere.
        report.posts = [
            (where, structs.replace(entry, unsure=True) if isinstance(entry, Stray) else entry)
            for where, entry in report.posts
        ]
    if dossier.split:
        _vouch(key, dossier, report, knowledge)
    if unsettled or any(isinstance(entry, Stray) for _, entry in report.posts):
        report.posts.append((joins.parts_of(trace_id), Part(replica)))


def _vouch(key: bytes, dossier: Dossier, report: Report, knowledge: Knowledge) -> None:
    """No replica can tell whether a split run's call was healthy, so its span is no orphan."""
    tenant, claim = tenant_name_of(key), Claim(trace_id_of(key), "", "matched")
    outputs = (fact.output for fact in reversed(dossier.facts.values()) if fact.output)
    ids = (call.id for output in outputs for call in output.calls if joins.is_unique(call.id))
    for watch in map(joins.by_call, islice(ids, _MAX_VOUCHED)):
        report.watches.append(watch)
        for stray in knowledge.look(scoped(tenant, watch)):
            if isinstance(stray, Stray) and stray.trace_id != claim.trace_id:
                report.posts.append((joins.claims_on(stray.trace_id, stray.span_id), claim))
