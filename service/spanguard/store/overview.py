"""Ranks the agents of a period, and reads the detail of those that are shown."""

from collections.abc import Sequence
from typing import Final, NamedTuple

from spanguard.model.owners import NONE, OVERFLOW, Who, owner_labels
from spanguard.store import counters, queries
from spanguard.store.records import HOUR, Counts, Figures, Filters, FindingGroup, owners_wanted
from spanguard.store.session import Session

MAX_GROUPS: Final = 20_000
# From worst to best.
STANDINGS: Final = ("missing", "broken", "uncovered", "warnings", "inconclusive", "healthy")


class Choice(NamedTuple):
    filters: Filters
    # Words that must each be in some label.
    words: Sequence[str] = ()
    standings: Sequence[str] = ()
    offset: int = 0
    limit: int | None = None


class AgentDetail(NamedTuple):
    who: Who
    figures: Figures
    standing: str
    total: Counts
    hours: dict[int, Counts]
    # The fault to look at comes first.
    groups: list[FindingGroup]


class Overview(NamedTuple):
    agents: list[AgentDetail]
    # Of all the agents that match, on any page.
    figures: Figures
    standings: dict[str, int]
    # When the latest run of any agent was judged, also before the period; 0 if none was.
    last_run: int
    sampled: bool


def standing(figures: Figures) -> str:
    # A few unconfirmed calls are usual. A tenth of the turns is a fault that no error shows.
    is_uncovered = figures.inconclusive and figures.unproven * 9 >= max(1, figures.covered)
    signs = figures.missing > 0, figures.errors > 0, is_uncovered, figures.warnings > 0
    return next(
        s for s, sign in zip(STANDINGS, (*signs, figures.inconclusive, 1), strict=True) if sign
    )


def _rank(f: Figures) -> tuple[float, ...]:
    """Volume counts as well as share: 400 of 500 is worse than 1 of 1."""
    loss = max(0, f.missing) ** 2 / max(1, f.calls)
    gap = f.uncovered**2 / max(1, f.covered + f.uncovered)
    return STANDINGS.index(standing(f)), -loss, -f.errors, -gap, -f.warnings, -f.inconclusive


def _matches(who: Who, choice: Choice) -> bool:
    labels, owner = choice.filters.labels, owner_labels(who.owner)
    if any((getattr(who, name) or NONE) not in labels[name] for name in labels if name != "owner"):
        return False
    if "owner" in labels and (owner or NONE not in labels["owner"]):
        wanted = owners_wanted(labels["owner"])
        if not wanted or any(owner.get(name) not in some for name, some in wanted.items()):
            return False
    text = " ".join((*who[:-1], *owner.values())).casefold() if choice.words else ""
    return all(word in text for word in choice.words)


def _in_order(groups: list[FindingGroup]) -> list[FindingGroup]:
    """A fault that stopped before the newest began is an old one, however many findings it has."""
    errors = [group for group in groups if group.open and group.severity == "error"]
    newest = max((group.first_seen for group in errors), default=0)
    severities = "error", "warning", "info"
    groups.sort(
        key=lambda g: (not g.open, severities.index(g.severity), g.last_seen < newest, -g.open)
    )
    # The newest comes no later than second.
    return sorted(groups, key=lambda g: (g is not groups[0], g.first_seen != newest))


def _groups(session: Session, shown: list[Who], start: int) -> dict[Who, list[FindingGroup]]:
    found: dict[Who, list[FindingGroup]] = {who: [] for who in shown}
    for group in queries.groups_of(session, shown, start, MAX_GROUPS):
        found.get(group.who, []).append(group)
    return found


def read(session: Session, choice: Choice, own: counters.ByHour) -> Overview:
    """Figures and groups both start at the hour that `since` is in."""
    start = choice.filters.since - choice.filters.since % HOUR
    everyone = counters.figures_since(session, start, own)
    matching = {who: figures for who, figures in everyone.items() if _matches(who, choice)}
    if choice.standings:
        matching = {who: f for who, f in matching.items() if standing(f) in choice.standings}
    ranked = sorted(matching, key=lambda who: (_rank(matching[who]), who))
    shown = ranked[choice.offset :][: choice.limit]
    hours = counters.hours_since(session, start, own, shown)
    groups = _groups(session, [who for who in shown if who.agent != OVERFLOW], start)
    agents = []
    for who in shown:
        total: Counts = {}
        for counts in hours[who].values():
            counters.add_counts(total, counts)
        figures, found = matching[who], _in_order(groups.get(who, []))
        agents.append(AgentDetail(who, figures, standing(figures), total, hours[who], found))
    standings = dict.fromkeys(STANDINGS, 0)
    for figures in matching.values():
        standings[standing(figures)] += 1
    summed = Figures._make(map(sum, zip(Figures(), *matching.values(), strict=True)))
    latest = max((figures.last_run for figures in matching.values()), default=0)
    services = Filters(labels={"service": sorted({who.service for who in shown})}, since=start)
    return Overview(
        agents,
        summed._replace(last_run=latest),
        standings,
        latest or counters.last_run(session, own),
        bool(shown) and queries.is_sampled(session, services),
    )
