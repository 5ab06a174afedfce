"""The hop's own named values in the spool: its clock, its counters and its routes."""

import msgspec
from msgspec import Struct

from spanguard.metrics.counts import AgentCounts
from spanguard.metrics.tally import Tally
from spanguard.model.names import declared_name
from spanguard.model.owners import Who
from spanguard.otlp.tenants import Headers
from spanguard.server.routes import Routes, Sender

_HOP, _AGENT, _ROUTE = b"hop", b"agent:", b"route:"
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.decode


class HopState(Struct):
    # The hop's own clock, which stands still while it is down.
    now: float = 0.0
    # When the hop was last open to senders; 0 if it has never run.
    wall_time: float = 0.0
    # Inbox rows after this one are not yet in the counts.
    last_inbox_row: int = 0
    counts: dict[str, int] = {}
    observing: bool = False
    held_back: dict[tuple[str, str, str], int] = {}
    unrecognised: dict[tuple[str, str], int] = {}


def read_hop(stored: dict[bytes, bytes]) -> HopState:
    return _decode(stored[_HOP], type=HopState) if _HOP in stored else HopState()


def restore(stored: dict[bytes, bytes], tally: Tally, routes: Routes) -> Tally:
    tally.counts.update((hop := read_hop(stored)).counts)
    tally.held_back.update(hop.held_back)
    tally.unrecognised.update(hop.unrecognised)
    for key, value in stored.items():
        if key.startswith(_AGENT):
            counts = _decode(value, type=AgentCounts)
            # 0.1.0 took free text for an agent's name. Such a series is deleted.
            if declared_name(counts.agent) == counts.agent.strip():
                tally.agents[counts.who] = counts
            else:
                tally.unsaved.add(counts.who)
        elif key.startswith(_ROUTE):
            sender = _decode(key.removeprefix(_ROUTE), type=Sender)
            routes.headers[sender] = _decode(value, type=Headers)
    return tally


def _key_of(who: Who) -> bytes:
    """An agent that has only a service and a name keeps the key that 0.1.0 gave it."""
    return _AGENT + _encode(who if any(who[2:]) else who[:2])


def changes(hop: HopState, tally: Tally, routes: Routes) -> dict[bytes, bytes | None]:
    """Return what is unsaved; None for a key that is gone."""
    changed: dict[bytes, object] = {_HOP: hop}
    changed |= {_key_of(who): tally.agents.get(who) for who in tally.unsaved}
    changed |= {_ROUTE + _encode(sender): routes.headers.get(sender) for sender in routes.unsaved}
    return {key: None if value is None else _encode(value) for key, value in changed.items()}
