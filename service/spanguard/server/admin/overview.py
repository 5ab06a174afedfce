"""The overview's parameters and answer."""

from typing import Annotated, Any, Literal

from pydantic import Field

from spanguard.model.kinds import OUTCOMES
from spanguard.model.owners import owner_labels
from spanguard.server.admin.parameters import AgentQuery, one_of
from spanguard.server.admin.schemas import Answer, Group, Owned, Sampled, Time
from spanguard.store.overview import STANDINGS, AgentDetail, Choice
from spanguard.store.records import SECOND, Counts, Figures

MAX_GROUPS = 50


class OverviewQuery(AgentQuery):
    q: str = Field("", max_length=400, description="Words that must each be in some label.")
    standing: list[Annotated[str, one_of(STANDINGS)]] = Field([], max_length=100)
    offset: int = Field(0, ge=0)
    limit: int | None = Field(None, ge=1, description="In the overview, every agent by default.")

    def choice(self) -> Choice:
        words = self.q.casefold().split()
        return Choice(self.filters(), words, self.standing, self.offset, self.limit)


class Runs(Answer):
    ok: int
    violated: int
    inconclusive: int


class Calls(Answer):
    matched: int
    lost: int
    detached: int
    unconfirmed: int
    exempt: int
    accepted: int


class Turns(Answer):
    covered: int
    uncovered: int


class Hour(Answer):
    start: Time
    calls: int = Field(description="Calls that should have a span: all but exempt and accepted.")
    missing: int = Field(description="Lost and detached calls, by their first outcome.")
    open: int = Field(description="Missing calls of this hour that have not been resolved.")
    runs: Runs


class Version(Answer):
    service_version: str | None
    runs: int
    damaged_runs: int = Field(description="Runs that had an error, or lacked spans.")
    judged_calls: int
    missing_calls: int
    first_hour: Time
    last_hour: Time


class Sums(Answer):
    runs: Runs
    turns: Turns
    judged_calls: int = Field(description="Calls that were matched, or raised as missing.")
    missing_calls: int = Field(description="Those raised in the period that are still open.")
    open_errors: int
    open_warnings: int
    accepted_findings: int = Field(description="Findings that a rule has hidden.")
    unaccounted_seconds: float
    last_run: Time | None


class Agent(Owned, Sums):
    standing: str = Field(description=", ".join(STANDINGS))
    inconclusive_reasons: dict[str, int]
    calls: Calls
    resolved_calls: int = Field(description="Missing calls of the period that were resolved.")
    hours: list[Hour]
    versions: list[Version] = Field(description="The newest first.")
    groups: list[Group] = Field(description=f"Up to {MAX_GROUPS}; the current fault is first.")
    more_groups: int


class Overview(Answer):
    agents: list[Agent] = Field(description="The worst first.")
    totals: Sums = Field(description="Of all the agents that match, on any page.")
    standings: dict[str, int] = Field(description="How many of them have each standing.")
    last_run: Time | None = Field(description="The latest run, even if before the period.")
    sampled: Sampled
    mode: Literal["forward", "observe"]
    retention_seconds: float


def _runs(figures: Figures) -> dict[str, int]:
    return {name: getattr(figures, name) for name in Runs.model_fields}


def sums(f: Figures) -> dict[str, Any]:
    """A net figure is below zero only if its hour's first counts have been evicted."""
    return {
        "runs": _runs(f),
        "turns": {"covered": f.covered, "uncovered": f.uncovered},
        "judged_calls": f.calls,
        "missing_calls": max(0, f.missing),
        "open_errors": max(0, f.errors),
        "open_warnings": max(0, f.warnings),
        "accepted_findings": f.accepted,
        "unaccounted_seconds": f.unaccounted_ms / 1000,
        "last_run": f.last_run * SECOND or None,
    }


def _hour(start: int, counts: Counts) -> dict[str, Any]:
    get, figures = counts.get, Figures.of(counts)
    missing = get("lost", 0) + get("detached", 0)
    calls = get("matched", 0) + get("unconfirmed", 0) + missing
    still = max(0, figures.missing)
    return {
        "start": start,
        "calls": calls,
        "missing": missing,
        "open": still,
        "runs": _runs(figures),
    }


def _version(name: str, detail: AgentDetail) -> dict[str, Any]:
    def count(what: str) -> float:
        return detail.total.get(f"{what}/{name}", 0)

    hours = [hour for hour, counts in detail.hours.items() if f"version/runs/{name}" in counts]
    return {
        "service_version": name or None,
        "runs": count("version/runs"),
        "damaged_runs": count("version/damaged"),
        "judged_calls": count("version/matched") + count("version/missing"),
        "missing_calls": max(0, count("version/missing") - count("undone/version/missing")),
        "first_hour": min(hours),
        "last_hour": max(hours),
    }


def agent_fields(detail: AgentDetail) -> dict[str, Any]:
    def under(prefix: str) -> dict[str, float]:
        return {k.removeprefix(prefix): n for k, n in detail.total.items() if k.startswith(prefix)}

    versions = [_version(name, detail) for name in reversed(under("version/runs/"))]
    return {
        **detail.who._asdict(),
        **sums(detail.figures),
        "owner": owner_labels(detail.who.owner),
        "standing": detail.standing,
        "last_run": detail.total.get("last_run", 0) * SECOND or None,
        "inconclusive_reasons": under("runs/inconclusive/"),
        "calls": {name: detail.total.get(name, 0) for name in OUTCOMES},
        "resolved_calls": detail.total.get("undone/missing", 0),
        "hours": [_hour(*pair) for pair in sorted(detail.hours.items())],
        "versions": sorted(versions, key=lambda version: -version["first_hour"]),
        "groups": detail.groups[:MAX_GROUPS],
        "more_groups": max(0, len(detail.groups) - MAX_GROUPS),
    }
