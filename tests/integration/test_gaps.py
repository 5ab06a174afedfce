"""Healthy runs whose spans a real sender drops because of the hop."""

import signal
import time

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import set_span_in_context

from tests.integration.test_collector_configs import arrived, shipped
from tests.support.processes import Hop
from tests.support.shapes import EPOCH, agent, chat, new_id, tool, trace

HELD_BACK = "spanguard_held_back_total"


def serious(hop):
    return sum(hop.metric("spanguard_findings_total", severity=s) for s in ("error", "warning"))


def healthy(start, end):
    """Times are the wall clock's."""
    start, end, call = start * 1000 - EPOCH / 1e6, end * 1000 - EPOCH / 1e6, new_id(12).hex()
    turns = (
        chat(start, start + 20, calls=[f"call_{call}"]),
        chat(end - 20, end, gets=[f"call_{call}"]),
    )
    return agent(start, end, *turns, tool(start + 25, start + 200, f"call_{call}"))


def test_a_clean_restart_while_a_stock_sdks_queue_overflows(tmp_path, sink, caplog):
    def play(number):
        for shape, run in runs:
            child = sorted(shape.children, key=lambda child: child.start)[number]
            with tracer.start_span(
                child.name, set_span_in_context(run), attributes=child.attributes
            ):
                time.sleep(0.001)

    def others(count):
        for _ in range(count):
            tracer.start_span("query").end()

    with Hop(tmp_path, "--forward", sink.url("http/protobuf"), "--grace", "6s") as hop:
        provider = TracerProvider(shutdown_on_exit=False)
        exporter = OTLPSpanExporter(hop.url("http/protobuf") + "/v1/traces")
        provider.add_span_processor(BatchSpanProcessor(exporter))
        tracer = provider.get_tracer("application")
        shapes = [healthy(0, 1) for _ in range(120)]
        runs = [(s, tracer.start_span(s.name, attributes=s.attributes)) for s in shapes]
        play(0)
        provider.force_flush()
        hop.terminate()
        others(600)
        play(1)
        others(3000)
        hop.start()
        play(2)
        for _, run in runs:
            run.end()
        provider.shutdown()
        assert "Queue full" in caplog.text
        hop.wait_until(lambda: hop.metric("spanguard_runs_total") == 120, 40)
        assert (serious(hop), hop.metric(HELD_BACK, cause="restart")) == (0, 120)
        assert "are held back (restart)" in hop.output()


def test_a_mirror_that_gives_up_on_a_stalled_hop(tmp_path, sink):
    with (
        Hop(tmp_path, "--mode", "observe", "--grace", "6s") as hop,
        shipped("mirror", tmp_path, hop, sink) as (collector, send),
    ):
        start = time.time()
        runs = [trace(healthy(start, start + 4)) for _ in range(10)]
        sent = send([run[0] for run in runs])
        hop.wait_until(lambda: hop.metric("spanguard_spans_received_total") == 10)
        hop.send_signal(signal.SIGSTOP)
        try:
            sent += send([run[1] for run in runs])
            collector.wait_until(lambda: "Dropping data" in collector.output())
            time.sleep(max(0, start + 4 - time.time()))
        finally:
            hop.send_signal(signal.SIGCONT)
        sent += send([sent for run in runs for sent in run[2:]])
        hop.wait_until(lambda: hop.metric("spanguard_runs_total") == 10, 40)
        assert (arrived(sink), serious(hop)) == (sent, 0)
        assert hop.metric("spanguard_runs_total", verdict="ok") + hop.metric(HELD_BACK) == 10
