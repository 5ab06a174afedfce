"""Looks in other traces for the spans that a run lacks, and offers them this trace's spare ones."""

from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from typing import Final, NamedTuple

from spanguard.checks import index_keys
from spanguard.checks.context import CheckContext
from spanguard.checks.index_keys import Claim, LinkTarget, UnmatchedToolSpan
from spanguard.checks.turns import ExpectedCall
from spanguard.dialects.parsing.calls import are_different, is_unique, same_name
from spanguard.model.spans import ASKED, BACKFILLED, EXPORTED, TOOL, SpanSummary

# How many spans are tried by name and time, under one key.
_MAX_CANDIDATES: Final = 512
_LINK_SAMPLE: Final = 64


class Found(NamedTuple):
    span: UnmatchedToolSpan
    # "link", "call_id" or "time".
    by: str


class Search:
    """Each span that is found serves one call of the trace."""

    def __init__(self, context: CheckContext) -> None:
        self._lookups = lookups = context.lookups
        self._policy, self._entries = context.policy, context.report.entries
        self._taken: set[UnmatchedToolSpan] = set()
        # The ids of calls that have a finding. An agent's summary can repeat its sub-agents' calls.
        self.reported: set[str] = set()
        # Spans that link to a trace which has not arrived, and their ancestors.
        self.above_absent_links: set[bytes] = set()
        links = {lookups.trace_id} if lookups.incomplete_reason else set()
        for span in context.tree.spans.values() if context.linked else ():
            links.update(span.links)
            if span.role != TOOL and not all(map(lookups.has_arrived, span.links)):
                self.above_absent_links.update(above.id for above in context.tree.lineage(span))
        keys = [index_keys.linking_to(lookups.trace_id), *map(index_keys.in_trace, sorted(links))]
        linked = [s for s in self._spans(keys, None) if s.span_id not in context.tree.spans]
        self._linked = dict.fromkeys(sorted(linked, key=lambda s: (s.start, s.span_id)))
        self._linked_by_id = {span.call_id: span for span in self._linked if span.call_id}

    def _spans(self, keys: Iterable[bytes], most: int | None) -> Iterator[UnmatchedToolSpan]:
        for key in keys:
            for entry in islice(self._lookups.entries(key), most):
                if isinstance(entry, UnmatchedToolSpan) and entry not in self._taken:
                    yield entry

    def find(self, expected: ExpectedCall) -> Found | None:
        found = self._by_link(expected) or self._by_id(expected) or self._by_time(expected)
        if found is not None and expected.call is not None:
            self._taken.add(found.span)
            self._linked.pop(found.span, None)
        return found

    def _by_link(self, expected: ExpectedCall) -> Found | None:
        span = self._linked_by_id.get(expected.call.id) if expected.call else None
        if span is not None and span in self._linked:
            return Found(span, "link")
        since = expected.since - self._policy.clock_skew
        for span in islice(self._linked, _MAX_CANDIDATES):
            if span.start >= since and _may_be(expected, span):
                return Found(span, "link")
        return None

    def _by_id(self, expected: ExpectedCall) -> Found | None:
        if expected.call is None or not is_unique(expected.call.id):
            return None
        since = expected.since - self._policy.clock_skew
        spans = self._spans([index_keys.by_call(expected.call.id)], _MAX_CANDIDATES)
        return self._nearest(expected, [span for span in spans if span.end >= since], "call_id")

    def _by_time(self, expected: ExpectedCall) -> Found | None:
        origin, call = expected.run.span.origin, expected.call
        # A resource that names no instance may be many processes. An equal id makes up for that,
        # unless it is only the tool's name and a counter.
        call_id = call.id if call and not is_unique(call.id) and call.name not in call.id else ""
        # So does a span that fills a pause in which tools are known to have run.
        turn = expected.turn
        asked = call is None and turn is not None and bool(turn.traits & ASKED)
        # Or one of the call's name, where a backend threw away the resource and the scope.
        by_pause = asked or bool(call and expected.run.span.traits & EXPORTED and not origin.scope)
        if not origin.instance and not call_id and not by_pause:
            return None
        since, until = expected.since - self._policy.early_tolerance, expected.closes
        fitting = [
            span
            for span in self._spans(
                index_keys.during(origin.process, since, until), _MAX_CANDIDATES
            )
            if since <= span.start <= until
            and (
                origin.instance
                or span.call_id == call_id != ""
                or (by_pause and _fills(expected, span))
            )
            and _may_be(expected, span)
            and _explains(expected, span)
        ]
        return self._nearest(expected, fitting, "time")

    def _nearest(
        self, expected: ExpectedCall, spans: list[UnmatchedToolSpan], by: str
    ) -> Found | None:
        def distance(span: UnmatchedToolSpan) -> tuple[int, bytes]:
            return abs(span.start - expected.opens) + abs(span.end - expected.closes), span.span_id

        others = [span for span in spans if span.trace_id != self._lookups.trace_id]
        return Found(min(others, key=distance), by) if others else None

    def claim(self, expected: ExpectedCall, span: UnmatchedToolSpan, outcome: str) -> None:
        claim = Claim(self._lookups.trace_id, expected.run.agent, outcome)
        self._entries.append((index_keys.claims_on(span.trace_id, span.span_id), claim))

    def is_sampled_apart(self, tool: str, until: int) -> bool:
        """Whether a tool's spans often link to runs that never came, so the reverse happens too."""
        entries = self._lookups.entries(index_keys.link_targets(tool), subscribe=False)
        latest = [e for e in islice(entries, _LINK_SAMPLE**2) if isinstance(e, LinkTarget)]
        # The runs of later ones may still be on their way.
        sample = [e for e in latest if e.span.end <= until][:_LINK_SAMPLE] or latest[-_LINK_SAMPLE:]
        absent = len(sample) - sum(map(self._has_its_run, sample))
        return absent > 1 and absent * 8 >= len(sample)

    def _has_its_run(self, target: LinkTarget) -> bool:
        """Of a run that went to another replica, only its claim is known."""
        claims = index_keys.claims_on(target.span.trace_id, target.span.span_id)
        return self._lookups.has_arrived(target.trace_id) or any(self._lookups.entries(claims))


