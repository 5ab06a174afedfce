"""The files in deploy/collector, unchanged, in the real Collector."""

import signal
from collections import Counter
from contextlib import contextmanager

import pytest

from tests.support.collector import Collector
from tests.support.processes import LOOPBACK, Hop, OtlpPorts, free_port, http
from tests.support.prometheus import DEPLOY
from tests.support.rig import marks
from tests.support.shapes import new_id, one_call, request, span, tool, trace
from tests.support.sink import PROTOBUF

QUICK = "--settle", "200ms", "--grace", "1s"


def hop_to(folder, address, *flags):
    forward = "--forward", f"http://{address}", "--forward-protocol", "grpc"
    return Hop(folder, *forward, *QUICK, *flags)


@contextmanager
def shipped(name, folder, hop, backend, **variables):
    """Yield a function that sends a trace to the Collector, and returns the ids of its spans."""
    ports = OtlpPorts()
    env = {
        "COLLECTOR_GRPC_LISTEN": ports.grpc_address,
        "COLLECTOR_HTTP_LISTEN": ports.http_address,
        "HOP_URL": hop.url("grpc"),
        "BACKEND_URL": backend.url("grpc"),
    }

    def send(spans):
        url, headers = ports.url("http/protobuf") + "/v1/traces", {"content-type": PROTOBUF}
        http.post(url, content=request(spans), headers=headers).raise_for_status()
        return Counter(sent.span.span_id for sent in spans)

    with Collector(folder, DEPLOY / f"collector/{name}.yaml", env=env | variables) as collector:
        yield collector, send


def arrived(sink):
    return Counter(span.span_id for span in sink.spans())


def lost(call="c1", **options):
    return trace(one_call(spanned=False, call=call), **options)


def marked(sink):
    return [span.name for span in sink.spans() if marks(span)]


def test_inline_marks_broken_runs_and_waits_out_a_restart(tmp_path, sink):
    with (
        hop_to(tmp_path, sink.grpc_address) as hop,
        shipped("inline", tmp_path, hop, sink) as (collector, send),
    ):
        sent = send(lost())
        collector.wait_until(lambda: arrived(sink) == sent)
        hop.terminate()
        sent += send(trace(one_call(call="c2")))
        collector.wait_until(lambda: "Will retry" in collector.output())
        hop.start()
        collector.wait_until(lambda: arrived(sink) == sent, 40)
    assert marked(sink) == ["invoke_agent planner"]


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "hung"])
def test_a_mirror_is_judged_and_its_hop_cannot_disturb_the_main_path(tmp_path, sink, fate):
    with (
        Hop(tmp_path, "--mode", "observe", *QUICK) as hop,
        shipped("mirror", tmp_path, hop, sink) as (collector, send),
    ):
        sent = send(lost())
        hop.wait_until(lambda: hop.metric("spanguard_findings_total", kind="tool_span_lost"))
        hop.send_signal(fate)
        try:
            for _ in range(50):
                sent += send(trace(span("GET /", 0, 5, attributes={"body": "x" * 100_000})))
            collector.wait_until(lambda: "Dropping data" in collector.output())
            sent += send(lost("c2"))
            collector.wait_until(lambda: arrived(sink) == sent)
        finally:
            hop.kill()
    assert marked(sink) == []


def test_failover_goes_round_a_dead_hop_and_comes_back(tmp_path, sink):
    with (
        hop_to(tmp_path, sink.grpc_address) as hop,
        shipped("failover", tmp_path, hop, sink) as (collector, send),
    ):
        sent = send(lost())
        collector.wait_until(lambda: arrived(sink) == sent)
        hop.terminate()
        sent += send(lost("c2"))
        collector.wait_until(lambda: arrived(sink) == sent)
        assert marked(sink) == ["invoke_agent planner"]

        hop.start()
        before = hop.metric("spanguard_spans_received_total")

        def is_back():
            sent.update(send(trace(span("GET /", 0, 5))))
            return hop.metric("spanguard_spans_received_total") > before

        collector.wait_until(is_back, 60)
        collector.wait_until(lambda: arrived(sink) == sent)


def test_tail_sampling_keeps_marked_and_backfilled_traces(tmp_path, sink):
    checked = f"{LOOPBACK}:{free_port()}"
    variables = {"CHECKED_LISTEN": checked, "SAMPLING_PERCENTAGE": "0"}
    backfilled = {"spanguard.backfilled": True}
    with (
        hop_to(tmp_path, checked) as hop,
        shipped("tail-sampling", tmp_path, hop, sink, **variables) as (collector, send),
    ):
        send(trace(one_call(call="c2")))
        hop.wait_until(lambda: hop.metric("spanguard_spans_forwarded_total") == 4)
        kept = send(lost())
        # Of a trace that the sampler has never seen, or has forgotten.
        old = tool(305, 500, "c3", attributes=backfilled, parent_span_id=new_id(8))
        kept += send(trace(old))
        collector.wait_until(lambda: arrived(sink) >= kept)
    assert arrived(sink) == kept
