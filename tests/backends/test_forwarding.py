"""The hop in front of real backends that take only traces, with logs and metrics flowing."""

import pytest

from tests.support.backends import Jaeger, Phoenix
from tests.support.collector import Collector
from tests.support.processes import REPOSITORY, Hop, OtlpPorts
from tests.support.senders import TRANSPORTS, send
from tests.support.shapes import one_call, request, trace
from tests.support.wire import envelope, sized

QUICK = ("--settle", "200ms", "--grace", "1s")


@pytest.fixture(scope="module")
def phoenix(tmp_path_factory):
    with Phoenix(tmp_path_factory.mktemp("phoenix")) as running:
        yield running


def send_logs_and_metrics(to):
    send(to, "grpc", envelope(sized(3, b"INFO")), signal="logs")
    send(to, "grpc", envelope(sized(1, b"orders") + sized(5, sized(1, b""))), signal="metrics")


def assert_only_those_wait(hop):
    hop.wait_until(lambda: hop.metric("spanguard_set_aside_items") == 2, what="logs and metrics")
    hop.wait_until(lambda: not hop.metric("spanguard_spans_held"), what="delivery")
    assert hop.metric("spanguard_runs_total", verdict="violated") == 1
    assert hop.metric("spanguard_runs_total", verdict="ok") == 1
    assert hop.metric("spanguard_backlog_bytes") == hop.metric("spanguard_spans_dropped_total") == 0
    assert [hop.output().count(f"--forward-{name}") for name in ("logs", "metrics")] == [1, 1]


def inline(directory, front, hop):
    env = {
        "COLLECTOR_GRPC_LISTEN": front.grpc_address,
        "COLLECTOR_HTTP_LISTEN": front.http_address,
        "HOP_URL": hop.url("grpc"),
    }
    return Collector(directory / "front", REPOSITORY / "deploy/collector/inline.yaml", env=env)


@pytest.mark.parametrize("behind_a_collector", [False, True])
def test_phoenix_gets_each_run_in_its_senders_project(tmp_path, phoenix, behind_a_collector):
    runs = {
        f"whole-{behind_a_collector}": trace(one_call()),
        f"broken-{behind_a_collector}": trace(one_call(spanned=False, call="c2")),
    }
    front = OtlpPorts()
    with (
        Hop(tmp_path, "--forward", phoenix.url("http"), *QUICK) as hop,
        inline(tmp_path, front, hop),
    ):
        entry = front if behind_a_collector else hop
        send_logs_and_metrics(entry)
        for intake, (project, spans) in zip(TRANSPORTS, runs.items(), strict=True):
            send(entry, intake, request(spans), {"x-project-name": project})
        for project, spans in runs.items():
            hop.wait_until(lambda p=project, s=spans: len(phoenix.spans(p)) == len(s), 60, project)
            found = phoenix.spans(project)
            assert {s["context"]["span_id"] for s in found} == {s.span.span_id.hex() for s in spans}
            assert ("tool_span_lost" in str(found)) == project.startswith("broken")
        assert_only_those_wait(hop)


def test_phoenix_over_grpc(tmp_path, phoenix):
    flags = "--forward", phoenix.url("grpc"), "--forward-protocol", "grpc"
    with Hop(tmp_path, *flags, *QUICK) as hop:
        send_logs_and_metrics(hop)
        send(hop, "grpc", request(trace(one_call()) + trace(one_call(spanned=False, call="c2"))))
        hop.wait_until(lambda: len(phoenix.spans("default")) == 7, 60, "the spans")
        assert_only_those_wait(hop)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_jaeger_gets_every_span_through_a_collector_on_each_side(tmp_path, transport):
    front, back = OtlpPorts(), OtlpPorts()
    runs = trace(one_call()), trace(one_call(spanned=False, call="c2"))
    with Jaeger(tmp_path) as jaeger:
        protocols = {
            "grpc": {"endpoint": back.grpc_address},
            "http": {"endpoint": back.http_address},
        }
        config = {
            "receivers": {"otlp": {"protocols": protocols}},
            "exporters": {"zipkin": {"endpoint": jaeger.zipkin_url}},
            "service": {"pipelines": {"traces": {"receivers": ["otlp"], "exporters": ["zipkin"]}}},
        }
        flags = "--forward", back.url(transport), "--forward-protocol", transport
        with (
            Collector(tmp_path / "back", config),
            Hop(tmp_path, *flags, *QUICK) as hop,
            inline(tmp_path, front, hop),
        ):
            send_logs_and_metrics(front)
            send(front, transport, request(runs[0] + runs[1]))
            for spans in runs:
                trace_id = spans[0].span.trace_id
                hop.wait_until(lambda t=trace_id, s=spans: len(jaeger.spans(t)) == len(s))
                assert ("tool_span_lost" in str(jaeger.spans(trace_id))) == (spans is runs[1])
            assert_only_those_wait(hop)
