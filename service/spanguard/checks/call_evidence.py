"""Gathers what the telemetry shows of a call that has no span in its trace."""

from typing import Any

from spanguard.checks.context import CheckContext, ms
from spanguard.checks.cross_trace import Found, Search
from spanguard.checks.index_keys import INSTRUMENTED
from spanguard.checks.rules import CallEvidence
from spanguard.checks.turns import ExpectedCall, Source, Turn
from spanguard.dialects.parsing.calls import is_unique, same_name, suggested_by
from spanguard.model.spans import (
    AGENT,
    CACHES_CALLS,
    COMPLAINED,
    ORDINARY,
    PAUSED,
    REMOTE_AGENT,
    STEP,
    WITHHELD,
    Call,
    Messages,
    Result,
)


class Answers:
    """The results that a run's models were given, indexed on first use."""

    def __init__(self, turns: list[Turn]) -> None:
        self._turns = turns
        self._anywhere: dict[str, tuple[Result, Turn]] | None = None
        self._repeated: dict[Turn, set[str]] | None = None
        self._quickest: dict[str, int] = {}
        self._indexes: dict[int, dict[tuple[str, str], int]] = {}

    def outcome(self, call: Call, messages: Messages) -> int | None:
        """Return the worst outcome among the results that may be this call's."""
        index = self._indexes.get(id(messages))
        if index is None:
            index = self._indexes[id(messages)] = {}
            for result in messages.results:
                keys = [("id", result.id)] if result.recent or is_unique(result.id) else []
                if result.recent and not is_unique(result.id):
                    keys.append(("name", result.name))
                for key in keys:
                    index[key] = max(index.get(key, ORDINARY), result.outcome)
        if call.id and ("id", call.id) in index:
            return index["id", call.id]
        found = [index[key] for key in (("name", call.name), ("name", "")) if key in index]
        return max(found, default=None)

    def seems_cached(self, call: Call, following: Turn, pause: int) -> bool:
        """Whether a call got an earlier answer again, in far less time than its tool ever took."""
        if self._repeated is None:
            self._repeated = {}
            for tool in (tool for turn in self._turns for tool in turn.tools):
                took = tool.end - tool.start
                self._quickest[tool.label] = min(took, self._quickest.get(tool.label, took))
        if pause * 2 >= self._quickest.get(call.name, 0):
            return False
        if following not in self._repeated:
            results = (following.read() or Messages()).results
            self._repeated[following] = {result.id for result in results if result.repeated}
        return call.id in self._repeated[following]

    def later(self, call: Call, turn: Turn) -> tuple[Result, Turn] | None:
        """Find a result beyond the next turn, as when a run has several branches."""
        if self._anywhere is None:
            self._anywhere = {}
            for other in self._turns:
                for result in (other.read() or Messages()).results:
                    self._anywhere.setdefault(result.id, (result, other))
        found = self._anywhere.get(call.id) if is_unique(call.id) else None
        return found if found and found[1].span.start > turn.span.start else None


def gather(
    context: CheckContext, expected: ExpectedCall, answers: Answers, search: Search
) -> tuple[CallEvidence, Found | None, dict[str, float]]:
    """Return the evidence, the span that another trace may have, and figures for the finding."""
    call, run, policy = expected.call, expected.run, context.policy
    found = search.find(expected)
    unsure = bool(found and found.span.unsure)
    seen: dict[str, Any] = {
        "joined_by": found.by if found else "",
        "starts_after_run": bool(found and found.span.start > run.span.end),
        "incomplete": unsure or bool(context.lookups.incomplete_reason),
    }
    if call is None:
        return CallEvidence(declared=False, **seen), found, {}
    if expected.turn is not None:
        expected.turn.read()
    seen |= {
        "tool": call.name,
        "exempted": bool(policy.rules) and policy.exempts(context.who(run), call.name),
        "excuse": call.excuse,
        "valid": call.valid,
        "already_reported": call.id in search.reported,
    }
    if expected.source is Source.RESUMED:
        seen["already_reported"] |= is_unique(call.id) and call.id in context.declared_ids
        return CallEvidence(resumed=True, **seen), found, {}
    seen["name_suggests"] = _suggested(context, call)
    pause, unread = _read_messages(expected, call, answers, seen)
    if seen["result"] == COMPLAINED and call.id in context.answered_ids:
        seen["result"] = ORDINARY
    seen["had_time"] = pause >= policy.min_tool_time
    seen["doubt"] = "split" if unsure else _doubt(context, expected, call, search, unread)
    seen["agent_only"] = expected.source is Source.AGENT_OUTPUT
    seen["baseline_decides"] = policy.baseline_decides
    figures = {"gap_ms": ms(pause)}
    if seen["agent_only"] or policy.baseline_decides:
        duration, figures = run.span.end - run.span.start, {}
        limit = context.lookups.baseline(run.span.origin.service, run.agent, subscribe=True)
        if limit is not None:
            seen["slower_than_baseline"] = duration > limit
            figures = {"duration_ms": ms(duration), "baseline_ms": ms(limit)}
    return CallEvidence(**seen), found, figures


