"""The tables that decide about a call or a turn without a span, and a tool span without a run.

The first row whose `when` holds decides. Its id is the finding's `evidence.rule`, and its
explanation ends the finding's message. The reference and `check --explain` quote the rows, and a
test holds that each row is the first to match its own example.
"""

from collections.abc import Callable, Sequence
from typing import Final, Generic, NamedTuple, TypeVar

from msgspec import Struct

from spanguard.model.spans import COMPLAINED, ERRORED, ORDINARY, REFUSED, WITHHELD

E = TypeVar("E")


class Rule(NamedTuple, Generic[E]):
    id: str
    outcome: str
    explanation: str
    when: Callable[[E], object]
    example: E


def first_match(rules: Sequence[Rule[E]], evidence: E) -> Rule[E]:
    for rule in rules:
        if rule.when(evidence):
            return rule
    raise LookupError("the last rule must match anything")


class CallEvidence(Struct, frozen=True, kw_only=True):
    """What is known of one call. The defaults describe a plain loss."""

    tool: str = ""
    has_span: bool = False
    exempted: bool = False
    # How a span in another trace was found: "link", "call_id" or "time".
    joined_by: str = ""
    starts_after_run: bool = False
    # Whether a message names the call. If not, a turn merely seems to have asked for tools.
    declared: bool = True
    resumed: bool = False
    already_reported: bool = False
    # `Call.excuse`, `Call.valid`, and `dialects.parsing.calls.suggested_by`.
    excuse: str = ""
    valid: bool = False
    name_suggests: str = ""
    # How it was answered, if it was, and whether in the very output that asked for it.
    result: int | None = ORDINARY
    result_in_output: bool = False
    # Whether another model call follows, and whether its prompt may continue this conversation.
    has_next_turn: bool = True
    continues: bool = True
    paused: bool = False
    seems_cached: bool = False
    had_time: bool = True
    # Whether only the agent span records messages, and whether `--loss-rule` is `baseline`.
    agent_only: bool = False
    baseline_decides: bool = False
    # None without a baseline.
    slower_than_baseline: bool | None = None
    # Why the span may be rightly absent, or present and unseen: the id of the row that says so.
    doubt: str = ""
    # Whether another replica may have the link that would make a span elsewhere healthy.
    incomplete: bool = False

    @property
    def by_baseline(self) -> bool:
        return self.agent_only or self.baseline_decides

    @property
    def left_open(self) -> bool:
        return self.result is None and not self.has_next_turn

    @property
    def doubtful_error(self) -> bool:
        return self.result == COMPLAINED or (self.result == ERRORED and not self.valid)

    @property
    def answered(self) -> bool:
        """Whether the messages alone would show that it ran."""
        ordinary = self.result in (ORDINARY, ERRORED) and not self.doubtful_error
        return ordinary and self.had_time and not (self.agent_only or self.seems_cached)


def _doubt(name: str, explanation: str) -> Rule[CallEvidence]:
    return Rule(name, "unconfirmed", explanation, lambda e: e.doubt == name, _C(doubt=name))


