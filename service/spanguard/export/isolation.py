"""Tells a failure that some items cause from an outage that gives the same answer.

A 403 or a 500 may be either. So a failing batch is halved, without backoff, in search of parts
that pass. An item is blamed only if it keeps failing alone while other requests succeed.
"""

from typing import Final

from msgspec import Struct

# How often an item must fail alone, with another request passing in between. Fewer will do once
# that has shown the downstream to be consistent.
_STRIKES: Final = 8
_LATER_STRIKES: Final = 2
# After this many failures in a row, a search moves on in the batch, and checks for an outage.
_LONG_STREAK: Final = 12
# After this many it is in one, and the next search has to wait.
_MAX_STREAK: Final = 40
_SEARCH_PAUSE: Final = 60.0
_MAX_SUSPECTS: Final = 1024


class _Suspect(Struct):
    # The queue's count of deliveries, with the requests that were in flight at the first failure.
    deliveries: int
    # Its count of passes at the last strike.
    passes: int
    strikes: int = 0


class Isolation:
    """One export queue's evidence. Suspects are known by their row."""

    def __init__(self) -> None:
        self._strikes = _STRIKES
        self._suspects: dict[int, _Suspect] = {}
        # Requests that succeeded: those with data, and those together with the empty ones.
        self._deliveries = self._passes = 0
        self._streak = 0
        self._search_at = 0.0

    def __contains__(self, row: int) -> bool:
        return row in self._suspects

    def passed(self, row: int, *, empty: bool) -> None:
        self._passes += 1
        self._streak = 0
        if not empty:
            self._deliveries += 1
            self._search_at = 0.0
            if row in self._suspects and self._suspects[row].strikes:
                self._acquit()

    @property
    def stuck(self) -> bool:
        return self._streak >= _LONG_STREAK

    def failed(self, row: int, in_flight: int, now: float) -> bool:
        """Return whether to go on searching."""
        if row not in self._suspects:
            if len(self._suspects) == _MAX_SUSPECTS:
                del self._suspects[next(iter(self._suspects))]
            self._suspects[row] = _Suspect(self._deliveries + in_flight, self._passes)
        self._streak += 1
        if self._streak > _MAX_STREAK:
            self._streak, self._search_at = 0, now + _SEARCH_PAUSE
        return now >= self._search_at

    def others_pass(self, row: int) -> bool:
        """Whether the downstream has taken data since a row first failed."""
        suspect = self._suspects.get(row)
        return suspect is not None and self._deliveries > suspect.deliveries

    def strike(self, row: int) -> bool:
        """Each item left in a row has failed alone. Return whether that counts against them."""
        if not self.others_pass(row) or self._suspects[row].passes == self._passes:
            return False
        self._suspects[row].passes = self._passes
        self._suspects[row].strikes += 1
        return True

    def convicts(self, row: int) -> bool:
        if guilty := row in self._suspects and self._suspects[row].strikes >= self._strikes:
            self._strikes = _LATER_STRIKES
        return guilty

    def forget(self, row: int, *, delivered: bool) -> None:
        """A row that failed and then passed shows that failures are not about the data."""
        if self._suspects.pop(row, None) and delivered:
            self._acquit()

    def _acquit(self) -> None:
        self._suspects.clear()
        self._strikes = _STRIKES
