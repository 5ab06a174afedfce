"""Places in a run where a tool may have run although no message there declares one."""

from spanguard.checks.runs import Run, Tree, by_start
from spanguard.checks.turns import ExpectedCall, Fit, Source, Turn
from spanguard.model.spans import ORDINARY, STEP, Call


def empty_steps(tree: Tree, run: Run, turn: Turn, min_tool_time: int) -> list[ExpectedCall]:
    """Some frameworks open a step for each call. Return those of a turn that hold no span."""
    steps = {tool.parent: tree.spans.get(tool.parent) for tool in turn.tools}
    kinds = {(s.parent, s.name) for s in steps.values() if s is not None and s.role == STEP}
    found: list[ExpectedCall] = []
    for parent, name in sorted(kinds):
        for step in tree.childless(parent, name, turn.opens, turn.closes):
            if step.end - step.start >= min_tool_time:
                fit = Fit(step.start, step.end, step.start, step.end)
                found.append(
                    ExpectedCall(Source.EMPTY_STEP, run, turn, None, -1 - len(found), fit=fit)
                )
    return found


def between_tools(run: Run, turn: Turn, min_tool_time: int) -> list[ExpectedCall]:
    """Return where one more tool span would explain the timing of a turn that has some."""
    found, slack = [], min_tool_time // 2
    tools = sorted(turn.tools, key=by_start)
    free_from = tools[0].end
    if (first := tools[0].start) - turn.opens >= min_tool_time:
        found.append(Fit(turn.opens, first, first - slack, first))
    for start, end in [*((tool.start, tool.end) for tool in tools), (turn.closes, 0)]:
        if start - free_from >= min_tool_time:
            found.append(Fit(turn.opens, free_from + slack, start - slack, start))
            found.append(Fit(free_from, free_from + slack // 2, free_from, start))
        free_from = max(free_from, end)
    if turn.output is not None:
        # The list of calls is cut short, so one more may have been dispatched with the first.
        found.append(Fit(first - slack // 2, first + slack // 2, first, turn.closes))
    return [ExpectedCall(Source.PAUSE, run, turn, fit=fit) for fit in found]


def resumed(run: Run, first: Turn, min_tool_time: int) -> list[ExpectedCall]:
    """Return the calls of an earlier run that this one may have carried out before it began.

    Their results open its first prompt. The caller may just as well have supplied them.
    """
    start = first.span.start
    if start - run.span.start < min_tool_time or any(tool.start < start for tool in run.tools):
        return []
    told = first.read()
    if told is None or not told.answering:
        return []
    results = [result for result in told.results if result.recent]
    if any(result.outcome != ORDINARY for result in results):
        return []
    names = {call.id: call.name for call in told.calls}
    found = []
    for number, result in enumerate(results):
        call = Call(result.id, result.name or names.get(result.id, ""))
        found.append(ExpectedCall(Source.RESUMED, run, None, call, -1 - number, before=first))
    return found
