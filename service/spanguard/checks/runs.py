"""Finds the runs in a trace, and what belongs to each. Linear in the number of spans."""

from bisect import bisect_left
from operator import attrgetter

from spanguard.facts.model import (
    AGENT,
    MODEL,
    OTHER,
    REMOTE_PARENT,
    STEP,
    TOOL,
    Fact,
)

by_start = attrgetter("start", "id")
_start = attrgetter("start")


class Run:
    """An agent span or, for want of one, the outermost GenAI span or a common parent."""

    __slots__ = ("closed", "headless", "inner", "models", "nested", "span", "subruns", "tools")

    def __init__(self, span: Fact, closed: bool) -> None:
        self.span = span
        # Whether the run's own span has arrived, so that absence may be judged.
        self.closed = closed
        # Whether `span` only stands in for a run's span that never came.
        self.headless = False
        self.models: list[Fact] = []
        self.tools: list[Fact] = []
        # Tool and model spans inside one of `tools`.
        self.inner: list[Fact] = []
        # Each member that lies inside a model or tool span, with that span.
        self.nested: dict[bytes, Fact] = {}
        # Runs below this one, and whether a tool span is in between.
        self.subruns: list[tuple[Run, bool]] = []

    @property
    def agent(self) -> str:
        span = self.span
        if span.role == OTHER or span.role == MODEL:
            return ""
        return span.label or span.name.removeprefix("invoke_agent").strip()


class Tree:
    __slots__ = ("_childless", "children", "facts", "holes", "loose", "rooted", "runs", "strays")

    def __init__(self, facts: dict[bytes, Fact], final: bool) -> None:
        """`final` says that no more spans are expected."""
        self.facts = facts
        self.children: dict[bytes, list[Fact]] = {}
        self.runs: list[Run] = []
        # Spans whose local parent has not arrived.
        self.holes: list[Fact] = []
        # For each process whose local root has arrived, when that ended.
        self.rooted: dict[bytes, int] = {}
        # Tool spans with a whole chain of parents and no run in it.
        self.strays: list[Fact] = []
        # Tool spans whose run is not known: they may cover a call, and are blamed for nothing.
        self.loose: list[Fact] = []
        self._childless: dict[tuple[bytes, str], list[Fact]] | None = None
        children = self.children
        tops = []
        for fact in facts.values():
            parent = fact.parent
            if parent in children:
                children[parent].append(fact)
            elif parent in facts:
                children[parent] = [fact]
            else:
                tops.append(fact)
        seen: list[Fact] = []
        fragments: list[Run] = []
        for top in tops:
            hole = bool(top.parent) and not top.traits & REMOTE_PARENT
            if hole:
                self.holes.append(top)
            elif top.end > self.rooted.get(top.origin.process, -1):
                self.rooted[top.origin.process] = top.end
            self._descend(top, hole, seen, fragments)
        if len(seen) < len(facts):
            reached = {fact.id for fact in seen}
            self.loose += [f for f in facts.values() if f.role == TOOL and f.id not in reached]
        if fragments:
            self._gather(fragments, final)
        for run in self.runs:
            if run.inner:
                self._split_loops(run)

    def childless(self, parent: bytes, name: str, since: int, until: int) -> list[Fact]:
        """Return a parent's empty children of one name that start between two times."""
        if self._childless is None:
            self._childless = {}
            for fact in sorted(self.facts.values(), key=by_start):
                if fact.id not in self.children:
                    self._childless.setdefault((fact.parent, fact.name), []).append(fact)
        found = self._childless.get((parent, name), [])
        return found[bisect_left(found, since, key=_start) : bisect_left(found, until, key=_start)]

    def _descend(self, top: Fact, hole: bool, seen: list[Fact], fragments: list[Run]) -> None:
        children = self.children
        outside = Run(top, not hole) if top.role != AGENT else None
        stack: list[tuple[Fact, Run | None, Fact | None]] = [(top, outside, None)]
        while stack:
            fact, run, inside = stack.pop()
            seen.append(fact)
            role = fact.role
            in_tool = inside is not None and inside.role == TOOL
            if run is None or role == AGENT or (role == STEP and (in_tool or run is outside)):
                below = Run(fact, role == AGENT or in_tool or not hole)
                (self.runs if below.closed else fragments).append(below)
                if run is not None:
                    run.subruns.append((below, in_tool))
                run, inside = below, None
            elif role == MODEL or role == TOOL:
                if inside is not None:
                    run.nested[fact.id] = inside
                (run.inner if in_tool else run.models if role == MODEL else run.tools).append(fact)
                if not in_tool or role == TOOL:
                    inside = fact
            for child in children.get(fact.id, ()):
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
            self.strays += outside.tools
            self.loose += [fact for fact in outside.inner if fact.role == TOOL]

    def _split_loops(self, run: Run) -> None:
        """A tool span that holds a model span, and any other call, runs a loop of its own."""
        inside: dict[bytes, Run] = {}
        for fact in run.inner:
            outer = run.nested[fact.id]
            loop = inside.get(outer.id) or inside.setdefault(outer.id, Run(outer, closed=True))
            (loop.models if fact.role == MODEL else loop.tools).append(fact)
        loops = {
            key: loop for key, loop in inside.items() if len(loop.models) + bool(loop.tools) > 1
        }
        run.inner = [fact for fact in run.inner if run.nested[fact.id].id not in loops]
        run.subruns += [(loop, True) for loop in loops.values()]
        self.runs += loops.values()

    def _common_parent(self, top: Fact, members: list[Fact]) -> Fact:
        branches: dict[bytes, list[Fact]] = {}
        reached = {top.id}
        for member in members:
            while member.id not in reached:
                reached.add(member.id)
                branches.setdefault(member.parent, []).append(member)
                member = self.facts[member.parent]
        while top.role != MODEL and len(below := branches.get(top.id, [])) == 1:
            top = below[0]
        return top

    def _gather(self, fragments: list[Run], final: bool) -> None:
        """Take the pieces under missing parents for one run per process, once no more will come."""
        gathered: dict[bytes, Run] = {}
        for piece in sorted(fragments, key=lambda run: by_start(run.span)):
            whole = gathered.setdefault(piece.span.origin.process, piece)
            if whole is not piece:
                whole.headless = True
                whole.models += piece.models
                whole.tools += piece.tools
                whole.inner += piece.inner
                whole.nested |= piece.nested
                whole.subruns += piece.subruns
        for run in gathered.values():
            if final and run.models:
                run.closed = True
                self.runs.append(run)
            else:
                self.loose += run.tools + [fact for fact in run.inner if fact.role == TOOL]
