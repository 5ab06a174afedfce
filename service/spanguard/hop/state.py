"""The named state in the spool: the clock, the counters and the baselines."""

from collections import Counter

import msgspec
from msgspec import Struct

from spanguard.checks.knowledge import Baseline, Knowledge
from spanguard.metrics.tally import AgentCounts, Tally
from spanguard.window.trouble import Trouble

_HOP = b"hop"
_AGENT = b"agent:"
_KNOWN = b"known:"
_encode = msgspec.msgpack.Encoder().encode


class HopState(Struct):
    # The hop's own clock, which stands still while it is down.
    now: float = 0.0
    # When the hop was last open to senders; 0 if it has never run.
    wall_time: float = 0.0
    # Inbox rows after this one are not yet in the counts.
    last_inbox_row: int = 0
    counts: dict[str, int] = {}
    trouble: Trouble = msgspec.field(default_factory=Trouble)
    observing: bool = False


def read_hop(stored: dict[bytes, bytes]) -> HopState:
    return msgspec.msgpack.decode(stored[_HOP], type=HopState) if _HOP in stored else HopState()


def restore(stored: dict[bytes, bytes], tally: Tally, knowledge: Knowledge) -> None:
    tally.counts.update(Counter(read_hop(stored).counts))
    for key, value in stored.items():
        if key.startswith(_AGENT):
            counts = msgspec.msgpack.decode(value, type=AgentCounts)
            tally.agents[counts.service, counts.agent] = counts
        elif key.startswith(_KNOWN):
            samples = msgspec.msgpack.decode(value, type=list[int] | None)
            if samples is None:
                knowledge.services[key.removeprefix(_KNOWN)] = None
            else:
                knowledge.baselines[key.removeprefix(_KNOWN)] = Baseline(samples)


def read_tally(stored: dict[bytes, bytes]) -> Tally:
    tally = Tally(len(stored))
    restore(stored, tally, Knowledge())
    return tally


def changes(hop: HopState, tally: Tally, knowledge: Knowledge | None) -> dict[bytes, bytes | None]:
    """Return what is unsaved; None for a key that is gone."""
    values: dict[bytes, bytes | None] = {_HOP: _encode(hop)}
    for labels in tally.unsaved:
        counts = tally.agents.get(labels)
        values[_AGENT + _encode(labels)] = None if counts is None else _encode(counts)
    if knowledge is not None:
        for key in knowledge.unsaved:
            if key in knowledge.baselines:
                values[_KNOWN + key] = _encode(list(knowledge.baselines[key].samples))
            else:
                values[_KNOWN + key] = _encode(None) if key in knowledge.services else None
    return values
