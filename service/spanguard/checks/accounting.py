"""Whether a run's counts add up: duplicates, tokens and time."""

from spanguard.checks.calls import RunCalls
from spanguard.checks.context import CheckContext, describe, ms
from spanguard.checks.runs import Run, by_start
from spanguard.checks.turns import coincide
from spanguard.dialects.parsing.calls import is_unique
from spanguard.model import kinds, text
from spanguard.model.spans import (
    ABSENT,
    AGENT,
    BACKFILLED,
    FAILED,
    LIFETIME_USAGE,
    MODEL,
    OTHER,
    REPEATED,
    SpanSummary,
)


def verify_once(context: CheckContext, calls: RunCalls) -> str:
    """A span that repeats an id is a retry if the one before it failed or never got to run."""
    surplus = {tool.id for tool in calls.left_over} if calls.left_over else ()
    last: dict[tuple[str, str], SpanSummary] = {}
    for tool in sorted(calls.run.tools, key=by_start) if surplus else ():
        if not tool.call_id or tool.traits & BACKFILLED:
            continue
        before = last.get((tool.call_id, tool.label))
        last[tool.call_id, tool.label] = tool
        if before is None or tool.id not in surplus:
            continue
        took, unique = before.end - before.start, is_unique(tool.call_id)
        ran = not before.traits & FAILED and took >= context.policy.min_tool_time
        simultaneous = tool.start < before.end and (
            tool.origin.scope != before.origin.scope or unique or coincide(tool, before)
        )
        # An id that is not unique may repeat because two different calls got it.
        if simultaneous or (ran and (not calls.verdict.reason or unique)):
            calls.duplicates.append((tool, before))
    if context.repeated:
        members = calls.run.span, *calls.run.models, *calls.run.tools
        calls.duplicates += [(span, span) for span in members if span.traits & REPEATED][:1]
    return "fails" if calls.duplicates else "holds"


def diagnose_duplicates(context: CheckContext, calls: RunCalls) -> str:
    for copy, original in calls.duplicates:
        what = "model call" if copy.role == MODEL else f"call to {copy.label or 'a tool'}"
        scopes = [original.origin.scope, copy.origin.scope]
        evidence = {"duplicate_of": original.id.hex(), "scopes": scopes}
        message = f"One {what} is recorded by two spans."
        if copy is original:
            message = f"{describe(copy)} was exported several times in one request."
        context.find(kinds.DUPLICATE, copy, calls.run, message, evidence)
    return "fails"


def verify_usage(context: CheckContext, calls: RunCalls) -> str:
    span = calls.run.span
    if span.role != AGENT or span.tokens_in <= 0 or span.tokens_out < 0 or calls.lost_turns:
        return "n/a"
    own = calls.tokens
    if own is None or own == (0, 0):
        return "n/a"
    return "holds" if own == (span.tokens_in, span.tokens_out) else "fails"


def diagnose_usage(context: CheckContext, calls: RunCalls) -> str:
    run, turns, span = calls.run, calls.turns, calls.run.span
    reported, own = (span.tokens_in, span.tokens_out), calls.tokens or (0, 0)
    # Emitters differ on whether sub-agents count, and a hole may hide a model span.
    nested = run.subruns or any(member.role == MODEL for member in run.inner)
    more = reported[0] >= own[0] and reported[1] >= own[1]
    if more and nested:
        return "n/a"
    if (more and context.tree.holes) or run.adopted or context.doubt(span):
        return "unseen"
    if more and context.missed_start(run, span.start):
        calls.doubt = "hop_trouble"
        return "unseen"
    if len(turns) > 1 and reported == turns[-1].tokens:
        pattern = "last call only"
    else:
        pattern = "cumulative" if more else "short"
    # Some emitters count a whole conversation by design, which is worth knowing but no fault.
    told = turns[0].read()
    continued = span.traits & LIFETIME_USAGE or turns[0].unread or (told and told.history)
    context.find(
        kinds.USAGE,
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
    return "fails"


def check_latency(context: CheckContext, run: Run) -> None:
    span = run.span
    limit = context.lookups.baseline(span.origin.service, run.agent, subscribe=False)
    duration = span.end - span.start
    if limit is not None and span.start and duration > limit:
        message = (
            f"The run declares no call, yet took {text.duration(duration)} against a baseline of "
            f"{text.duration(limit)}; its prompt template may call tools unrecorded."
        )
        evidence = {"duration_ms": ms(duration), "baseline_ms": ms(limit)}
        context.find(kinds.LATENCY, span, run, message, evidence)


def note_unaccounted(context: CheckContext, calls: RunCalls, *, tokens: bool = False) -> None:
    """Note how much of the run no child covers and, if asked, its tokens beyond its turns'."""
    run, children, span = calls.run, context.tree.children, calls.run.span
    covering = [turn.span for turn in calls.turns] + run.tools + run.subrun_spans
    covering += [s for s in children.get(span.id, ()) if s.role == OTHER and s.id not in children]
    reached, bare = span.start, 0
    for start, end in sorted((s.start, s.end) for s in covering if not s.traits & ABSENT):
        bare += max(0, min(start, span.end) - reached)
        reached = max(reached, end)
    calls.verdict.unaccounted = bare + max(0, span.end - reached)
    if tokens and span.role == AGENT and not run.subruns:
        recorded = sum(sum(turn.tokens or ()) for turn in calls.turns)
        calls.verdict.unaccounted_tokens = max(0, span.tokens_in + span.tokens_out - recorded)
