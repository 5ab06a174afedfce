"""Keeps a long trace's state small, so that a new span costs in proportion to its run.

A run that is decided moves to a record of its own, and so does each span outside the runs. Aliases
lead to the records: from a span's id, from a parent to its children, and from a call's id to the
side that lacks the other. Before a judgement, whatever the live spans refer to is loaded again.
"""

from collections.abc import Collection, Iterator
from typing import Final

from msgspec import structs

from spanguard.checks.context import Report
from spanguard.detector.state import TraceState
from spanguard.detector.state_store import TraceStateStore
from spanguard.dialects.parsing.calls import is_unique
from spanguard.model.findings import Finding
from spanguard.model.kinds import PARENT_MISSING
from spanguard.model.manifest import listed_ids
from spanguard.model.spans import (
    AGENT,
    ARCHIVED_BELOW,
    FINISHED,
    MODEL,
    OTHER,
    REMOTE_PARENT,
    STEP,
    TOOL,
    SpanSummary,
)

# A trace with fewer runs than this is judged as a whole, and so is a run with more spans.
MIN_RUNS: Final = 16
_MAX_RECORD: Final = 1024
# One archived span under each missing parent stays as a stand-in, so that this can be reported.
_MAX_STAND_INS: Final = 16
# To tell whether an agent span that has just come holds other runs, this many children are loaded.
_SAMPLE: Final = 8
_RECORD, _SPAN, _CHILDREN, _CALL, _TOOL = b"\0r", b"\0s", b"\0p", b"\0c", b"\0t"

Spans = dict[bytes, SpanSummary]


def _children(spans: Spans) -> dict[bytes, list[SpanSummary]]:
    children: dict[bytes, list[SpanSummary]] = {}
    for span in spans.values():
        children.setdefault(span.parent, []).append(span)
    return children


def lineage(spans: Spans, span: SpanSummary) -> Iterator[SpanSummary]:
    for _ in range(len(spans)):
        yield span
        if span.parent not in spans:
            return
        span = spans[span.parent]


def _below(children: dict[bytes, list[SpanSummary]], top: bytes) -> list[bytes]:
    found, seen = [top], {top}
    for parent in found:
        found += (new := [span.id for span in children.get(parent, ()) if span.id not in seen])
        seen.update(new)
    return found


def _may_ask(model: SpanSummary) -> bool:
    output = model.output
    return bool(output.calls or output.cut) if output else not model.traits & FINISHED


def _run_roots(spans: Spans) -> set[bytes]:
    """Return, for each tool and model span, the highest id that its run may reach up to."""
    roots = set()
    members = (span for span in spans.values() if span.role >= MODEL)
    for member in members:
        step = b""
        for top in lineage(spans, member):
            if top.role == AGENT:
                break
            step = top.id if top.role == STEP else step
        if top.role == AGENT or step:
            roots.add(top.id if top.role == AGENT else step)
        elif member.role == MODEL and not _may_ask(member):
            # A guardrail or a title beside the runs has nothing to do with them.
            roots.add(member.id)
        elif member.role == MODEL:
            roots.add(top.id if not top.parent or top.traits & REMOTE_PARENT else top.parent)
        elif not is_unique(member.call_id):
            # With an id, a tool span outside the runs finds its call through an alias.
            roots.add(member.parent)
    return roots


def _call_ids(spans: Collection[SpanSummary]) -> tuple[set[str], set[str]]:
    """Return the ids of the calls that lack a tool span here, and of the reverse."""
    asked = {call.id for span in spans if span.output for call in span.output.calls}
    recorded = {span.call_id for span in spans if span.role == TOOL}
    return set(filter(is_unique, asked - recorded)), set(filter(is_unique, recorded - asked))


def load_related(store: TraceStateStore, key: bytes, state: TraceState) -> list[bytes]:
    """Return the keys of the records that were loaded."""
    loaded: list[bytes] = []
    asked: set[bytes] = set()

    def load(record_key: bytes) -> bytes:
        record = store.get(record_key) if record_key in store.index else None
        if record is not None and record.spans:
            state.stand_ins = tuple(s for s in state.stand_ins if s not in record.spans)
            for span in record.spans.values():
                live = state.spans.get(span.id)
                if live is None or live.traits & ARCHIVED_BELOW or not span.unread:
                    state.spans[span.id] = span
            state.logs |= record.logs
            state.raised |= record.raised
            state.counted |= record.counted
            store.put(record_key, TraceState(0, 0, 0, previous=record.previous), 0)
            loaded.append(record_key)
        return record.previous if record else b""

    def follow(alias: bytes, most: int = 1) -> None:
        if alias not in asked and key + alias in store.index:
            asked.add(alias)
            record_key = store.get_alias(key + alias)
            while record_key and most:
                record_key, most = load(record_key), most - 1
            if most < 0:
                store.put_alias(key + alias, b"")

    for record_key in state.wanted:
        load(record_key)
    state.wanted, before = (), -1
    while len(loaded) > before:
        before = len(loaded)
        live = {s.id: s for s in state.spans.values() if s.id not in state.stand_ins}
        children = _children(live)
        for parent in {below for root in _run_roots(live) for below in _below(children, root)}:
            follow(_CHILDREN + parent, -1)
        for span_id in {*live, *children, *(log.span_id for log in state.logs.values())}:
            follow(_SPAN + span_id)
        for span in live.values():
            for listed in listed_ids(span.manifest) if span.manifest else ():
                follow(_SPAN + listed)
            if span.role == AGENT and not span.traits & ARCHIVED_BELOW and span.id not in children:
                follow(_CHILDREN + span.id, _SAMPLE)
        for alias, call_ids in zip((_TOOL, _CALL), _call_ids(live.values()), strict=True):
            for call_id in call_ids:
                follow(alias + call_id.encode())
    return loaded