_C: Final = CallEvidence
# fmt: off
LOSS_RULES: Final[tuple[Rule[CallEvidence], ...]] = (
    Rule("has_span", "matched", "a span or a span event of its trace records it",
         lambda e: e.has_span, _C(has_span=True)),
    Rule("linked", "matched", "its span is in a linked trace",
         lambda e: e.joined_by == "link", _C(joined_by="link")),
    Rule("ran_later", "matched",
         "its span starts after the run, so a caller or a later run made it",
         lambda e: e.starts_after_run, _C(joined_by="call_id", starts_after_run=True)),
    Rule("exempted", "exempt", "a rule in the settings exempts the tool",
         lambda e: e.exempted, _C(exempted=True, joined_by="call_id")),
    Rule("joined_by_call_id", "detached", "a span in another trace carries its id",
         lambda e: e.joined_by == "call_id" and not e.incomplete, _C(joined_by="call_id")),
    Rule("provider", "exempt", "the provider runs the tool",
         lambda e: e.excuse == "provider" or (e.result_in_output and e.name_suggests == "hosted"),
         _C(excuse="provider")),
    Rule("refused", "exempt", "the framework refused to run it",
         lambda e: e.result == REFUSED, _C(result=REFUSED, joined_by="time")),
    Rule("joined_by_time", "detached", "a span in another trace has its process, name and time",
         lambda e: e.joined_by == "time" and not (e.incomplete or e.excuse), _C(joined_by="time")),
    Rule("approval", "exempt", "it awaits approval",
         lambda e: e.excuse == "approval" or (e.paused and e.left_open),
         _C(paused=True, result=None, has_next_turn=False)),
    # A list of tools can be incomplete, and a name can mislead, so a result leaves it open.
    Rule("not_offered", "exempt", "the model made the tool up",
         lambda e: e.excuse == "unknown_tool" and not e.answered,
         _C(excuse="unknown_tool", result=COMPLAINED)),
    Rule("handed_off", "exempt", "it is a handoff",
         lambda e: e.name_suggests == "known_handoff"
         or (e.name_suggests == "handoff" and e.left_open), _C(name_suggests="known_handoff")),
    Rule("output_tool", "exempt", "it only carries the run's structured output",
         lambda e: e.name_suggests == "output" and e.result is None,
         _C(name_suggests="output", result=None)),
    Rule("already_reported", "exempt", "another span declares the same call",
         lambda e: e.already_reported, _C(already_reported=True)),
    Rule("uncovered_turn", "unconfirmed",
         "messages are off or cut, and the turn seems to ask for tools",
         lambda e: not e.declared, _C(declared=False)),
    Rule("resumed", "unconfirmed",
         "an earlier run asked for it, and the caller may have supplied its result",
         lambda e: e.resumed, _C(resumed=True)),
    Rule("unknown_tool", "unconfirmed", "the model was not offered that tool",
         lambda e: e.excuse == "unknown_tool", _C(excuse="unknown_tool")),
    Rule("handoff", "unconfirmed", "its name suggests a handoff, which needs none",
         lambda e: e.name_suggests == "handoff", _C(name_suggests="handoff")),
    _doubt("sampling", "parts of the trace were sampled differently"),
    _doubt("split", "another replica has part of the trace"),
    _doubt("hop_trouble", "the hop may itself have missed the span"),
    _doubt("link_not_arrived", "the run links to a trace that never came"),
    _doubt("linked_traces_sampled", "this tool runs in linked traces, which are sampled apart"),
    _doubt("remote_agent", "the agent runs elsewhere"),
    _doubt("attributes_dropped", "a span that lost attributes may be the one"),
    _doubt("bare_model_spans", "the service has shown no agent or tool span"),
    Rule("error_result", "unconfirmed", "its result may be the framework's refusal to run it",
         lambda e: e.doubtful_error and not e.baseline_decides, _C(result=ERRORED)),
    Rule("slower_than_baseline", "lost", "the run took longer than its runs without tools",
         lambda e: e.slower_than_baseline, _C(agent_only=True, slower_than_baseline=True)),
    Rule("within_baseline", "unconfirmed", "the run was no slower than its runs without tools",
         lambda e: e.slower_than_baseline is False,
         _C(agent_only=True, slower_than_baseline=False)),
    Rule("no_baseline", "unconfirmed",
         "too few runs without tools have been seen to compare this one with",
         lambda e: e.by_baseline, _C(agent_only=True)),
    Rule("run_ended", "unconfirmed", "the run ended without showing a result",
         lambda e: e.left_open, _C(result=None, has_next_turn=False)),
    Rule("maybe_provider", "unconfirmed", "its name suggests a tool that the provider runs",
         lambda e: e.result is None and e.name_suggests == "hosted",
         _C(result=None, name_suggests="hosted")),
    # The call was a way to get structured output, or one of several candidates.
    Rule("not_answered", "unconfirmed", "no later prompt answers it",
         lambda e: e.result is None and not e.continues, _C(result=None, continues=False)),
    Rule("repeated_call", "unconfirmed",
         "it got an earlier answer again much sooner, probably from a cache",
         lambda e: e.seems_cached, _C(seems_cached=True)),
    Rule("no_time_to_run", "unconfirmed", "it had no time to run, so a cache probably answered",
         lambda e: not e.had_time, _C(had_time=False)),
    Rule("run_went_on", "lost", "the run went on after it",
         lambda e: e.result in (None, WITHHELD), _C(result=WITHHELD)),
    Rule("result_returned", "lost", "its result went back to the model",
         lambda e: True, _C()),
)
# fmt: on
# A call whose span is in its own run gets this row without a search of the table.
HAS_SPAN: Final = next(rule for rule in LOSS_RULES if rule.id == "has_span")


class TurnEvidence(Struct, frozen=True, kw_only=True):
    """What is known of a stretch of a run that is long enough to hide a model call."""

    # Whether a log record from then holds the answer of a span that never came.
    logged: bool = False
    # Whether a call that no recorded output asked for has a result or a span after it.
    unasked: bool = False
    has_tool_span: bool = False
    # Whether others that the same prompt answers have none.
    some_lack_spans: bool = False
    # Whether a run in another trace asked for that call.
    asked_elsewhere: bool = False
    # Whether the stretch opens the run, and whether the run's input ends in the user's words.
    is_first: bool = False
    began_afresh: bool = False
    # Whether the turn before asked for tools, and the conversation goes on from there or ends.
    follows_a_call: bool = False
    pending: bool = False
    as_long_as_a_turn: bool = False
    empty_step: bool = False
    more_tokens: bool = False
    # Whether the run says that it ended with an answer, although its last turn asked for tools.
    finished_later: bool = False
    # Whether the run's tokens, steps or log records leave no room for another model call, or the
    # run was given no prompt.
    accounted_for: bool = False

    @property
    def opens_with_a_call(self) -> bool:
        return self.unasked and self.has_tool_span and self.is_first and not self.accounted_for


