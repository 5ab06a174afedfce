"""The named state in the spool: the clock, the counters, the baselines and the routes."""

from collections import Counter
from hashlib import blake2b

import msgspec
from msgspec import Struct

from spanguard.checks.knowledge import Baseline, Knowledge
from spanguard.facts.names import declared_name
from spanguard.hop.routes import Routes, Sender
from spanguard.metrics.tally import AgentCounts, Tally
from spanguard.otlp.tenants import Headers
from spanguard.window.dossier import Dossier
from spanguard.window.ties import Tie
from spanguard.window.trouble import Trouble

_HOP = b"hop"
_AGENT = b"agent:"
_KNOWN = b"known:"
_ROUTE = b"route:"
# The version of what is remembered about traces in flight. It follows any change of their fields
# by itself; raise the number when a field keeps its type and changes its meaning.
LAYOUT = (
    "2-" + blake2b(repr(msgspec.inspect.multi_type_info((Dossier, Tie))).encode()).hexdigest()[:16]
)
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
    layout: str = ""


def read_hop(stored: dict[bytes, bytes]) -> HopState:
    return msgspec.msgpack.decode(stored[_HOP], type=HopState) if _HOP in stored else HopState()


def restore(stored: dict[bytes, bytes], tally: Tally, knowledge: Knowledge, routes: Routes) -> None:
    tally.counts.update(Counter(read_hop(stored).counts))
    for key, value in stored.items():
        if key.startswith(_AGENT):
            counts = msgspec.msgpack.decode(value, type=AgentCounts)
            # 0.1.0 took free text for an agent's name. Such a series is deleted.
            if declared_name(counts.agent) == counts.agent.strip():
                tally.agents[counts.service, counts.agent] = counts
            else:
                tally.unsaved.add((counts.service, counts.agent))
        elif key.startswith(_ROUTE):
            sender = msgspec.msgpack.decode(key.removeprefix(_ROUTE), type=Sender)
            routes.headers[sender] = msgspec.msgpack.decode(value, type=Headers)
        elif key.startswith(_KNOWN):
            samples = msgspec.msgpack.decode(value, type=list[int] | None)
            if samples is None:
                knowledge.services[key.removeprefix(_KNOWN)] = None
            else:
                knowledge.baselines[key.removeprefix(_KNOWN)] = Baseline(samples)


def read_tally(stored: dict[bytes, bytes]) -> Tally:
    tally = Tally(len(stored))
    restore(stored, tally, Knowledge(), Routes())
    return tally


def changes(
    hop: HopState, tally: Tally, knowledge: Knowledge | None, routes: Routes
) -> dict[bytes, bytes | None]:
    """Return what is unsaved; None for a key that is gone."""
    values: dict[bytes, bytes | None] = {_HOP: _encode(hop)}
    for labels in tally.unsaved:
        counts = tally.agents.get(labels)
        values[_AGENT + _encode(labels)] = None if counts is None else _encode(counts)
    for sender in routes.unsaved:
        headers = routes.headers.get(sender)
        values[_ROUTE + _encode(sender)] = None if headers is None else _encode(headers)
    if knowledge is not None:
        for key in knowledge.unsaved:
            if key in knowledge.baselines:
                values[_KNOWN + key] = _encode(list(knowledge.baselines[key].samples))
            else:
                values[_KNOWN + key] = _encode(None) if key in knowledge.services else None
    return values