def latest_records(
    store: TraceStateStore, key: bytes, state: TraceState, most: int
) -> Iterator[TraceState]:
    for number in range(state.archived, max(0, state.archived - most), -1):
        if (name := key + _RECORD + b"%d" % number) in store.index and (record := store.get(name)):
            yield record


def decided_parts(
    state: TraceState, report: Report, pending: list[Finding], held: Collection[bytes]
) -> list[list[bytes]]:
    """Return the ids of each part that can be archived, its top first. Parents come last."""
    spans = {span.id: span for span in state.spans.values() if span.id not in state.stand_ins}
    children, roots = _children(spans), _run_roots(spans)
    runs = {verdict.span.id for verdict in report.verdicts}
    undecided = (runs - state.counted.keys()).union(report.interdependent, report.detached)
    undecided.update(bytes.fromhex(finding.span_id) for finding in pending)
    # A span that is still held takes its marks from the findings that are live.
    for finding in state.raised.values():
        marked = (bytes.fromhex(i) for i in (finding.span_id, finding.run_span_id) if i)
        undecided.update(span_id for span_id in marked if span_id in held)
    todo = [s for s in spans.values() if s.parent not in spans and s.parent not in roots]
    parts, outer = [], []
    for span in todo:
        if span.id not in roots and span.id not in runs:
            outer.append(span.id)
            todo += children.get(span.id, ())
        elif len(part := _below(children, span.id)) <= _MAX_RECORD:
            if undecided.isdisjoint(part) and not runs.isdisjoint(part):
                parts.append(part)
    if len(parts) < MIN_RUNS and not state.archived:
        return []
    gone = {part[0] for part in parts}
    for span_id in reversed(outer):
        if span_id not in undecided and all(s.id in gone for s in children.get(span_id, ())):
            gone.add(span_id)
            parts.append([span_id])
    return parts


def move_out(
    store: TraceStateStore, key: bytes, state: TraceState, parts: list[list[bytes]]
) -> Iterator[tuple[bytes, TraceState, Spans]]:
    """Yield each new record's key and content, and the spans above it. The caller stores it."""
    spans = state.spans
    for span_id in state.stand_ins:
        if span_id in spans and spans[span_id].parent in spans:
            del spans[span_id]
    stand_ins = {spans[span_id].parent: span_id for span_id in state.stand_ins if span_id in spans}
    records = {
        span_id: record for part in parts for record in [TraceState(0, 0, 0)] for span_id in part
    }
    for name, log in list(state.logs.items()):
        if log.span_id in records:
            records[log.span_id].logs[name] = state.logs.pop(name)
    for finding in list(state.raised.values()):
        record = records.get(bytes.fromhex(finding.span_id))
        if record is not None and finding.kind != PARENT_MISSING.name:
            record.raised[finding.id] = state.raised.pop(finding.id)
    for part in parts:
        top, record = spans[part[0]], records[part[0]]
        above = {span.id: span for span in lineage(spans, top) if span is not top}
        record.spans = {span_id: spans.pop(span_id) for span_id in part}
        record.counted = {run: state.counted.pop(run) for run in part if run in state.counted}
        state.archived += 1
        record_key = key + _RECORD + b"%d" % state.archived
        aliases = [_SPAN + span_id for span_id in part]
        for alias, call_ids in zip((_CALL, _TOOL), _call_ids(record.spans.values()), strict=True):
            aliases += [alias + call_id.encode() for call_id in call_ids]
        if top.parent:
            record.previous = store.get_alias(key + _CHILDREN + top.parent)
            aliases.append(_CHILDREN + top.parent)
        for alias in aliases:
            store.put_alias(key + alias, record_key)
        for span in above.values() if record.counted else ():
            span.traits |= ARCHIVED_BELOW
        if top.role != OTHER and top.parent and not (above or top.traits & REMOTE_PARENT):
            if stand_ins.setdefault(top.parent, top.id) == top.id:
                bare = structs.replace(top, reader=None, output=None, input=None, manifest="")
                spans[top.id] = structs.replace(bare, traits=ARCHIVED_BELOW, unread=True)
        yield record_key, record, above
    kept = tuple(stand_ins.values())
    state.stand_ins = kept[:_MAX_STAND_INS]
    for span_id in kept[_MAX_STAND_INS:]:
        del spans[span_id]
