"""Finds the runs in a trace, and what belongs to each. Linear in the number of spans."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from operator import attrgetter

from spanguard.model.spans import (
    AGENT,
    ARCHIVED_BELOW,
    BACKFILLED,
    MODEL,
    OTHER,
    REMOTE_PARENT,
    STEP,
    TOOL,
    SpanSummary,
)

by_start = attrgetter("start", "id")
_start = attrgetter("start")
_MAX_DEPTH = 64
# JavaScript's spans start on whole milliseconds.
_ROUNDING = 2_000_000


class Run:
    """An agent span or, for want of one, the outermost GenAI span or a common parent."""

    def __init__(self, span: SpanSummary, closed: bool) -> None:
        self.span = span
        # Whether the run's own span has arrived, so that absence may be judged.
        self.closed = closed
        # Whether `span` only stands in for a run's span that never came.
        self.headless = False
        # Whether it has members that hang from a span that never came.
        self.adopted = False
        self.models: list[SpanSummary] = []
        self.tools: list[SpanSummary] = []
        # Tool and model spans inside one of `tools`.
        self.inner: list[SpanSummary] = []
        # Each member that lies inside a model or tool span, with that span.
        self.nested: dict[bytes, SpanSummary] = {}
        # Runs below this one, and whether a tool span is in between.
        self.subruns: list[tuple[Run, bool]] = []

    def take(self, piece: "Run") -> None:
        self.models += piece.models
        self.tools += piece.tools
        self.inner += piece.inner
        self.nested |= piece.nested
        self.subruns += piece.subruns

    @property
    def has_own_span(self) -> bool:
        """Whether its own span has arrived."""
        return self.closed and not self.headless

    @property
    def subrun_spans(self) -> list[SpanSummary]:
        return [run.span for run, _ in self.subruns]

    @property
    def subagents(self) -> list[SpanSummary]:
        """The agent spans directly below, each of which may record a call by itself."""
        return [run.span for run, in_tool in self.subruns if not in_tool and run.span.role == AGENT]

    @property
    def agent(self) -> str:
        span = self.span
        if span.role == OTHER or span.role == MODEL:
            return ""
        return span.label or span.name.removeprefix("invoke_agent").strip()


class Tree:
    def __init__(self, spans: dict[bytes, SpanSummary], final: bool) -> None:
        """`final` says that no more spans are expected."""
        self.spans = spans
        self.children: dict[bytes, list[SpanSummary]] = {}
        self.runs: list[Run] = []
        # Spans whose local parent has not arrived.
        self.holes: list[SpanSummary] = []
        # For each process whose local root has arrived, when that ended.
        self.rooted: dict[bytes, int] = {}
        # Tool spans with a whole chain of parents and no run in it.
        self.runless_tools: list[SpanSummary] = []
        # Tool spans whose run is not known: they may cover a call, and are blamed for nothing.
        self.loose: list[SpanSummary] = []
        # What has come of runs whose own span has not.
        self.unclosed: list[Run] = []
        self._childless: dict[tuple[bytes, str], list[SpanSummary]] | None = None
        children = self.children
        tops = []
        for span in spans.values():
            parent = span.parent
            if parent in children:
                children[parent].append(span)
            elif parent in spans:
                children[parent] = [span]
            else:
                tops.append(span)
        seen: list[SpanSummary] = []
        fragments: list[Run] = []
        for top in tops:
            hole = bool(top.parent) and not top.traits & REMOTE_PARENT
            if hole:
                self.holes.append(top)
            elif top.end > self.rooted.get(top.origin.process, -1):
                self.rooted[top.origin.process] = top.end
            self._descend(top, hole, seen, fragments)
        if len(seen) < len(spans):
            reached = {span.id for span in seen}
            self.loose += [f for f in spans.values() if f.role == TOOL and f.id not in reached]
        if fragments:
            self._gather(self._adopt(fragments, final), final)
        for run in self.runs:
            if run.inner:
                self._split_loops(run)

    def lineage(self, span: SpanSummary) -> Iterator[SpanSummary]:
        """Yield a span and its nearer ancestors."""
        for _ in range(_MAX_DEPTH):
            yield span
            if span.parent not in self.spans:
                return
            span = self.spans[span.parent]

    def holding_members(self, run: Run) -> set[bytes]:
        """Return the ids of a run's model spans, tool spans and sub-runs, and of those above."""
        members = run.models + run.tools + run.subrun_spans
        return {span.id for member in members for span in self.lineage(member)}

    def plain_work(self, run: Run) -> list[SpanSummary]:
        """Return the plain spans beside a run's members, such as queries and requests."""
        members, holding = run.models + run.tools + run.subrun_spans, self.holding_members(run)
        parents = {run.span.id, *(member.parent for member in members)}
        parents -= {member.id for member in members}
        beside = (span for parent in parents for span in self.children.get(parent, ()))
        return [span for span in beside if span.role == OTHER and span.id not in holding]

    def childless(self, parent: bytes, name: str, since: int, until: int) -> list[SpanSummary]:
        """Return a parent's empty children of one name that start between two times."""
        if self._childless is None:
            self._childless = {}
            for span in sorted(self.spans.values(), key=by_start):
                if span.id not in self.children:
                    self._childless.setdefault((span.parent, span.name), []).append(span)
        found = self._childless.get((parent, name), [])
        return found[bisect_left(found, since, key=_start) : bisect_left(found, until, key=_start)]

    def _descend(
        self, top: SpanSummary, hole: bool, seen: list[SpanSummary], fragments: list[Run]
    ) -> None:
        children = self.children
        outside = Run(top, not hole) if top.role != AGENT else None
        stack: list[tuple[SpanSummary, Run | None, SpanSummary | None]] = [(top, outside, None)]
        while stack:
            span, run, inside = stack.pop()
            seen.append(span)
            role = span.role
            in_tool = inside is not None and inside.role == TOOL
            if run is None or role == AGENT or (role == STEP and (in_tool or run is outside)):
                below = Run(span, role == AGENT or in_tool or not hole)
                (self.runs if below.closed else fragments).append(below)
                if run is not None:
                    run.subruns.append((below, in_tool))
                run, inside = below, None
            elif role == MODEL or role == TOOL:
                if inside is not None:
                    run.nested[span.id] = inside
                (run.inner if in_tool else run.models if role == MODEL else run.tools).append(span)
                if not in_tool or role == TOOL:
                    inside = span
            for child in children.get(span.id, ()):
                stack.append((child, run, inside))
        if outside is None or not (outside.models or outside.tools):
            return
        if hole:
            outside.headless = True
            fragments.append(outside)
        elif outside.models:
            outside.span = self._common_parent(top, outside.models + outside.tools)
            self.runs.append(outside)
        else:
            self._split_loops(outside)
            self.runless_tools += outside.tools
            self.loose += [span for span in outside.inner if span.role == TOOL]

    def _split_loops(self, run: Run) -> None:
        """A tool span that holds a model span, and any other call, runs a loop of its own."""
        inside: dict[bytes, Run] = {}
        for span in run.inner:
            outer = run.nested[span.id]
            loop = inside.get(outer.id) or inside.setdefault(outer.id, Run(outer, closed=True))
            (loop.models if span.role == MODEL else loop.tools).append(span)
        loops = {
            key: loop for key, loop in inside.items() if len(loop.models) + bool(loop.tools) > 1
        }
        run.inner = [span for span in run.inner if run.nested[span.id].id not in loops]
        run.subruns += [(loop, True) for loop in loops.values()]
        self.runs += loops.values()

    def _common_parent(self, top: SpanSummary, members: list[SpanSummary]) -> SpanSummary:
        branches: dict[bytes, list[SpanSummary]] = {}
        reached = {top.id}
        for member in members:
            while member.id not in reached:
                reached.add(member.id)
                branches.setdefault(member.parent, []).append(member)
                member = self.spans[member.parent]
        while top.role != MODEL and len(below := branches.get(top.id, [])) == 1:
            top = below[0]
        return top

    def _adopt(self, fragments: list[Run], final: bool) -> list[Run]:
        """Give a run the pieces of single turns that lie within it. Return the other pieces."""
        runs, others = sorted(self.runs, key=lambda run: by_start(run.span)), []
        for piece in fragments:
            top, process = piece.span, piece.span.origin.process
            after = bisect_right(runs, top.start + _ROUNDING, key=lambda run: run.span.start)
            around = [
                run
                for run in runs[max(0, after - _MAX_DEPTH) : after]
                if run.span.end + _ROUNDING >= top.end and run.span.origin.process == process
            ]
            # Until a root around it has ended, it may be a piece of a run that is still open.
            over = final or top.end <= self.rooted.get(process, -1)
            # In a run that holds others, it may as well be a piece of one more of those.
            holds_runs = around and (around[-1].subruns or around[-1].span.traits & ARCHIVED_BELOW)
            if around and over and len(piece.models) < 2 and (final or not holds_runs):
                around[-1].take(piece)
                around[-1].adopted = True
            else:
                others.append(piece)
        return others

    def _gather(self, fragments: list[Run], final: bool) -> None:
        """Take the pieces under missing parents for one run per process, once no more will come."""
        gathered: dict[bytes, Run] = {}
        for piece in sorted(fragments, key=lambda run: by_start(run.span)):
            whole = gathered.setdefault(piece.span.origin.process, piece)
            if whole is not piece:
                whole.headless = True
                whole.take(piece)
        for run in gathered.values():
            if run.models or any(not tool.traits & BACKFILLED for tool in run.tools):
                self.unclosed.append(run)
            if final and run.models:
                self.runs.append(run)
            else:
                self.loose += run.tools + [span for span in run.inner if span.role == TOOL]
