"""Compares manifests with the spans that arrived.

A listed span that is absent gets a stand-in, so that the other checks see the trace as it was made
and the loss is reported once.
"""

from collections.abc import Iterator

from spanguard.checks.accounting import note_unaccounted
from spanguard.checks.calls import RunCalls
from spanguard.checks.context import CheckContext, ms
from spanguard.checks.index_keys import unlistable_tool
from spanguard.checks.missing_calls import call_reference
from spanguard.checks.runs import Run
from spanguard.model import kinds, manifest
from spanguard.model.spans import (
    ABSENT,
    AGENT,
    BACKFILLED,
    LIFETIME_USAGE,
    MODEL,
    OTHER,
    STEP,
    TOOL,
    Call,
    SpanSummary,
)

Spans = dict[bytes, SpanSummary]
_SUBJECTS = {MODEL: "A model call", STEP: "A whole run"}


class Listing:
    def __init__(self, spans: Spans, holders: list[SpanSummary]) -> None:
        # The ids in manifests that are complete, each with the id of the manifest's span.
        self._listed: dict[bytes, bytes] = {}
        # Each stand-in, with the span whose manifest lists it.
        self.absent: dict[bytes, tuple[SpanSummary, SpanSummary]] = {}
        for holder in sorted(holders, key=lambda span: span.id):
            ids = manifest.listed_ids(holder.manifest)
            if holder.manifest.endswith(manifest.COMPLETE):
                self._listed |= dict.fromkeys(ids, holder.id)
            if not all(map(spans.__contains__, ids)):
                self.absent |= {span.id: (span, holder) for span in _stand_ins(holder, spans)}
        for span in spans.values() if self.absent else ():
            if span.traits & BACKFILLED:
                self._replace_with(span)

    def _replace_with(self, backfilled: SpanSummary) -> None:
        def distance(span: SpanSummary) -> tuple[bool, int]:
            return span.call_id != backfilled.call_id, abs(span.start - backfilled.start)

        tools = (span for span, _ in self.absent.values() if span.role == TOOL)
        alike = [s for s in tools if s.call_id == backfilled.call_id or not s.call_id]
        if alike := [s for s in alike if s.call_id or s.label == backfilled.label]:
            del self.absent[min(alike, key=distance).id]

    def covers(self, context: CheckContext, run: Run) -> bool:
        """Whether the run's own process has listed every model and tool span that it made."""
        origin = run.span.origin
        made = [s for s in run.models + run.tools if s.traits & ABSENT or not s.traits & BACKFILLED]
        unlisted = [span for span in made if span.id not in self._listed]
        if len(unlisted) == len(made):
            return False
        # These were made beyond a remote parent or by another provider, or taken for plain spans.
        own = {self._listed.get(span.id) for span in run.models} - {None}
        tools = (s.label for s in made if s.role == TOOL and self._listed.get(s.id) not in own)
        context.report.shown.update((origin.service, unlistable_tool(tool)) for tool in tools)
        return all(span.origin.process != origin.process for span in unlisted)

    def report(self, context: CheckContext, runs: list[RunCalls]) -> None:
        owners = {s.id: c for c in runs for s in c.run.models + c.run.tools + c.run.inner}
        by_span = {calls.run.span.id: calls for calls in runs}
        asked = {e.span.id: e for calls in runs for e in calls.calls + calls.open if e.span}
        for span, holder in self.absent.values():
            calls, expected = owners.get(span.id), asked.get(span.id)
            if span.role == STEP:
                # It stands for a run of which nothing came.
                calls = by_span.get(
                    next((s.id for s in context.tree.lineage(span) if s.id in by_span), b"")
                )
            if span.role == OTHER or not _is_lost(context, span, holder, calls):
                continue
            call = (expected and expected.call) or Call(span.call_id, span.label)
            evidence: dict[str, object] = {
                "rule": "listed",
                "call": call_reference(expected) if expected else span.id.hex(),
                "gap_start_unix_nano": str(span.start),
                "gap_end_unix_nano": str(span.end),
                "gap_ms": ms(span.end - span.start),
                "missing_span_id": span.id.hex(),
            }
            if calls and not calls.verdict.unaccounted:
                is_own = not calls.run.span.traits & LIFETIME_USAGE
                lacks_turns = any(turn.span.traits & ABSENT for turn in calls.turns)
                note_unaccounted(context, calls, tokens=is_own and lacks_turns)
            if calls and span.role == TOOL:
                evidence["unaccounted_ms"] = ms(calls.verdict.unaccounted)
            subject = _SUBJECTS.get(span.role, f"The call to {call.name or 'a tool'}")
            run = calls.run if calls and not calls.run.span.traits & ABSENT else None
            context.find(
                kinds.LOST if span.role == TOOL else kinds.MODEL_LOST,
                run.span if run else holder,
                run,
                f"{subject} has no span, although the application made one.",
                evidence,
                call=call,
                which=span.id,
            )
            if calls and not run:
                calls.verdict.violated = True


def _is_lost(
    context: CheckContext, span: SpanSummary, holder: SpanSummary, calls: RunCalls | None
) -> bool:
    """Move a stand-in from the run's matched calls to the outcome that it has."""
    service = holder.origin.service
    is_early = context.lookups.in_gap(f"first_spans/{service}", "", span.end, span.end)
    doubt = context.doubt(holder) or ("hop_trouble" if is_early else "")
    who = context.who(calls.run if calls else holder)
    exempt = span.role == TOOL and context.policy.exempts(who, span.label)
    outcome = "exempt" if exempt else "unconfirmed" if doubt else "lost"
    if calls is None:
        return outcome == "lost"
    verdict, outer = calls.verdict, calls.run.nested.get(span.id)
    verdict.reason = verdict.reason if exempt else doubt or verdict.reason
    if span.role == TOOL and not (outer and outer.role == TOOL):
        verdict.matched, verdict.tool_spans = max(0, verdict.matched - 1), verdict.tool_spans - 1
        is_accepted = outcome == "lost" and context.accepts(calls.run, kinds.LOST, span.label)
        counted = "accepted" if is_accepted else outcome
        setattr(verdict, counted, getattr(verdict, counted) + 1)
    return outcome == "lost"


def _stand_ins(holder: SpanSummary, spans: Spans) -> Iterator[SpanSummary]:
    entries = manifest.entries(holder.manifest)
    listed = {entry.id for entry in entries}
    parents = {span.parent for span in spans.values()}
    for role, span_id, parent, start, end, tool, call_id in entries:
        # An agent span that has left children is their missing parent.
        if span_id not in spans and not (role == AGENT and span_id in parents):
            yield SpanSummary(
                span_id,
                parent if parent in spans or parent in listed else holder.id,
                max(0, holder.start + start),
                max(0, holder.start + end),
                tool,
                holder.origin,
                role=STEP if role == AGENT else role,
                # Like a backfilled span, it is exempt from the checks of time and place.
                traits=ABSENT | BACKFILLED,
                label=tool,
                call_id=call_id,
            )
