"""Causes, made with the real SDK and Collector. test_frameworks.py has the other three."""

import itertools
import json
import secrets
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext

import pytest
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter

from spanguard.sdk import ManifestProcessor
from tests.support.collector import Collector
from tests.support.processes import Hop, OtlpPorts
from tests.support.prometheus import Prometheus

FLAGS = "--mode", "observe", "--settle", "300ms", "--grace", "3s"


def to(target):
    return OTLPSpanExporter(target.url("http/protobuf") + "/v1/traces")


def messages(role, *parts):
    return json.dumps([{"role": role, "parts": parts or [{"type": "text", "content": "Hi"}]}])


def run_agent(tracer, untraced, has_child):
    def span(operation, **attributes):
        attributes = {f"gen_ai.{key.replace('_', '.')}": v for key, v in attributes.items()}
        attributes["gen_ai.operation.name"] = operation
        return tracer.start_as_current_span(operation, attributes=attributes)

    told = messages("user")
    with span("invoke_agent", agent_name="planner", input_messages=told):
        for tool in ("search", "refund"):
            call_id = f"call_{secrets.token_hex(12)}"
            said = messages("assistant", {"type": "tool_call", "id": call_id, "name": tool})
            with span("chat", input_messages=told, output_messages=said):
                time.sleep(0.02)
            traced = span("execute_tool", tool_name=tool, tool_call_id=call_id)
            child = tracer.start_as_current_span("GET") if has_child else nullcontext()
            with nullcontext() if tool == untraced else traced, child:
                time.sleep(0.02)
            told = messages("tool", {"type": "tool_call_response", "id": call_id, "response": "Ok"})
        with span("chat", input_messages=told, output_messages=messages("assistant")):
            time.sleep(0.02)


def serve(exporter, runs, *processors, service="shop", version="1", untraced="", has_child=False):
    resource = Resource.create({"service.name": service, "service.version": version})
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    for processor in (*processors, BatchSpanProcessor(exporter, max_export_batch_size=5)):
        provider.add_span_processor(processor)
    for _ in range(runs):
        run_agent(provider.get_tracer("agent"), untraced, has_child)
    provider.shutdown()


def through_collector(folder, hop, condition, *arguments, **options):
    ports = OtlpPorts()
    pipeline = {"receivers": ["otlp"], "processors": ["filter"], "exporters": ["otlp_http"]}
    config = {
        "receivers": {"otlp": {"protocols": {"http": {"endpoint": ports.http_address}}}},
        "processors": {"filter": {"traces": {"span": [condition]}}},
        "exporters": {
            "otlp_http": {"endpoint": hop.url("http/protobuf"), "sending_queue": {"enabled": False}}
        },
        "service": {"pipelines": {"traces": pipeline}},
    }
    with Collector(folder, config):
        serve(to(ports), *arguments, **options)


NO_REFUNDS = 'attributes["gen_ai.tool.name"] == "refund"'


@pytest.fixture
def hop(tmp_path):
    with Hop(tmp_path, *FLAGS) as hop:
        yield hop


def causes(hop, runs):
    hop.wait_until(lambda: hop.metric("spanguard_runs_total") == runs, what="the verdicts")
    found = hop.get("/api/findings", severity="error").json()["findings"]
    return Counter((f["cause"], f["fixed_by"], f["tool"]) for f in found)


def test_a_new_filter_is_the_pipelines_and_the_page_says_so(hop, tmp_path):
    with Prometheus(tmp_path / "prometheus", hop) as prometheus:
        through_collector(tmp_path / "before", hop, "false", 12)
        through_collector(tmp_path / "after", hop, NO_REFUNDS, 8)
        assert causes(hop, 20) == {("filtered", "pipeline", "refund"): 8}

        def pages():
            return [
                alert["annotations"].get("fault", "")
                for alert in prometheus.api("alerts")["alerts"]
            ]

        hop.wait_until(lambda: "cause filtered" in str(pages()), 30, "a page that names the cause")


def test_a_child_proves_that_the_span_was_made(hop, tmp_path):
    through_collector(tmp_path / "collector", hop, NO_REFUNDS, 4, has_child=True)
    assert causes(hop, 4) == {("dropped", "pipeline", "refund"): 4}


def test_a_manifest_tells_a_dropped_span_from_one_that_was_never_made(hop, tmp_path):
    condition = f'{NO_REFUNDS} or name == "GET"'
    options = {"untraced": "search", "has_child": True}
    through_collector(tmp_path / "collector", hop, condition, 1, ManifestProcessor(), **options)
    assert causes(hop, 1) == {
        ("dropped", "pipeline", "refund"): 1,
        ("not_instrumented", "application", "search"): 1,
    }
    assert hop.metric("spanguard_findings_total") == 2


def test_a_tool_without_instrumentation(hop):
    serve(to(hop), 6, untraced="refund")
    assert causes(hop, 6) == {("not_instrumented", "application", "refund"): 6}


def test_a_release_that_stops_tracing_a_tool(hop):
    serve(to(hop), 8)
    serve(to(hop), 6, version="2", untraced="refund")
    assert causes(hop, 14) == {("regression", "application", "refund"): 6}


class RoundRobin(SpanExporter):
    def __init__(self, hops):
        self._exporters = itertools.cycle([to(hop) for hop in hops])

    def export(self, spans):
        return next(self._exporters).export(spans)


def test_two_hops_behind_a_round_robin_balancer_give_one_ticket(tmp_path):
    with ExitStack() as stack:
        hops = [stack.enter_context(Hop(tmp_path / name, *FLAGS, "--grace", "8s")) for name in "ab"]
        prometheus = stack.enter_context(Prometheus(tmp_path / "prometheus", *hops))
        hops[0].wait_until(lambda: len(prometheus.query("spanguard_build_info")) == 2)
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda name: serve(RoundRobin(hops), 30, service=name), "wxyz"))
        hops[0].wait_until(lambda: sum(h.metric("spanguard_runs_total") for h in hops) == 120, 40)
        alerts = hops[0].wait_until(lambda: prometheus.query('ALERTS{alertstate="firing"}'))
        found = [f for h in hops for f in h.get("/api/findings", limit=999).json()["findings"]]
        assert sum(hop.metric("spanguard_missing_calls_total") for hop in hops) == 0
    assert [alert["metric"]["alertname"] for alert in alerts] == ["SpanguardTracesSplit"]
    assert {f["cause"] for f in found if f["severity"] == "error"} == {"split_routing"}
