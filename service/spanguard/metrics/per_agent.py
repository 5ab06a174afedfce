"""Writes each agent's series. With thousands of agents, the client library takes seconds."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Final

from spanguard.metrics.catalogue import AGENT, METRICS, PREFIX
from spanguard.metrics.counts import TICKETED, WINDOWS, AgentCounts
from spanguard.model.findings import RESOLUTIONS
from spanguard.model.kinds import (
    KINDS,
    LOST,
    OUTCOMES,
    UNCONFIRMED,
)
from spanguard.model.owners import owner_labels
from spanguard.model.reasons import REASONS

_NO_RUNS: Final = dict.fromkeys(("ok/", "violated/", *(f"inconclusive/{r}" for r in REASONS)), 0)
_NO_FINDINGS: Final = {f"{kind.name}/{kind.severity}": 0 for kind in KINDS.values()}
# Only what alerts subtract needs a series before its first event.
_ALERTED: Final = (LOST, UNCONFIRMED)
_NONE_RESOLVED: Final = {f"{kind.name}/{by}": 0 for kind in _ALERTED for by in RESOLUTIONS}
_ESCAPES: Final = str.maketrans({"\\": r"\\", "\n": r"\n", '"': r"\""})

# A metric's name, its own labels' values (joined by slashes, if they are the hop's own words), its
# value, and the key of its exemplar.
_Point = tuple[str, str | tuple[str, ...], float, str]


def _pairs(names: Sequence[str], values: Sequence[str]) -> str:
    return "".join(f',{n}="{v.translate(_ESCAPES)}"' for n, v in zip(names, values, strict=True))


@lru_cache(maxsize=4096)
def _own_labels(name: str, values: str | tuple[str, ...]) -> str:
    names = METRICS[name].labels[len(AGENT) :]
    return _pairs(names, values.split("/") if isinstance(values, str) else values) if names else ""


def _points(counts: AgentCounts, wall_time: float) -> Iterator[_Point]:
    for key, value in (_NO_RUNS | counts.runs).items():
        yield "runs_total", key, value, key[:-1]
    for outcome in OUTCOMES:
        yield "tool_calls_total", outcome, getattr(counts, outcome), f"tool_span_{outcome}"
    for key, value in (_NO_FINDINGS | counts.findings).items():
        yield "findings_total", key, value, key.partition("/")[0]
    for key, value in (_NONE_RESOLVED | counts.resolved).items():
        yield "findings_resolved_total", key, value, ""
    yield "findings_accepted_total", "", counts.accepted_findings, ""
    yield "missing_calls_total", "", counts.missing, ""
    yield "missing_calls_resolved_total", "", counts.missing_resolved, ""
    for window in WINDOWS:
        yield "recent_calls_resolved", window, counts.resolved_within(window, wall_time), ""
    for kind, window in TICKETED.items():
        resolved = counts.resolved_within(window, wall_time, kind)
        yield "recent_findings_resolved", (kind, window), resolved, ""
    yield "tool_turns_total", "true", counts.covered_turns, ""
    yield "tool_turns_total", "false", counts.uncovered_turns, ""
    yield "tool_spans_total", "", counts.tool_spans, ""
    yield "unaccounted_seconds_total", "", counts.unaccounted, ""
    yield "last_run_timestamp_seconds", "", counts.last_run, ""
    yield "counted_since_timestamp_seconds", "", counts.since, ""
    for name, version in counts.versions.items():
        yield "version_runs_total", (name, "false"), version.runs - version.damaged, ""
        yield "version_runs_total", (name, "true"), version.damaged, ""
        yield "version_calls_total", (name, "matched"), version.matched, ""
        yield "version_calls_total", (name, "missing"), version.missing, ""
        yield "version_open_faults", (name,), version.open_faults, ""
        yield "version_since_timestamp_seconds", (name,), version.since, ""
    if call_ids := counts.sample.shown_ids():
        yield "missing_call_sample", (" ".join(call_ids),), len(call_ids), ""
    if leading := counts.sample.leading_fault(wall_time):
        yield "missing_call_fault", tuple(leading[0]), leading[1], ""


def families(agents: list[AgentCounts], wall_time: float, *, open_metrics: bool) -> Iterator[bytes]:
    lines: defaultdict[str, list[str]] = defaultdict(list)
    for counts in agents:
        owner = owner_labels(counts.owner)
        # An empty label is written too, so that no label of the scrape's target takes its place.
        who = _pairs((*AGENT, *owner), (*counts.who[: len(AGENT)], *owner.values()))[1:]
        exemplars = counts.exemplars if open_metrics else {}
        for name, own, value, key in _points(counts, wall_time):
            line = f"{PREFIX}{name}{{{who}{_own_labels(name, own)}}} {value}"
            if value and key in exemplars:
                line += ' # {{trace_id="{}"}} 1 {}'.format(*exemplars[key])
            lines[name].append(line)
    for name, metric in METRICS.items():
        if metric.labels[: len(AGENT)] == AGENT:
            family = PREFIX + (name.removesuffix("_total") if open_metrics else name)
            head = (
                f"# HELP {family} {metric.help.replace('`', '')}",
                f"# TYPE {family} {metric.type}",
            )
            yield "\n".join((*head, *lines.pop(name, ()), "")).encode()
