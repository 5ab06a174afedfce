"""Takes items out of a request and puts them into one, without decoding them."""

import sys
from collections.abc import Iterable
from typing import NamedTuple

from spanguard_proto.view_pb2 import Request


class Envelope(NamedTuple):
    """The resource and scope that items travel under, as encoded."""

    resource: bytes
    resource_schema: bytes
    scope: bytes
    scope_schema: bytes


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


def pack(bundles: Iterable[Bundle]) -> bytes:
    request = Request()
    resources = {}
    for envelope, items in bundles:
        key = envelope[:2]
        if key not in resources:
            resources[key] = request.resource_spans.add(
                resource=[envelope.resource], schema_url=envelope.resource_schema
            ).scope_spans
        resources[key].add(scope=[envelope.scope], schema_url=envelope.scope_schema, spans=items)
    return request.SerializeToString()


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
