"""Large, oversize and slow requests, and observe mode, which never pushes back.

These tests also guard the hop's use of library internals. Those of oversize and cancelled gRPC
calls fail if grpcio changes its debug message, and those of slow HTTP clients if uvicorn changes
its protocol class.
"""

import gzip
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import pytest

from spanguard.otlp.signals import TRACES
from tests.support.processes import LOOPBACK, Hop
from tests.support.senders import JSON, TRANSPORTS, Http2, call, plain_spans, post, send
from tests.support.shapes import one_call, request, trace
from tests.support.sink import CountingSink
from tests.support.traffic import to_json
from tests.support.wire import envelope, sized

MIB = 2**20
HEAD = b"POST /v1/traces HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/x-protobuf\r\n"
QUICK = ("--settle", "100ms", "--grace", "1s")


@pytest.fixture(scope="module")
def hop(tmp_path_factory):
    flags = ("--client-timeout", "1s", "--max-request-size", "1MiB")
    with Hop(tmp_path_factory.mktemp("hop"), *flags) as running:
        yield running


def refused(hop, reason):
    return hop.metric("spanguard_requests_refused_total", reason=reason)


def until_closed(hop, *pieces):
    """Send each piece once the one before is answered. Return all that the hop says."""
    with socket.create_connection((LOOPBACK, hop.http_port), timeout=15) as connection:
        said = b""
        for piece in pieces:
            connection.sendall(piece)
            said += connection.recv(65536)
        return said + connection.makefile("rb").read()


def accepted(hop, transport, body):
    try:
        if transport == "http/json":
            post(hop, body, JSON).raise_for_status()
        else:
            send(hop, transport, body)
    except grpc.RpcError as error:
        if error.code() != grpc.StatusCode.UNAVAILABLE:
            raise
    except httpx.HTTPStatusError as error:
        if error.response.status_code != 503:
            raise
    else:
        return True


def test_requests_of_20_mib_pass_alone_and_together_within_the_memory_limit(tmp_path):
    ways = [*TRANSPORTS, "http/json"]
    bodies = [plain_spans("large", 2100, size=10_000) for _ in range(9)]
    assert len(bodies[0]) > 20 * MIB
    bodies[2::3] = [to_json(TRACES.request.FromString(body)) for body in bodies[2::3]]
    work = list(zip(ways * 3, bodies, strict=True))
    with CountingSink(tmp_path) as sink:
        flags = ("--forward", sink.url("grpc"), "--forward-protocol", "grpc")
        with Hop(tmp_path, *flags, "--memory-limit", "512MiB") as hop:
            assert [accepted(hop, *one) for one in work[:3]] == [True] * 3
            with ThreadPoolExecutor(6) as pool:
                list(pool.map(lambda w: hop.wait_until(lambda: accepted(hop, *w), 90), work[3:]))
            hop.wait_until(lambda: sink.counts().spans == 9 * 2100, 90, "every span")
            assert hop.peak_rss() < 512 * MIB


def test_an_oversize_request_is_refused_before_its_body_and_counted(hop):
    before = refused(hop, "too_large")
    assert until_closed(hop, HEAD + b"Content-Length: 2000000\r\n\r\n", b"x").startswith(
        b"HTTP/1.1 413"
    )
    with Http2(hop) as connection:
        connection.begin_export(2 * MIB)
        assert connection.status() == grpc.StatusCode.RESOURCE_EXHAUSTED.value[0]
    hop.wait_until(lambda: refused(hop, "too_large") == before + 2, what="both refusals")


def test_the_limit_holds_without_a_length_and_after_decompression(hop):
    before, bomb = refused(hop, "too_large"), bytes(64 * MIB)
    assert post(hop, iter([bytes(MIB), b"x"])).status_code == 413
    assert post(hop, gzip.compress(bomb), {"content-encoding": "gzip"}).status_code == 413
    with pytest.raises(grpc.RpcError) as raised:
        call(hop, bomb, compression=grpc.Compression.Gzip)
    assert raised.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    hop.wait_until(lambda: refused(hop, "too_large") == before + 3, what="three refusals")