def _suggested(context: CheckContext, call: Call) -> str:
    """A name proves little of a tool that was offered as a function, but handoffs are, too."""
    suggestion = suggested_by(call.name)
    if suggestion == "handoff":
        others = (run.agent for run in context.tree.runs if run.agent)
        if call.name == "transfer_to_agent" or any(same_name(call.name, name) for name in others):
            return "known_handoff"
    return "" if call.offered and suggestion != "output" else suggestion


def _read_messages(
    expected: ExpectedCall, call: Call, answers: Answers, seen: dict[str, Any]
) -> tuple[int, bool]:
    """Find the call's result. Return the time that it had, and whether the result was let go."""
    turn, span, following = expected.turn, expected.run.span, expected.next_turn
    opens, closes = expected.opens, expected.closes
    output = (
        turn.output if turn else span.output if expected.source is Source.AGENT_OUTPUT else None
    )
    result = answers.outcome(call, output) if output and output.results else None
    paused = bool((span.traits | (turn.traits if turn else 0)) & PAUSED)
    seen |= {
        "result_in_output": result is not None,
        "has_next_turn": following is not None or bool(turn and turn.followed),
    }
    if result is not None:
        opens = expected.since
    elif following is not None:
        told = following.read()
        result = answers.outcome(call, told) if told else None
        if result is None and turn and (later := answers.later(call, turn)):
            result, closes = later[0].outcome, later[1].span.start
        seen["continues"] = not told or told.cut or any(c.id == call.id for c in told.calls)
    elif turn and call.valid and span.role == AGENT and not paused:
        # A run that stops at its limit of turns may hand the last results to its caller.
        span.read()
        if span.output and seen["name_suggests"] != "output":
            result = answers.outcome(call, span.output)
            result = None if result == WITHHELD else result
    if result is not None and following is not None:
        pause = -1 if span.traits & CACHES_CALLS else closes - opens
        seen["seems_cached"] = answers.seems_cached(call, following, pause)
    seen |= {"result": result, "paused": paused}
    return closes - opens, result is None and following is not None and following.unread


def _doubt(
    context: CheckContext, expected: ExpectedCall, call: Call, search: Search, unread: bool
) -> str:
    run, span, lookups = expected.run, expected.run.span, context.lookups
    service = span.origin.service
    if reason := context.doubt(span):
        return reason
    since = expected.since - context.policy.clock_skew
    if (
        unread
        or context.missed_start(run, expected.opens)
        or lookups.in_gap("tool_spans", service, since, span.end, call.name)
    ):
        return "hop_trouble"
    if span.id in search.above_absent_links:
        return "link_not_arrived"
    if search.is_sampled_apart(call.name, span.end):
        return "linked_traces_sampled"
    if span.traits & REMOTE_AGENT and not run.models and not run.tools:
        return "remote_agent"
    if context.stripped:
        return "attributes_dropped"
    if span.role == AGENT or span.role == STEP or (service, INSTRUMENTED) in context.report.shown:
        return ""
    return "" if lookups.is_instrumented(service) else "bare_model_spans"
