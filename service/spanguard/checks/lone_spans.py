"""Model spans and tools' own work that started a trace of their own while a run was open.

A run looks for them only in services that have shown such roots, since most never do.
"""

from collections.abc import Iterator
from itertools import islice

from spanguard.checks import index_keys
from spanguard.checks.calls import RunCalls
from spanguard.checks.context import CheckContext
from spanguard.checks.index_keys import LONE_SPANS, LoneModelSpan, UnmatchedToolSpan
from spanguard.checks.runs import Run
from spanguard.dialects.parsing.calls import is_unique
from spanguard.model import kinds
from spanguard.model.spans import MODEL, Call, Origin, SpanSummary

_MAX_CANDIDATES = 64


def offer(context: CheckContext, span: SpanSummary) -> None:
    """Enter a model span that is a root, unless its service has nothing but model calls."""
    lookups, origin = context.lookups, span.origin
    if span.links or not lookups.has_shown(origin.service, index_keys.INSTRUMENTED):
        return
    entry = LoneModelSpan(lookups.trace_id, span.id, span.start, span.end, span.conversation)
    ids = [call.id for call in span.output.calls if is_unique(call.id)] if span.output else []
    keys = [*map(index_keys.asking_for, ids)]
    keys += index_keys.at(origin.process, span.start, models=True) if origin.instance else []
    context.report.entries += [(key, entry) for key in keys]


def asking_for(context: CheckContext, call_id: str) -> list[LoneModelSpan]:
    entries = context.lookups.entries(index_keys.asking_for(call_id)) if is_unique(call_id) else ()
    return [entry for entry in entries if isinstance(entry, LoneModelSpan)]


def _during(
    context: CheckContext, origin: Origin, start: int, end: int, *, models: bool
) -> Iterator[LoneModelSpan | UnmatchedToolSpan]:
    lookups, own = context.lookups, context.lookups.trace_id
    if origin.instance and lookups.has_shown(origin.service, LONE_SPANS):
        for key in index_keys.during(origin.process, start, end, models=models):
            for entry in islice(lookups.entries(key), _MAX_CANDIDATES):
                if isinstance(entry, LoneModelSpan | UnmatchedToolSpan):
                    if start <= entry.start <= entry.end <= end and entry.trace_id != own:
                        yield entry


def explain(
    context: CheckContext, calls: RunCalls, start: int, end: int, unasked: list[Call]
) -> bool:
    """Report the span of a turn that a run lacks, if another trace has it."""
    by_id = [span for call in unasked for span in asking_for(context, call.id)]
    by_time = _during(context, calls.run.span.origin, start, end, models=True)
    found = [span for span in (*by_id, *by_time) if span.end >= calls.run.span.start]
    if found:
        _report(context, calls.run, found[0], "that the run lacks", proven=True)
    return bool(found)


def check(context: CheckContext, runs: list[RunCalls]) -> None:
    """Report one lone span, at most, that only its conversation or its time ties to this trace."""
    tree = context.tree
    for calls in runs:
        run = calls.run
        if calls.lost_turns or run.span.role == MODEL:
            continue
        *_, top = tree.lineage(run.span)
        top = top if top.origin.process == run.span.origin.process else run.span
        for lone in _during(context, top.origin, top.start, top.end, models=True):
            same = isinstance(lone, LoneModelSpan) and lone.conversation == run.span.conversation
            proven = same and bool(run.span.conversation)
            if proven or not any(s.start < lone.end and lone.start < s.end for s in run.models):
                if same or not (isinstance(lone, LoneModelSpan) and lone.conversation):
                    _report(context, run, lone, "of the run's process", proven=proven)
                    return
        for tool in run.tools:
            for origin in {tool.origin, *(s.origin for s in tree.children.get(tool.id, ()))}:
                for lone in _during(context, origin, tool.start, tool.end, models=False):
                    if isinstance(lone, UnmatchedToolSpan) and not is_unique(lone.call_id):
                        _report(context, run, lone, f"within the call to {tool.label}", False)
                        return


def _report(
    context: CheckContext,
    run: Run,
    lone: LoneModelSpan | UnmatchedToolSpan,
    relation: str,
    proven: bool,
) -> None:
    what = "model" if isinstance(lone, LoneModelSpan) else "tool"
    context.find(
        kinds.SPAN_DETACHED,
        run.span,
        run,
        f"A {what} span {relation} started trace {lone.trace_id.hex()} while the run was open.",
        {"other_span_id": lone.span_id.hex()},
        which=lone.span_id + b"!" * proven,
        other_trace=lone.trace_id,
        severity="" if proven else "info",
    )
