"""The captured traces of real agent frameworks, as one lap of traffic."""

import random
import tarfile
import time

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.processes import REPOSITORY
from tests.support.traffic import MS, Emitted, batched, from_json

ARCHIVES = [REPOSITORY / "tests" / "captures" / f"{name}.tar.xz" for name in ("corpus", "wider")]


def captured(spans_per_request: int) -> list[ExportTraceServiceRequest]:
    """The spans of every capture, faulty ones included, one capture after another in time.

    Captures are shuffled, so that each request mixes frameworks. Log records are left out.
    """
    captures = []
    for path in ARCHIVES:
        with tarfile.open(path) as archive:
            captures += [
                _read(archive.extractfile(member).read())
                for member in archive
                if member.name.endswith(".jsonl") and not member.name.endswith(".logs.jsonl")
            ]
    random.Random(0).shuffle(captures)
    start = time.time_ns()
    for capture in filter(None, captures):
        start = _move(capture, start) + 1000 * MS
    return batched([item for capture in captures for item in capture], spans_per_request)


def _read(lines: bytes) -> list[Emitted]:
    return [
        Emitted(resource.resource, scope.scope, span)
        for line in lines.splitlines()
        for resource in from_json(line).resource_spans
        for scope in resource.scope_spans
        for span in scope.spans
    ]


def _move(capture: list[Emitted], start: int) -> int:
    """Make the capture begin at `start`, and return when it ends."""
    shift = start - min(item.span.start_time_unix_nano for item in capture)
    for item in capture:
        item.span.start_time_unix_nano += shift
        item.span.end_time_unix_nano += shift
        for event in item.span.events:
            event.time_unix_nano += shift
    return max(item.span.end_time_unix_nano for item in capture)
