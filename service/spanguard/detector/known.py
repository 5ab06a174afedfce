"""Says what is known of one trace."""

from typing import Final, NamedTuple

from spanguard.detector import archive
from spanguard.detector.window import Window
from spanguard.model.spans import MODEL

_MAX_RECORDS: Final = 200


class KnownRun(NamedTuple):
    span_id: bytes
    service: str
    agent: str
    verdict: str
    reason: str


class KnownTrace(NamedTuple):
    # "judged", "waiting" or "no_run".
    status: str
    runs: list[KnownRun]


def look_up(window: Window, key: bytes) -> KnownTrace | None:
    store, trace = window.evaluator.store, window.traces.get(key)
    state = (trace and trace.state) or (store.get(key) if key in store.index else None)
    if state is None:
        return KnownTrace("waiting", []) if trace else None
    runs = [
        KnownRun(run, part.spans[run].origin.service if run in part.spans else "", *said)
        for part in (state, *archive.latest_records(store, key, state, _MAX_RECORDS))
        for run, said in part.counted.items()
    ]
    # Without its run's span, a trace waits for as long as it is remembered.
    is_open = any(span.role == MODEL or span.parent for span in state.spans.values())
    if state.pending_findings or (not runs and (trace or is_open)):
        return KnownTrace("waiting", runs)
    return KnownTrace("judged" if runs else "no_run", runs)
