"""Takes items out of a request and puts them into one, without decoding them."""

import sys
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from spanguard_proto.view_pb2 import Request


class Envelope(NamedTuple):
    """The resource and scope that items travel under, as encoded."""

    resource: bytes
    resource_schema: bytes
    scope: bytes
    scope_schema: bytes

    @property
    def is_small(self) -> bool:
        """Whether it may be kept in a cache."""
        return len(self.resource) + len(self.scope) < 8192


Bundle = tuple[Envelope, list[bytes]]


def unpack(body: bytes, most: int = sys.maxsize) -> tuple[list[Bundle], bool]:
    """Return one bundle per scope, and whether any came from the field that OTLP 0.15 retired.

    It stops once it has more than `most` bundles.
    """
    bundles: list[Bundle] = []
    retired = False
    for by_resource in Request.FromString(body).resource_spans:
        resource, schema = b"".join(by_resource.resource), by_resource.schema_url
        scopes = by_resource.scope_spans
        if not scopes:
            scopes = by_resource.instrumentation_library_spans
            retired |= bool(scopes)
        for scope in scopes:
            envelope = Envelope(resource, schema, b"".join(scope.scope), scope.schema_url)
            bundles.append((envelope, scope.spans[:]))
            if len(bundles) > most:
                return bundles, retired
    return bundles, retired


@lru_cache(maxsize=16384)
def _header(size: int, number: int = 2) -> bytes:
    """The tag and length that precede a field. Scopes and items are both field 2."""
    header = bytearray((number << 3 | 2,))
    while size > 0x7F:
        header.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes(header) + bytes((size,))


def _extend(pieces: list[bytes], head: bytes, items: list[bytes], schema: bytes) -> int:
    """Append a resource's or a scope's own fields, then items. Return the size added."""
    added = [_header(len(head), 1), head]
    if schema:
        added += _header(len(schema), 3), schema
    framed = items * 2
    framed[::2], framed[1::2] = map(_header, map(len, items)), items
    pieces += added
    pieces += framed
    return sum(map(len, added)) + sum(map(len, framed))


def pack(bundles: Iterable[Bundle]) -> bytes:
    """The protobuf library would copy each item three times; joining copies it once."""
    resources: dict[tuple[bytes, bytes], list[Bundle]] = {}
    for bundle in bundles:
        resources.setdefault(bundle[0][:2], []).append(bundle)
    pieces: list[bytes] = []
    for (resource, schema), scopes in resources.items():
        resource_at = len(pieces)
        pieces.append(b"")
        size = _extend(pieces, resource, [], schema)
        for envelope, items in scopes:
            scope_at = len(pieces)
            pieces.append(b"")
            inner = _extend(pieces, envelope.scope, items, envelope.scope_schema)
            pieces[scope_at] = _header(inner)
            size += len(pieces[scope_at]) + inner
        pieces[resource_at] = _header(size, 1)
    return b"".join(pieces)


def halves(bundles: list[Bundle]) -> tuple[list[Bundle], list[Bundle]]:
    """Split bundles that hold at least two items into equal numbers of them."""
    room = sum(len(items) for _, items in bundles) // 2
    first, second = [], []
    for envelope, items in bundles:
        if room > 0 and items:
            first.append((envelope, items[:room]))
        if len(items) > room:
            second.append((envelope, items[room:]))
        room = max(0, room - len(items))
    return first, second