@pytest.mark.parametrize(
    ("pieces", "answer"),
    [
        ([], b""),
        ([HEAD], b""),
        ([HEAD + b"X: " + b"x" * 66_000], b"HTTP/1.1 400"),
        ([HEAD + b"Content-Length: 9\r\n\r\nhalf"], b"HTTP/1.1 503"),
        ([HEAD + b"Content-Length: 0\r\n\r\n", b"\r\n"], b"HTTP/1.1 200"),
    ],
    ids=["silence", "slow headers", "endless headers", "slow body", "blank lines"],
)
def test_a_slow_http_client_is_disconnected(hop, pieces, answer):
    assert until_closed(hop, *pieces)[:12] == answer


def test_header_limits_apply_to_each_request_and_not_to_an_idle_connection(hop):
    with socket.create_connection((LOOPBACK, hop.http_port), timeout=15) as connection:
        connection.sendall(HEAD + b"Content-Length: 0\r\n\r\n")
        assert connection.recv(65536).startswith(b"HTTP/1.1 200")
        # Longer than --client-timeout.
        time.sleep(1.3)
        connection.sendall(HEAD + b"X: " + b"x" * 66_000)
        assert connection.recv(65536).startswith(b"HTTP/1.1 400")


def test_stalled_grpc_senders_time_out_and_hold_up_nobody(hop):
    with Http2(hop) as connection:
        for _ in range(3):
            connection.begin_export(1000)
        connection.ping()
        assert call(hop, plain_spans("prompt")) == b""
        assert connection.status() == grpc.StatusCode.UNAVAILABLE.value[0]


def test_cancelled_calls_and_refusals_that_held_no_evidence_hold_back_no_finding(tmp_path):
    with Hop(tmp_path, *QUICK, "--max-request-size", "1MiB", "--max-tenants", "1") as hop:
        with Http2(hop) as connection:
            for end in (connection.frames.reset_stream, connection.frames.end_stream, int):
                stream = connection.begin_export(1000)
                connection.ping()
                end(stream)
                connection.ping()
        assert post(hop, bytes(2 * MIB), signal="metrics").status_code == 413
        send(hop, "grpc", request(trace(one_call(spanned=False))))
        plain_log = envelope(sized(3, b"INFO"))
        assert post(hop, plain_log, {"x-scope-orgid": "second"}, "logs").status_code == 503
        hop.wait_until(lambda: hop.metric("spanguard_runs_total"), what="a verdict")
        assert hop.metric("spanguard_findings_total", kind="tool_span_lost") == 1
        assert refused(hop, "too_large") == 1

        # An oversize trace request may have held the missing span.
        with pytest.raises(grpc.RpcError):
            call(hop, bytes(2 * MIB))
        send(hop, "grpc", request(trace(one_call(spanned=False))))
        hop.wait_until(lambda: hop.metric("spanguard_runs_total") == 2, what="a second verdict")
        assert hop.metric("spanguard_runs_total", verdict="inconclusive") == 1


def test_observe_mode_judges_keeps_nothing_and_never_pushes_back(tmp_path, sink):
    flags = ("--mode", "observe", "--forward", sink.url("http"), "--max-tenants", "1")
    with Hop(tmp_path, *QUICK, *flags) as hop:
        for transport in TRANSPORTS:
            send(hop, transport, request(trace(one_call(spanned=False))))
            send(hop, transport, envelope(sized(3, b"A private question")), signal="logs")
        hop.wait_until(lambda: hop.metric("spanguard_spans_dropped_total") == 6, what="the spans")
        assert hop.metric("spanguard_findings_total", kind="tool_span_lost") == 2
        for transport in TRANSPORTS:
            assert send(hop, transport, plain_spans("over"), {"x-scope-orgid": "second"}) == b""
        flow = [hop.metric(f"spanguard_spans_{n}") for n in ("received_total", "forwarded_total")]
        flow += [hop.metric("spanguard_spans_held"), refused(hop, "tenants")]
        assert flow == [6, 0, 0, 2]
        assert hop.metric("spanguard_spans_dropped_total", reason="observe") == 6
        assert hop.metric("spanguard_relayed_total", signal="logs", state="dropped") == 2
        files = [path for path in hop.data_dir.rglob("*") if path.is_file()]
        assert not [path for path in files if b"A private question" in path.read_bytes()]
    assert sink.requests == []
