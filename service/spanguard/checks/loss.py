"""Decides whether a declared call that has no span ran."""

import re
from typing import Any, Final, NamedTuple

from spanguard.checks.case import Case, ms
from spanguard.checks.joins import is_unique
from spanguard.checks.turns import Declared, Turn
from spanguard.facts.model import (
    AGENT,
    COMPLAINED,
    ERRORED,
    ORDINARY,
    PAUSED,
    REFUSED,
    REMOTE_AGENT,
    STEP,
    WITHHELD,
    Call,
    Messages,
    Result,
)

_HANDOFF: Final = re.compile(
    r"(?i:transfer|hand_?off|delegate)_?(?i:back_?)?(?:to_|To[A-Z])|handoff$"
)
_OUTPUT_TOOL: Final = re.compile(
    r"final_?(?:result|output|response)|structured_?output|json$", re.I
)
_HOSTED: Final = re.compile(
    r"(?:web|file|google|x)_?search|web_fetch|code_(?:interpreter|execution)|image_generation"
    r"|url_context|hosted_mcp",
    re.I,
)


class Ruling(NamedTuple):
    outcome: str
    # The rule that decided. It is the finding's `evidence.rule`.
    rule: str
    figures: dict[str, Any] | None = None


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
        return found if found and found[1].fact.start > turn.fact.start else None


def rule_on(case: Case, declared: Declared, answers: Answers) -> Ruling:
    call, run = declared.call, declared.run
    if call is None:
        return Ruling("unconfirmed", "uncovered_turn")
    if declared.turn is not None:
        declared.turn.read()
    if case.policy.rules and case.policy.exempts(run.span.origin.service, call.name):
        return Ruling("exempt", "exempted")
    if call.excuse not in ("", "unknown_tool"):
        return Ruling("exempt", call.excuse)
    if declared.number < 0:
        return Ruling("unconfirmed", "resumed")
    ruling = _by_messages(case, declared, call, answers)
    if excuse := call.excuse or (_HANDOFF.match(call.name) and "handoff"):
        # A list of tools can be incomplete, and a name can mislead, so an ordinary result leaves
        # the question open.
        answered = ruling.rule == "result_returned"
        return Ruling("unconfirmed" if answered else "exempt", excuse)
    if ruling.rule == "agent_only" or (case.policy.baseline_decides and ruling.outcome != "exempt"):
        ruling = _by_baseline(case, declared)
    if ruling.outcome == "lost" and (doubt := _doubt(case, declared)):
        return Ruling("unconfirmed", doubt)
    return ruling


def _by_messages(case: Case, declared: Declared, call: Call, answers: Answers) -> Ruling:
    turn, span = declared.turn, declared.run.span
    speaker = span.output if turn is None else turn.output
    opens, closes = declared.opens, declared.closes
    following = turn.next if turn else None
    if declared.resumed_by is not None:
        outcome, following = None, declared.resumed_by
    else:
        outcome = answers.outcome(call, speaker) if speaker and speaker.results else None
    if outcome is not None and _HOSTED.match(call.name):
        return Ruling("exempt", "provider")
    if outcome is not None:
        opens = declared.since
    elif following is not None:
        told = following.read()
        outcome = answers.outcome(call, told) if told else None
        if outcome is None and turn and (later := answers.later(call, turn)):
            outcome, closes = later[0].outcome, later[1].fact.start
        if outcome is None:
            return _without_result(case, call, following, told, closes - opens)
    elif (span.traits | (turn.traits if turn else 0)) & PAUSED:
        return Ruling("exempt", "approval")
    elif _OUTPUT_TOOL.match(call.name):
        return Ruling("exempt", "output_tool")
    elif turn is not None and call.valid and span.role == AGENT:
        # A run that stops at its limit of turns may hand the last results to its caller.
        span.read()
        outcome = answers.outcome(call, span.output) if span.output else None
        outcome = None if outcome == WITHHELD else outcome
    if outcome == REFUSED:
        return Ruling("exempt", "refused")
    if outcome == COMPLAINED or (outcome == ERRORED and not call.valid):
        return Ruling("unconfirmed", "error_result")
    if turn is None and declared.resumed_by is None:
        return Ruling("unconfirmed", "agent_only")
    if outcome is None:
        return Ruling("unconfirmed", "run_ended")
    if following is not None and answers.seems_cached(call, following, closes - opens):
        return Ruling("unconfirmed", "repeated_call")
    return _by_time(
        case, "run_went_on" if outcome == WITHHELD else "result_returned", closes - opens
    )


def _without_result(
    case: Case, call: Call, following: Turn, told: Messages | None, pause: int
) -> Ruling:
    if following.unread:
        return Ruling("unconfirmed", "hop_trouble")
    if _HOSTED.match(call.name):
        return Ruling("unconfirmed", "maybe_provider")
    if _OUTPUT_TOOL.match(call.name):
        return Ruling("exempt", "output_tool")
    if told is None or told.cut or any(earlier.id == call.id for earlier in told.calls):
        return _by_time(case, "run_went_on", pause)
    # The next prompt does not continue this one. The call was a way to get structured output, or
    # one of several candidates.
    return Ruling("unconfirmed", "not_answered")


def _by_time(case: Case, rule: str, pause: int) -> Ruling:
    figures = {"gap_ms": ms(pause)}
    if pause >= case.policy.min_tool_time:
        return Ruling("lost", rule, figures)
    return Ruling("unconfirmed", "no_time_to_run", figures)


def _by_baseline(case: Case, declared: Declared) -> Ruling:
    span = declared.run.span
    limit = case.baseline(declared.run, watch=True)
    if limit is None:
        return Ruling("unconfirmed", "no_baseline")
    duration = span.end - span.start
    figures = {"duration_ms": ms(duration), "baseline_ms": ms(limit)}
    if duration > limit:
        return Ruling("lost", "slower_than_baseline", figures)
    return Ruling("unconfirmed", "within_baseline", figures)


def _doubt(case: Case, declared: Declared) -> str:
    """Return why the span of a call that ran may be rightly absent, or present but unrecognised."""
    run = declared.run
    span = run.span
    if reason := case.doubt(span):
        return reason
    if span.traits & REMOTE_AGENT and not run.models and not run.tools:
        return "remote_agent"
    if case.stripped:
        return "attributes_dropped"
    bare = span.role != AGENT and span.role != STEP
    return "bare_model_spans" if bare and not case.is_instrumented(span.origin.service) else ""
