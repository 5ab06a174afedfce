"""Notices when many services lose parts of their traces at once, which no one of them explains."""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Final

from msgspec import Struct, field

from spanguard.checks.context import Lookups, Report
from spanguard.checks.index_keys import MODEL_SPANS
from spanguard.detector.state import TraceState
from spanguard.model.kinds import MODEL_LOST

_PERIOD: Final = 600
_MANY: Final = 3
_LEAST_SHARE: Final = 0.1
_MAX_SERVICES: Final = 4096
# A filter or an uninstrumented tool takes tool spans. Routing takes a run's turns as well.
_LACKS_TURNS: Final = frozenset(("no_model_spans", "empty_run", "maybe_resumed", "room_for_a_turn"))


def _is_partial(report: Report, lookups: Lookups) -> bool:
    for finding in report.findings:
        if finding.kind == MODEL_LOST.name or finding.evidence.get("rule") == "resumed":
            return True
    for verdict in report.verdicts:
        if verdict.reason in _LACKS_TURNS and lookups.has_shown(verdict.service, MODEL_SPANS):
            return True
    return False


class _Period(Struct):
    # By tenant and service: all traces that have a run, and the partial ones.
    traces: Counter[tuple[str, str]] = field(default_factory=Counter)
    partial: Counter[tuple[str, str]] = field(default_factory=Counter)
    # By tenant: the traces whose run's own span has not come.
    headless: Counter[str] = field(default_factory=Counter)


class PartialTraces:
    """`when` is in seconds: arrival in a stream, and the spans' own time in a finished input."""

    def __init__(self, unjudged: Callable[[str], int] = lambda tenant: 0) -> None:
        """`unjudged` counts a tenant's headless traces that have yet to be noted."""
        self._unjudged = unjudged
        self._periods: defaultdict[int, _Period] = defaultdict(_Period)
        self._answers: dict[tuple[str, int], tuple[set[str], int]] = {}

    def note(self, state: TraceState, report: Report, lookups: Lookups, when: float) -> None:
        tenant, period = lookups.tenant, self._periods[int(when // _PERIOD)]
        closed = [verdict for verdict in report.verdicts if verdict.reason != "run_span_missing"]
        is_headless = not closed and bool(report.unfinished or report.verdicts)
        period.headless[tenant] += is_headless - state.is_headless
        state.is_headless, state.surveyed = is_headless, bool(closed)
        key = tenant, closed[0].service if closed else ""
        if closed and (len(period.traces) < _MAX_SERVICES or key in period.traces):
            period.traces[key] += 1
            if _is_partial(report, lookups):
                period.partial[key] += 1

    def forget(self, now: float) -> None:
        """Drop old periods, and the answers that were worked out so far."""
        for number in [n for n in self._periods if n < now // _PERIOD - 1]:
            del self._periods[number]
        self._answers.clear()

    def spread(self, tenant: str, service: str, when: float) -> str:
        """Describe how many services lack parts, if that is most of them and includes this one."""
        key = tenant, int(when // _PERIOD)
        if key not in self._answers:
            self._answers[key] = self._affected(*key)
        affected, active = self._answers[key]
        return f"{len(affected)} of {active} services" if service in affected else ""

    def _affected(self, tenant: str, number: int) -> tuple[set[str], int]:
        near = [self._periods[n] for n in range(number - 1, number + 2) if n in self._periods]
        traces: Counter[tuple[str, str]] = sum((period.traces for period in near), Counter())
        partial: Counter[tuple[str, str]] = sum((period.partial for period in near), Counter())
        active = {key: n for key, n in traces.items() if key[0] == tenant and n >= _MANY}
        bad = [key for key, n in active.items() if partial[key] >= max(_MANY, n * _LEAST_SHARE)]
        if len(bad) < max(_MANY, len(active) / 2):
            return set(), 0
        # A hop that has the ends of some runs has the beginnings of about as many others.
        headless = sum(period.headless[tenant] for period in near) + self._unjudged(tenant)
        is_split = 4 * headless >= sum(partial[key] for key in bad)
        return {service for _, service in bad if is_split}, len(active)
