"""Writes OTLP spans as each backend would return them, with what that backend loses."""

import json
from base64 import b64encode
from contextlib import closing
from datetime import UTC, datetime, timedelta

from spanguard.dialects.parsing.values import plain
from spanguard.formats import requests_in
from spanguard.model.policy import Policy
from spanguard.offline.checker import BatchChecker
from spanguard.otlp.signals import TRACES

_KINDS = ("", "internal", "server", "client", "producer", "consumer")


def _spans(body):
    for resource in TRACES.request.FromString(body).resource_spans:
        for scope in resource.scope_spans:
            for span in scope.spans:
                yield _plain(resource.resource), scope.scope, span


def _plain(holder):
    found = {item.key: plain(item.value) for item in holder.attributes}
    return json.loads(json.dumps(found, default=bytes.hex))


def _text(value):
    return value if isinstance(value, str) else json.dumps(value)


def _iso(time, unit=1000):
    microseconds = time // unit * unit // 1000
    return (datetime(1970, 1, 1, tzinfo=UTC) + timedelta(microseconds=microseconds)).isoformat()


def _tags(scope, span):
    tags = _plain(span) | {"otel.scope.name": scope.name, "otel.scope.version": scope.version}
    if span.dropped_attributes_count:
        tags["otel.dropped_attributes_count"] = span.dropped_attributes_count
    return tags | ({"error": True, "otel.status_code": "ERROR"} if span.status.code == 2 else {})


def _pairs(tags):
    return [
        {"key": k, "value": _text(v) if type(v) in (list, dict) else v} for k, v in tags.items()
    ]