_M: Final = TurnEvidence
# A row whose outcome is "unseen" raises nothing, and its id is why the run is inconclusive.
# fmt: off
TURN_RULES: Final[tuple[Rule[TurnEvidence], ...]] = (
    Rule("logged_answer", "lost", "a log record holds its answer",
         lambda e: e.logged, _M(logged=True)),
    Rule("earlier_run", "healthy", "a run in another trace asked for the call",
         lambda e: e.asked_elsewhere, _M(unasked=True, asked_elsewhere=True)),
    Rule("turn_in_later_prompt", "lost", "a later prompt has a turn between two that are recorded",
         lambda e: e.unasked and e.follows_a_call, _M(unasked=True, follows_a_call=True)),
    Rule("call_after_prompt", "lost", "a call that nothing asked for follows the run's own prompt",
         lambda e: e.unasked and e.is_first and e.began_afresh and e.has_tool_span,
         _M(unasked=True, is_first=True, began_afresh=True, has_tool_span=True)),
    Rule("call_and_tokens", "lost", "nothing asked for a call, and the run counts more tokens",
         lambda e: e.unasked and e.more_tokens, _M(unasked=True, more_tokens=True)),
    Rule("empty_model_step", "lost", "the step that makes model calls ran, and holds none",
         lambda e: e.empty_step, _M(pending=True, empty_step=True)),
    Rule("answer_after_call", "lost", "the run ended with an answer, and its last turn with a call",
         lambda e: e.finished_later, _M(pending=True, finished_later=True)),
    Rule("tokens_beyond", "suspected", "the run counts more tokens, and has time unaccounted for",
         lambda e: e.more_tokens, _M(more_tokens=True)),
    # A run that is handed another's conversation looks the same.
    Rule("result_after_prompt", "suspected", "a result that nothing asked for follows its prompt",
         lambda e: e.unasked and e.is_first and e.began_afresh,
         _M(unasked=True, is_first=True, began_afresh=True)),
    Rule("maybe_resumed", "unseen", "only some of a turn's calls ran here, as after an approval",
         lambda e: e.opens_with_a_call and e.some_lack_spans,
         _M(unasked=True, has_tool_span=True, is_first=True, some_lack_spans=True)),
    # A run that resumes an earlier one's calls starts on them at once.
    Rule("stretch_before_call", "suspected", "a tool that nothing asked for ran after a stretch",
         lambda e: e.opens_with_a_call, _M(unasked=True, has_tool_span=True, is_first=True)),
    Rule("room_for_a_turn", "unseen",
         "a stretch of about a turn's length follows the last call, or precedes an unasked tool",
         lambda e: e.as_long_as_a_turn and (e.pending or e.has_tool_span),
         _M(pending=True, as_long_as_a_turn=True)),
    Rule("history", "healthy", "any calls are an earlier run's",
         lambda e: True, _M(unasked=True, is_first=True)),
)
# fmt: on


class ToolSpanEvidence(Struct, frozen=True, kw_only=True):
    """What is known of a tool span that has no run above it."""

    beside_agent: bool = False
    root: bool = True
    # What the runs that found it made of it: `Claim.outcome`.
    claims: frozenset[str] = frozenset()
    id_from_a_model: bool = False


_T: Final = ToolSpanEvidence
# fmt: off
ORPHAN_RULES: Final[tuple[Rule[ToolSpanEvidence], ...]] = (
    Rule("sibling_of_agent", "orphaned", "is beside its agent span instead of under it",
         lambda e: e.beside_agent, _T(beside_agent=True, root=False)),
    Rule("claimed", "healthy", "covers a call of a run in another trace, which reports any fault",
         lambda e: e.claims - {"orphaned"}, _T(claims=frozenset(["detached"]))),
    Rule("coincides_with_turn", "orphaned",
         "is the root of its own trace, yet ran during a turn that has no tool span",
         lambda e: e.root and e.claims, _T(claims=frozenset(["orphaned"]))),
    Rule("root_with_call_id", "orphaned",
         "is the root of its own trace, yet carries a model's call id",
         lambda e: e.root and e.id_from_a_model, _T(id_from_a_model=True)),
    Rule("called_directly", "healthy", "was called by the application itself",
         lambda e: True, _T()),
)
# fmt: on
