"""Spans while they wait, and where each came from."""

from typing import Any

from msgspec import Struct

from spanguard.otlp.tenants import Tenant
from spanguard.validate.traces import Source
from spanguard.window.dossier import Dossier


class Receipt(Struct, eq=False, gc=False):
    """A row of the spool. It can go once each of its items is delivered or stored elsewhere."""

    row: int
    total: int
    owed: int
    stored_at: float


class Parcel(Struct, eq=False, gc=False):
    """What the spans of one scope of one request share."""

    source: Source
    tenant: Tenant
    receipt: Receipt
    arrival: float
    # Its spans that have been released and not yet put in a batch.
    leaving: list[bytes] = []


class Trace(Struct, eq=False, gc=False):
    # The trace id, followed by the tenant's name.
    key: bytes
    # Each span's bytes followed by its parcel. A flat list costs the least per span.
    held: list[Any]
    size: int
    # When the oldest held span arrived, and when the latest span did.
    first: float
    last: float
    # Whether a span has arrived that may complete the trace or a run.
    rooted: bool = False
    # When the trace is next looked at. An entry in the timetable for any other time is stale.
    due: float = 0.0
    # Only GenAI traces have one, and then `ids` lists the held spans' ids.
    dossier: Dossier | None = None
    ids: list[bytes] | None = None
    # Whether it is to be judged although no span has arrived.
    woken: bool = False
    rest_until: float = 0.0


def trace_id_of(key: bytes) -> bytes:
    return key[:16]


def tenant_name_of(key: bytes) -> str:
    return key[16:].decode()