def search_of(context: CheckContext) -> Search:
    search: Search = context.search or Search(context)
    context.search = search
    return search


def _may_be(expected: ExpectedCall, span: UnmatchedToolSpan) -> bool:
    call = expected.call
    if (fit := expected.fit) is not None:
        starts = fit.earliest_start <= span.start <= fit.latest_start
        return starts and fit.earliest_end <= span.end <= fit.latest_end
    if call is None:
        return True
    if is_unique(call.id) and is_unique(span.call_id):
        return call.id == span.call_id
    return not are_different(call.id, span.call_id) and same_name(call.name, span.tool)


def _explains(expected: ExpectedCall, span: UnmatchedToolSpan) -> bool:
    """A turn that is only presumed to have asked for tools needs a span that accounts for it."""
    turn = expected.turn
    if expected.call is not None or expected.fit is not None or turn is None or turn.traits & ASKED:
        return True
    return (span.end - span.start) * 4 >= expected.closes - expected.opens


def _fills(expected: ExpectedCall, span: UnmatchedToolSpan) -> bool:
    pause = expected.closes - expected.opens
    inside = expected.opens <= span.start and span.end <= expected.closes
    took = span.end - span.start
    adjoins = min(span.start - expected.opens, expected.closes - span.end) * 8 <= took
    return inside and (expected.fit is not None or adjoins or took * 2 >= pause)


def links_above(context: CheckContext, span: SpanSummary) -> set[bytes]:
    return (
        {link for s in context.tree.lineage(span) for link in s.links} if context.linked else set()
    )


def offer(
    context: CheckContext, tool: SpanSummary, links: Collection[bytes], *, by_time: bool
) -> None:
    """Enter a tool span in the index, for runs in other traces to find."""
    if tool.traits & BACKFILLED:
        return
    trace_id, entries = context.lookups.trace_id, context.report.entries
    span = UnmatchedToolSpan(trace_id, tool.id, tool.call_id, tool.label, tool.start, tool.end)
    keys = [index_keys.in_trace(trace_id), *map(index_keys.linking_to, links)]
    if is_unique(tool.call_id):
        keys.append(index_keys.by_call(tool.call_id))
    if by_time:
        keys += index_keys.at(tool.origin.process, tool.start)
    entries += [(key, span) for key in keys]
    if len(links) == 1:
        entries.append((index_keys.link_targets(tool.label), LinkTarget(min(links), span)))
