"""Notices when many services lose parts of their traces at once, which no one of them explains."""

from collections import Counter
from typing import Final

from spanguard.checks.context import Lookups, Report
from spanguard.checks.index_keys import MODEL_SPANS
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
    bare = (verdict for verdict in report.verdicts if verdict.reason in _LACKS_TURNS)
    return any(lookups.has_shown(verdict.service, MODEL_SPANS) for verdict in bare)


class PartialTraces:
    """`when` is in seconds: arrival in a stream, and the spans' own time in a finished input."""

    def __init__(self) -> None:
        # By period, and then by tenant and service: all traces, and the partial ones.
        self._periods: dict[int, tuple[Counter[tuple[str, str]], Counter[tuple[str, str]]]] = {}
        self._answers: dict[tuple[str, int], tuple[set[str], int]] = {}

    def note(self, report: Report, lookups: Lookups, when: float) -> None:
        """Count a trace that has a run."""
        tenant, service = lookups.tenant, report.verdicts[0].service
        if (counts := self._periods.get(period := int(when // _PERIOD))) is None:
            counts = self._periods[period] = Counter(), Counter()
        if len(counts[0]) < _MAX_SERVICES or (tenant, service) in counts[0]:
            counts[0][tenant, service] += 1
            if _is_partial(report, lookups):
                counts[1][tenant, service] += 1
                self._answers.clear()

    def forget(self, now: float) -> None:
        current = int(now // _PERIOD)
        self._periods = {n: counts for n, counts in self._periods.items() if n >= current - 1}
        self._answers.clear()

    def spread(self, tenant: str, service: str, when: float) -> str:
        """Describe how many services lack parts, if that is most of them and includes this one."""
        key = tenant, int(when // _PERIOD)
        if key not in self._answers:
            self._answers[key] = self._affected(*key)
        affected, active = self._answers[key]
        is_spread = service in affected and len(affected) >= max(_MANY, active / 2)
        return f"{len(affected)} of {active} services" if is_spread else ""

    def _affected(self, tenant: str, period: int) -> tuple[set[str], int]:
        near = [self._periods[n] for n in range(period - 1, period + 2) if n in self._periods]
        traces, partial = (sum((counts[n] for counts in near), Counter()) for n in (0, 1))
        active = {key: n for key, n in traces.items() if key[0] == tenant and n >= _MANY}
        bad = {key[1] for key, n in active.items() if partial[key] >= max(_MANY, n * _LEAST_SHARE)}
        return bad, len(active)