def jaeger(body):
    traces = {}
    for resource, scope, span in _spans(body):
        trace_id = span.trace_id.hex().lstrip("0")
        trace = traces.setdefault(trace_id, {"traceID": trace_id, "spans": [], "processes": {}})
        process = {"serviceName": resource.pop("service.name", ""), "tags": _pairs(resource)}
        known = trace["processes"]
        process_id = next((key for key in known if known[key] == process), f"p{len(known)}")
        known[process_id] = process
        references = [("FOLLOWS_FROM", link.trace_id, link.span_id) for link in span.links]
        references += [("CHILD_OF", span.trace_id, span.parent_span_id)] * bool(span.parent_span_id)
        logs = [(e.time_unix_nano // 1000, {"event": e.name} | _plain(e)) for e in span.events]
        trace["spans"].append(
            {
                "traceID": trace_id,
                "spanID": span.span_id.hex(),
                "operationName": span.name,
                "references": [
                    {"refType": kind, "traceID": trace.hex(), "spanID": other.hex()}
                    for kind, trace, other in references
                ],
                "startTime": span.start_time_unix_nano // 1000,
                "duration": (span.end_time_unix_nano - span.start_time_unix_nano) // 1000,
                "tags": _pairs(_tags(scope, span) | {"span.kind": _KINDS[span.kind]}),
                "logs": [{"timestamp": time, "fields": _pairs(fields)} for time, fields in logs],
                "processID": process_id,
            }
        )
    return {"data": list(traces.values()), "errors": None}


def zipkin(body):
    return [
        {
            "traceId": span.trace_id.hex(),
            "id": span.span_id.hex(),
            "parentId": span.parent_span_id.hex() or None,
            "name": span.name.lower(),
            "kind": _KINDS[span.kind].upper() if span.kind > 1 else None,
            "timestamp": span.start_time_unix_nano // 1000,
            "duration": max(1, (span.end_time_unix_nano - span.start_time_unix_nano) // 1000),
            "localEndpoint": {"serviceName": resource.get("service.name", "").lower()},
            "tags": {key: _text(value) for key, value in (_tags(scope, span) | resource).items()},
            "annotations": [
                {"timestamp": e.time_unix_nano // 1000, "value": json.dumps({e.name: _plain(e)})}
                for e in span.events
            ],
        }
        for resource, scope, span in _spans(body)
    ]


def _sdk_span(span):
    return {
        "name": span.name,
        "context": {"trace_id": f"0x{span.trace_id.hex()}", "span_id": f"0x{span.span_id.hex()}"},
        "parent_id": f"0x{span.parent_span_id.hex()}" if span.parent_span_id else None,
        "start_time": _iso(span.start_time_unix_nano),
        "end_time": _iso(span.end_time_unix_nano),
        "status_code": "ERROR" if span.status.code == 2 else "UNSET",
        "attributes": _plain(span),
        "events": [
            {"name": e.name, "timestamp": _iso(e.time_unix_nano), "attributes": _plain(e)}
            for e in span.events
        ],
    }


def console(body):
    return [
        _sdk_span(span)
        | {
            "kind": f"SpanKind.{_KINDS[span.kind].upper()}",
            "links": [
                {"context": {"trace_id": link.trace_id.hex(), "span_id": link.span_id.hex()}}
                for link in span.links
            ],
            "resource": {"attributes": resource},
        }
        for resource, _, span in _spans(body)
    ]


def phoenix(body):
    spans = [_sdk_span(span) for _, _, span in _spans(body)]
    for span in spans:
        span["span_kind"] = span["attributes"].pop("openinference.span.kind", "UNKNOWN")
    return {"data": spans, "next_cursor": None}


def mlflow(body):
    spans = []
    for _, _, span in _spans(body):
        attributes = _plain(span)
        if "mlflow.spanType" not in attributes:
            attributes["mlflow.traceRequestId"] = f"tr-{span.trace_id.hex()}"
            attributes = {key: json.dumps(value) for key, value in attributes.items()}
        ids = {key: getattr(span, key) for key in ("trace_id", "span_id", "parent_span_id")}
        spans.append(
            {key: b64encode(value).decode() for key, value in ids.items()}
            | {
                "name": span.name,
                "start_time_unix_nano": span.start_time_unix_nano,
                "end_time_unix_nano": span.end_time_unix_nano,
                "status": {"code": f"STATUS_CODE_{'ERROR' if span.status.code == 2 else 'OK'}"},
                "attributes": attributes,
                "events": _sdk_span(span)["events"],
            }
        )
    return {"info": {"state": "OK"}, "data": {"spans": spans}}


_MOVED = {
    "input": (
        *("langfuse.observation.input", "ai.prompt.messages", "gcp.vertex.agent.llm_request"),
        *("mlflow.spanInputs", "traceloop.entity.input", "input.value", "gen_ai.input.messages"),
        "gen_ai.prompt",
    ),
    "output": (
        *("langfuse.observation.output", "ai.response.toolCalls", "ai.response.text"),
        *("gcp.vertex.agent.llm_response", "mlflow.spanOutputs", "traceloop.entity.output"),
        *("output.value", "gen_ai.output.messages", "gen_ai.completion"),
    ),
}
_DELETED = (
    *("gen_ai.prompt", "gen_ai.completion", "llm.input_messages", "llm.output_messages"),
    *("langfuse.observation", "pydantic_ai.all_messages", *_MOVED["input"], *_MOVED["output"]),
)


def _nested(attributes, prefix):
    below = [key.removeprefix(f"{prefix}.") for key in attributes if key.startswith(f"{prefix}.")]
    names = sorted({key.partition(".")[0] for key in below}, key=lambda name: (len(name), name))
    parts = {name: _nested(attributes, f"{prefix}.{name}") for name in names}
    return attributes.get(prefix, list(parts.values()) if "0" in parts else parts or None)


def _observation(resource, scope, span):
    attributes = _plain(span)
    models = ("gen_ai.request.model", "llm.model_name", "ai.model.id")
    kind = "generation" if any(key in attributes for key in models) else "span"
    kind = "generation" if attributes.get("gen_ai.operation.name") == "chat" else kind
    prefix = "langfuse.observation.metadata."
    metadata = {k.removeprefix(prefix): v for k, v in attributes.items() if k.startswith(prefix)}
    return {
        "id": span.span_id.hex(),
        "traceId": span.trace_id.hex(),
        "parentObservationId": span.parent_span_id.hex() or None,
        "type": attributes.get("langfuse.observation.type", kind).upper(),
        "name": span.name,
        "startTime": _iso(span.start_time_unix_nano, 10**6),
        "endTime": _iso(span.end_time_unix_nano, 10**6),
        "level": "ERROR" if span.status.code == 2 else "DEFAULT",
        "usageDetails": attributes.get("langfuse.observation.usage_details"),
        "metadata": metadata
        | {
            "attributes": {
                k: _text(v) for k, v in attributes.items() if not k.startswith(_DELETED)
            },
            "resourceAttributes": resource,
            "scope": {"name": scope.name, "version": scope.version},
        },
    } | {
        side: next((attributes[key] for key in keys if key in attributes), None)
        or _nested(attributes, keys[-1])
        or _nested(attributes, f"llm.{side}_messages")
        for side, keys in _MOVED.items()
    }


def langfuse(body):
    return {"data": [_observation(*found) for found in _spans(body)], "meta": {"page": 1}}


WRITERS = {
    writer.__name__: writer for writer in (jaeger, zipkin, console, phoenix, mlflow, langfuse)
}


def lines(spans, between="\n", **options):
    return between.join(json.dumps(item, **options) for item in spans).encode()


def judged(content):
    """Return the number of spans, and the findings that are more than information."""
    with closing(BatchChecker(Policy())) as checker:
        for found in requests_in(content if type(content) is bytes else lines([content]), "answer"):
            checker.add(found)
        raised = [f for _, result in checker.results() for f in result.raised]
        return checker.spans, sorted(
            (f.kind, f.call_id or "") for f in raised if f.severity != "info"
        )
