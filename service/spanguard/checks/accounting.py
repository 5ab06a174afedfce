"""Whether a run's counts add up: duplicates, tokens and time."""

from itertools import pairwise

from spanguard.checks import catalogue
from spanguard.checks.calls import Ledger
from spanguard.checks.case import Case, ms
from spanguard.checks.joins import is_unique
from spanguard.checks.policy import MS
from spanguard.checks.runs import Run, by_start
from spanguard.checks.turns import Turn
from spanguard.facts.model import AGENT, BACKFILLED, FAILED, LIFETIME_USAGE, MODEL, Fact

Tokens = tuple[int, int]


def _duplicate(case: Case, run: Run, copy: Fact, original: Fact) -> None:
    what = "model call" if copy.role == MODEL else f"call to {copy.label or 'a tool'}"
    case.find(
        catalogue.DUPLICATE,
        copy,
        run,
        f"One {what} is recorded by two spans.",
        {"duplicate_of": original.id.hex(), "scopes": [original.origin.scope, copy.origin.scope]},
        tool="" if copy.role == MODEL else copy.label,
        call_id=copy.call_id,
    )


def _coincide(one: Fact, other: Fact) -> bool:
    return abs(one.start - other.start) <= MS and abs(one.end - other.end) <= MS


def _counted_twice(one: Fact, other: Fact) -> bool:
    # One instrumentation may wrap its own span; it takes two to count a call twice.
    return one.origin.scope != other.origin.scope and _same_tokens(one, other)


def _same_tokens(one: Fact, other: Fact) -> bool:
    return 0 < one.tokens_in == other.tokens_in and one.tokens_out == other.tokens_out


def _same_model_call(one: Fact, other: Fact) -> bool:
    """For spans that overlap and are not nested. Parallel calls can have equal tokens."""
    ids, others = ([call.id for call in f.output.calls] if f.output else [] for f in (one, other))
    same_calls = ids == others and any(ids)
    if _coincide(one, other) or one.origin.scope != other.origin.scope:
        return same_calls or _same_tokens(one, other)
    return same_calls and any(map(is_unique, ids))


def drop_duplicate_turns(case: Case, run: Run, turns: list[Turn]) -> list[Turn]:
    """Report model calls that are recorded twice, and return each once."""
    kept: list[Turn] = []
    for turn in turns:
        if (
            kept
            and turn.fact.start < kept[-1].fact.end
            and _same_model_call(kept[-1].fact, turn.fact)
        ):
            _duplicate(case, run, turn.fact, kept[-1].fact)
            kept[-1].absorb(turn.fact)
            continue
        kept.append(turn)
        if len(turn.spans) > 1:
            for inner, outer in pairwise(turn.spans):
                if _counted_twice(outer, inner):
                    _duplicate(case, run, inner, outer)
    return kept


def check_duplicate_tools(case: Case, ledger: Ledger) -> None:
    """A span that repeats an id is a retry if the one before it failed or never got to run."""
    surplus = {tool.id for tool in ledger.left_over}
    last: dict[tuple[str, str], Fact] = {}
    for tool in sorted(ledger.run.tools, key=by_start):
        if not tool.call_id or tool.traits & BACKFILLED:
            continue
        before = last.get((tool.call_id, tool.label))
        last[tool.call_id, tool.label] = tool
        if before is None or tool.id not in surplus:
            continue
        ran = not before.traits & FAILED and before.end - before.start >= case.policy.min_tool_time
        twin = tool.start < before.end and (
            tool.origin.scope != before.origin.scope
            or is_unique(tool.call_id)
            or _coincide(tool, before)
        )
        # An id that is not unique may repeat because two different calls got it.
        if twin or (ran and (not ledger.verdict.reason or is_unique(tool.call_id))):
            _duplicate(case, ledger.run, tool, before)


def total_tokens(turns: list[Turn]) -> Tokens | None:
    total_in = total_out = 0
    for turn in turns:
        tokens = turn.tokens
        if tokens is not None:
            total_in += tokens[0]
            total_out += tokens[1]
        elif not turn.traits & FAILED:
            return None
    return total_in, total_out


def check_usage(case: Case, ledger: Ledger) -> None:
    run, turns = ledger.run, ledger.turns
    span = run.span
    if span.role != AGENT or span.tokens_in <= 0 or span.tokens_out < 0 or not turns:
        return
    reported, own = (span.tokens_in, span.tokens_out), total_tokens(turns)
    if own is None or own == reported or own == (0, 0):
        return
    # Emitters differ on whether sub-agents count, and a hole may hide a model span.
    nested = run.subruns or any(fact.role == MODEL for fact in run.inner)
    more = reported[0] >= own[0] and reported[1] >= own[1]
    if (more and (nested or case.tree.holes)) or case.doubt(span):
        return
    if len(turns) > 1 and reported == turns[-1].tokens:
        pattern = "last call only"
    else:
        pattern = "cumulative" if more else "short"
    # Some emitters count a whole conversation by design, which is worth knowing but no fault.
    told = turns[0].read()
    continued = span.traits & LIFETIME_USAGE or turns[0].unread or (told and told.history)
    case.find(
        catalogue.USAGE,
        span,
        run,
        f"The run reports {reported[0]}/{reported[1]} tokens, but its model spans add up to "
        f"{own[0]}/{own[1]} ({pattern}).",
        {
            "pattern": pattern.replace(" ", "_"),
            "reported_input_tokens": reported[0],
            "reported_output_tokens": reported[1],
            "input_tokens": min(own[0], 2**63 - 1),
            "output_tokens": min(own[1], 2**63 - 1),
        },
        severity="info" if more and continued else "",
    )


def check_latency(case: Case, run: Run) -> None:
    span = run.span
    limit = case.baseline(run, watch=False)
    duration = span.end - span.start
    if limit is not None and span.start and duration > limit:
        case.find(
            catalogue.LATENCY,
            span,
            run,
            f"The run declares no call, yet took {ms(duration)} ms against a baseline of "
            f"{ms(limit)} ms; its prompt template may call tools unrecorded.",
            {"duration_ms": ms(duration), "baseline_ms": ms(limit)},
        )
