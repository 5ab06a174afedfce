"""SDK exporter -> Collector -> spanguard -> Collector -> sink, all on one transport."""

from collections import Counter
from contextlib import ExitStack

import pytest
from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc_exporter
from opentelemetry.exporter.otlp.proto.http import trace_exporter as http_exporter
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from tests.support.collector import Collector
from tests.support.processes import Hop, OtlpPorts
from tests.support.sink import Sink

# For each broken run: the operation of every span that is marked, and the marks beside the kind.
VIOLATED = {"spanguard.verdict"}
UNACCOUNTED = VIOLATED | {"spanguard.unaccounted_time_ms"}
MARKS = {
    "tool_span_lost": {"invoke_agent": UNACCOUNTED | {"spanguard.lost_call_ids"}},
    "tool_span_detached": {"invoke_agent": UNACCOUNTED, "execute_tool": set()},
    "tool_span_orphaned": {"invoke_agent": VIOLATED, "execute_tool": set()},
    "child_before_parent": {"invoke_agent": VIOLATED, "chat": set()},
    "agent_truncated": {
        "invoke_agent": VIOLATED | {"gen_ai.agent.truncated"},
        "execute_tool": set(),
    },
    "usage_mismatch": {
        "invoke_agent": {"spanguard.usage.input_tokens", "spanguard.usage.output_tokens"}
    },
}


def collector(directory, protocol, ports, *targets):
    """Its small batches cut traces apart. Its exporters gzip, as they do by default."""
    kind = "otlp_grpc" if protocol == "grpc" else "otlp_http"
    exporters = {
        f"{kind}/{number}": {"endpoint": target.url(protocol), "tls": {"insecure": True}}
        for number, target in enumerate(targets)
    }
    listeners = {"grpc": {"endpoint": ports.grpc_address}, "http": {"endpoint": ports.http_address}}
    pipeline = {"receivers": ["otlp"], "processors": ["batch"], "exporters": list(exporters)}
    config = {
        "receivers": {"otlp": {"protocols": listeners}},
        "processors": {"batch": {"send_batch_size": 5, "send_batch_max_size": 5}},
        "exporters": exporters,
        "service": {"pipelines": {"traces": pipeline}},
    }
    return Collector(directory, config)


def export(played, protocol, ports):
    if protocol == "grpc":
        exporter = grpc_exporter.OTLPSpanExporter(ports.url(protocol))
    else:
        exporter = http_exporter.OTLPSpanExporter(ports.url(protocol) + "/v1/traces")
    processor = BatchSpanProcessor(exporter, max_export_batch_size=16)
    for span in sorted((span for run in played for span in run.spans), key=lambda s: s.end_time):
        processor.on_end(span)
    processor.shutdown()


def by_id(sink):
    """Each span with its resource and scope."""
    return {
        span.span_id: (resource.resource, scope.scope, span)
        for request in sink.requests
        for resource in request.message().resource_spans
        for scope in resource.scope_spans
        for span in scope.spans
    }


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_every_span_arrives_and_only_broken_runs_are_marked(tmp_path, sink, played, protocol):
    sent = Counter(span.context.span_id.to_bytes(8) for run in played for span in run.spans)
    first, last = OtlpPorts(), OtlpPorts()
    flags = ("--forward", last.url(protocol), "--forward-protocol", protocol, "--grace", "4s")
    with ExitStack() as stack:
        # The first Collector also exports to `tap`, which shows what the hop was given.
        tap = stack.enter_context(Sink())
        stack.enter_context(collector(tmp_path / "last", protocol, last, sink))
        hop = stack.enter_context(Hop(tmp_path, *flags))
        stack.enter_context(collector(tmp_path / "first", protocol, first, hop, tap))
        export(played, protocol, first)
        hop.wait_until(
            lambda: (
                min(len(tap.spans()), len(sink.spans())) >= len(sent)
                and not hop.metric("spanguard_spans_held")
            ),
            what="every span",
        )
        flow = ("received_total", "forwarded_total", "held", "dropped_total")
        counted = [hop.metric(f"spanguard_spans_{name}") for name in flow]
        verdicts = {
            verdict: hop.metric("spanguard_runs_total", verdict=verdict)
            for verdict in ("ok", "violated", "inconclusive")
        }
        findings = {kind: hop.metric("spanguard_findings_total", kind=kind) for kind in MARKS}
        all_findings = hop.metric("spanguard_findings_total")

    assert Counter(span.span_id for span in sink.spans()) == sent
    assert counted == [len(sent), len(sent), 0, 0]
    assert verdicts == Counter(
        verdict_of(run.scenario) for run in played if run.scenario.service.agent
    )
    assert findings == dict.fromkeys(MARKS, 1)
    assert all_findings == len(MARKS)

    before, after = by_id(tap), by_id(sink)
    faults = {
        span.context.span_id.to_bytes(8): run.scenario.fault.name
        for run in played
        if run.scenario.fault
        for span in run.spans
    }
    marks = {}
    for span_id, (_, _, span) in after.items():
        own = len(before[span_id][2].attributes)
        if added := {item.key: item.value for item in span.attributes[own:]}:
            (kind,) = (v.string_value for v in added.pop("spanguard.findings").array_value.values)
            assert kind == faults.get(span.span_id)
            operation = span.name.split()[0]
            assert operation not in marks.setdefault(kind, {})
            marks[kind][operation] = set(added)
            del span.attributes[own:]
            del span.events[len(before[span.span_id][-1].events) :]
    assert marks == MARKS
    assert after == before


def verdict_of(scenario):
    if scenario.fault and scenario.fault.severity == "error":
        return "violated"
    return "ok" if scenario.service.records_content else "inconclusive"
