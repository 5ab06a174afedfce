"""When spans may have gone missing through the hop's own fault."""

from typing import Final

from msgspec import Struct

_MAX_PERIODS: Final = 64
_MAX_TENANTS: Final = 256
_JOIN_WITHIN: Final = 5 * 10**9


class Period(Struct, array_like=True):
    start: int
    end: int
    noted: float


class Trouble(Struct):
    """Periods are in span timestamps; every other time is the hop's own."""

    # When a request was last turned away: of any tenant at all, and of those known by name.
    refused_at: float | None = None
    refused: dict[str, float] = {}
    periods: list[Period] = []
    # The end of the latest span that was forgotten before its time, and when that happened.
    forgotten_until: int = -1
    forgotten_at: float = 0.0

    def refuse(self, tenant: str | None, now: float) -> None:
        if tenant is None or (tenant not in self.refused and len(self.refused) >= _MAX_TENANTS):
            self.refused_at = now
        else:
            self.refused[tenant] = now

    def refused_since(self, when: float, tenant: str | None = None) -> bool:
        """Without a tenant: whether any was refused."""
        if self.refused_at is not None and self.refused_at >= when:
            return True
        if tenant is None:
            return any(at >= when for at in self.refused.values())
        return tenant in self.refused and self.refused[tenant] >= when

    def add(self, start: int, end: int, now: float) -> None:
        for period in self.periods:
            if start <= period.end + _JOIN_WITHIN and end >= period.start - _JOIN_WITHIN:
                period.start, period.end = min(period.start, start), max(period.end, end)
                period.noted = now
                return
        periods = self.periods
        periods.append(Period(start, end, now))
        if len(periods) > _MAX_PERIODS:
            periods.sort(key=lambda period: period.start)
            n = min(range(1, len(periods)), key=lambda n: periods[n].start - periods[n - 1].end)
            later = periods.pop(n)
            periods[n - 1] = Period(periods[n - 1].start, max(later.end, periods[n - 1].end), now)

    def touches(self, start: int, end: int) -> bool:
        return any(start <= period.end and end >= period.start for period in self.periods)

    def expire(self, before: float) -> None:
        self.periods = [period for period in self.periods if period.noted >= before]
        self.refused = {tenant: at for tenant, at in self.refused.items() if at >= before}
        if self.forgotten_at < before:
            self.forgotten_until = -1
