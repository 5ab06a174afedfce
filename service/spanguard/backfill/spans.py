"""Makes the span that a lost call should have had."""

from collections.abc import Iterable, Sequence
from hashlib import blake2b
from urllib.parse import unquote

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from spanguard import __version__
from spanguard.backfill.rows import Row
from spanguard.model.outline import SpanOutline
from spanguard.otlp.tenants import NO_TENANT, Tenant, tenant_of
from spanguard.store.records import FindingRecord

# The trace was sampled, since its run was exported; and the parent is not remote.
_FLAGS = 0x101


def _attributes(values: dict[str, str | None]) -> list[KeyValue]:
    return [KeyValue(key=k, value=AnyValue(string_value=v)) for k, v in values.items() if v]


def outline_for(finding: FindingRecord, row: Row) -> SpanOutline:
    """The span's id depends on the finding alone, so a span that is sent twice is one span."""
    tool = finding.tool or row.tool
    return SpanOutline(
        blake2b(finding.id.encode(), digest_size=8, person=b"backfill").digest(),
        bytes.fromhex(finding.run_span_id or finding.span_id),
        f"execute_tool {tool}".rstrip(),
        "tool",
        row.start_unix_nano,
        row.end_unix_nano,
        tool,
        row.call_id,
        backfilled=True,
    )


def request_for(calls: Iterable[tuple[FindingRecord, Row]]) -> bytes:
    request = ExportTraceServiceRequest()
    for finding, row in calls:
        outline = outline_for(finding, row)
        group = request.resource_spans.add()
        resource = {
            "service.name": finding.service,
            "service.namespace": finding.namespace,
            "service.version": finding.service_version,
            "deployment.environment.name": finding.environment,
        }
        group.resource.attributes.extend(_attributes(resource))
        scope = group.scope_spans.add()
        scope.scope.name, scope.scope.version = "spanguard.backfill", __version__
        attributes = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": outline.label,
            "gen_ai.tool.call.id": outline.call_id,
            "error.type": "_OTHER" if row.failed else None,
        }
        span = scope.spans.add(
            trace_id=bytes.fromhex(finding.trace_id),
            span_id=outline.id,
            parent_span_id=outline.parent,
            flags=_FLAGS,
            name=outline.name,
            kind=Span.SPAN_KIND_INTERNAL,
            start_time_unix_nano=outline.start,
            end_time_unix_nano=outline.end,
            attributes=_attributes(attributes),
        )
        span.attributes.add(key="spanguard.backfilled").value.bool_value = True
        if row.failed:
            span.status.code = Status.STATUS_CODE_ERROR
    return request.SerializeToString()


def tenant_named(name: str | None, headers: Sequence[str]) -> Tenant:
    """Undo `tenant_of`. Raises ValueError if the name was not made from these headers."""
    if not name:
        return NO_TENANT
    values = [name] if len(headers) == 1 else map(unquote, name.split(","))
    return tenant_of(headers, dict(zip(headers, values, strict=True)))
