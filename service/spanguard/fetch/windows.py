"""Pages through a search that takes only a period and a limit, and may answer in any order."""

from collections.abc import Callable, Iterator
from typing import Final

from spanguard.fetch.api import FetchError
from spanguard.fetch.backend import SECOND, Listed, Period, iso

PAGE: Final = 200
_LARGEST_PAGE: Final = PAGE * 4**4
# Tempo's default bound on one search is a week.
_LONGEST: Final = 6 * 86400 * SECOND


def newest_first(
    search: Callable[[Period, int], list[Listed]], period: Period, tick: int
) -> Iterator[Listed]:
    """Split each window whose answer is full. `tick` is the unit of the API's times."""
    start, end = period.start // tick * tick, -(-period.end // tick) * tick
    windows = [(Period(t, min(t + _LONGEST, end)), PAGE) for t in range(start, end, _LONGEST)]
    while windows:
        window, limit = windows.pop()
        start, end = window
        # A trace can match by a late span, and so have begun before the window.
        found = sorted(Listed(min(max(t, start), end), name) for t, name in search(window, limit))
        if len(found) < limit:
            yield from reversed(found)
            # Cassandra applies the limit to spans, so a short answer may still lack older traces.
            if len(found) > 1 and start < (oldest := found[0].time // tick * tick) < end:
                windows.append((Period(start, oldest), PAGE))
        elif end - start > tick:
            middle = found[len(found) // 4].time // tick * tick
            if not start < middle < end:
                middle = (start + end) // 2 // tick * tick
            windows += (Period(start, middle), PAGE), (Period(middle, end), PAGE)
        elif limit < _LARGEST_PAGE:
            windows.append((window, limit * 4))
        else:
            raise FetchError(f"over {limit} traces began at {iso(start)}; choose a --service")
