"""What the running hop accepts and answers, on each transport."""

import gzip
import json
import os
import subprocess
from pathlib import Path

import grpc
import pytest
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from spanguard.otlp.signals import LOGS, METRICS, SIGNALS, TRACES
from tests.support import wire
from tests.support.collector import Collector
from tests.support.processes import Hop, OtlpPorts, http
from tests.support.rig import marks
from tests.support.senders import JSON, TRANSPORTS, Http2, call, plain_spans, post, send
from tests.support.shapes import agent, call_id, chat, key_values, one_call, request, span, trace
from tests.support.sink import PROTOBUF, Sink
from tests.support.traffic import to_json
from tests.support.wire import envelope, sized

transports = pytest.mark.parametrize("transport", TRANSPORTS)


@pytest.fixture(scope="module")
def sink():
    with Sink() as running:
        yield running


@pytest.fixture(scope="module")
def hop(tmp_path_factory, sink):
    flags = ("--forward", sink.url("http/protobuf"), "--settle", "100ms", "--grace", "1s")
    with Hop(tmp_path_factory.mktemp("hop"), *flags) as running:
        yield running


@pytest.fixture(autouse=True)
def empty_sink(hop, sink):
    hop.wait_until(lambda: not hop.metric("spanguard_spans_held"), what="an idle hop")
    sink.requests.clear()


def arrived(hop, sink, count):
    hop.wait_until(lambda: len(sink.spans()) >= count, what=f"{count} spans")
    return sink.spans()


@pytest.mark.parametrize(
    ("content_type", "body", "answer"),
    [
        (PROTOBUF, b"", b""),
        ("Application/X-Protobuf; a=b", envelope(), b""),
        ("application/json; charset=utf-8", b"{}", b"{}"),
    ],
)
@pytest.mark.parametrize("signal", SIGNALS)
def test_an_empty_request_succeeds_in_its_own_encoding(hop, signal, content_type, body, answer):
    response = post(hop, body, {"content-type": content_type}, signal)
    assert (response.status_code, response.content) == (200, answer)
    assert response.headers["content-type"] == content_type.partition(";")[0].lower()
    assert call(hop, b"", signal=signal) == b""


@pytest.mark.parametrize("content_type", [PROTOBUF, "application/json"])
@pytest.mark.parametrize(
    ("method", "path", "headers", "status"),
    [
        ("POST", "/v1/traces", {}, 400),
        ("POST", "/v1/traces/", {}, 400),
        ("POST", "/v1/traces", {"content-encoding": "gzip"}, 400),
        ("POST", "/v1/traces", {"content-encoding": "br"}, 415),
        ("POST", "/v1/traces", {"x-scope-orgid": "x" * 257}, 400),
        ("POST", "/", {}, 404),
        ("POST", "/v1development/profiles", {}, 404),
        ("GET", "/v1/traces", {}, 405),
        ("OPTIONS", "/v1/traces", {"origin": "https://example.com"}, 405),
    ],
)
def test_an_error_is_a_status_and_never_a_redirect(
    hop, content_type, method, path, headers, status
):
    headers = headers | {"content-type": content_type}
    response = http.request(method, hop.url("http") + path, content=b"\xff", headers=headers)
    assert (response.status_code, response.headers["content-type"]) == (status, content_type)
    is_json = content_type != PROTOBUF
    found = Status(**response.json()) if is_json else Status.FromString(response.content)
    assert found.code
    assert found.message
    assert "access-control-allow-origin" not in response.headers


@pytest.mark.parametrize("content_type", ["", "text/plain"])
def test_another_content_type_is_unsupported(hop, content_type):
    assert post(hop, b"{}", {"content-type": content_type}).status_code == 415


def test_bad_bytes_over_grpc_are_an_invalid_argument(hop):
    with pytest.raises(grpc.RpcError) as raised:
        call(hop, b"\xff")
    assert raised.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_a_streamed_body_with_a_trailing_slash_is_accepted(hop, sink):
    body = gzip.compress(plain_spans("streamed"))
    response = post(hop, iter((body[:9], body[9:])), {"content-encoding": "gzip"}, "traces/")
    assert response.status_code == 200
    assert [found.name for found in arrived(hop, sink, 1)] == ["streamed"]


@pytest.mark.parametrize("transport", [*TRANSPORTS, "http/json"])
def test_a_malformed_span_is_rejected_alone(hop, sink, transport):
    before = hop.metric("spanguard_spans_invalid_total")
    body = request(trace(span("good", 0, 1), span("bad", 0, 2, span_id=b"short")))
    if transport == "http/json":
        partial = post(hop, to_json(TRACES.request.FromString(body)), JSON).json()["partialSuccess"]
        rejected, why = int(partial["rejectedSpans"]), partial["errorMessage"]
    else:
        partial = ExportTraceServiceResponse.FromString(send(hop, transport, body)).partial_success
        rejected, why = partial.rejected_spans, partial.error_message
    assert (rejected, hop.metric("spanguard_spans_invalid_total") - before) == (1, 1)
    assert "not 8 bytes" in why
    assert [found.name for found in arrived(hop, sink, 1)] == ["good"]


@pytest.mark.parametrize("transport", [*TRANSPORTS, "http/json"])
def test_invalid_text_is_repaired_and_counted(hop, sink, transport):
    before = hop.metric("spanguard_spans_repaired_total")
    body = request(trace(span("good", 0, 1), span("cut ~", 0, 2)))
    if transport == "http/json":
        written = to_json(TRACES.request.FromString(body)).replace(b"cut ~", rb"cut \ud83d")
        assert post(hop, written, JSON).json() == {}
    else:
        assert send(hop, transport, body.replace(b"cut ~", b"cut \xf0")) == b""
    assert [found.name for found in arrived(hop, sink, 2)] == ["good", "cut \ufffd"]
    assert hop.metric("spanguard_spans_repaired_total") - before == 1


@transports
def test_the_retired_field_and_unknown_fields_arrive(hop, sink, transport):
    (sent,) = trace(span("old", 0, 1))
    raw = sent.span.SerializeToString() + wire.encode([(77, wire.SIZED, b"new")])
    send(hop, transport, envelope(raw, field=1000))
    arrived(hop, sink, 1)
    assert [received.body for received in sink.requests] == [envelope(raw)]


@transports
@pytest.mark.parametrize(("signal", "field"), [(LOGS, 3), (METRICS, 1)], ids=["logs", "metrics"])
def test_logs_and_metrics_are_relayed_unchanged(hop, sink, transport, signal, field):
    body = envelope(sized(77, b"new") + sized(field, b"text")) + sized(78, b"new")
    assert send(hop, transport, body, {"x-scope-orgid": "red"}, signal.name) == b""
    (found,) = hop.wait_until(lambda: sink.requests, what="the relay")
    assert (found.signal, found.body, found.headers["x-scope-orgid"]) == (signal.name, body, "red")


@transports
def test_messages_in_log_records_are_evidence(hop, sink, transport):
    silent = [chat(5, 300, calls=["c1"], content=False), chat(505, 895, content=False)]
    spans = trace(agent(0, 900, *silent))
    logs = LOGS.request()
    records = logs.resource_logs.add().scope_logs.add().log_records
    for sent, spoken in zip(spans, one_call(spanned=False).children, strict=False):
        records.add(
            trace_id=sent.span.trace_id,
            span_id=sent.span.span_id,
            event_name="gen_ai.client.inference.operation.details",
            attributes=key_values(spoken.attributes),
        )
    send(hop, transport, logs.SerializeToString(), signal="logs")
    send(hop, transport, request(spans))
    found = [marks(found).get("spanguard.lost_call_ids") for found in arrived(hop, sink, 3)]
    assert found == [None, None, [call_id("c1")]]


def test_every_encoding_that_the_collector_sends_is_read(tmp_path, hop, sink):
    encodings = ("none", "gzip", "zlib", "deflate", "zstd", "snappy", "x-snappy-framed", "lz4")
    ways = [("otlp_grpc", name, None) for name in encodings[:2]]
    ways += [("otlp_http", name, form) for name in encodings for form in ("proto", "json")]
    exporters = {}
    for kind, compression, form in ways:
        name = f"{kind}/{compression}-{form}"
        exporters[name] = {
            "endpoint": hop.url("http" if form else "grpc"),
            "tls": {"insecure": True},
            "compression": compression,
            "headers": {"X-Scope-OrgID": name},
        } | ({"encoding": form} if form else {})
    ports = OtlpPorts()
    config = {
        "receivers": {"otlp": {"protocols": {"http": {"endpoint": ports.http_address}}}},
        "exporters": exporters,
        "service": {"pipelines": {"traces": {"receivers": ["otlp"], "exporters": list(exporters)}}},
    }
    # The Collector writes a status even where it read none.
    shapes = [span("né", 0, 1, attributes={"pad": "x" * 100_000}, status={}) for _ in range(3)]
    body = request(trace(*shapes))
    with Collector(tmp_path, config):
        send(ports, "http", body)
        arrived(hop, sink, 3 * len(ways))
    by_way = {received.headers["x-scope-orgid"]: received.message() for received in sink.requests}
    assert by_way == dict.fromkeys(exporters, TRACES.request.FromString(body))


def test_keepalive_pings_never_end_a_connection(hop):
    with Http2(hop) as connection:
        for _ in range(20):
            connection.ping()
        stream = connection.begin_export(2)
        for _ in range(20):
            connection.ping()
        connection.frames.send_data(stream, b"\x00", end_stream=True)
        assert connection.status() == 0


def test_overload_is_retryable_for_every_sender(tmp_path):
    with Hop(tmp_path, "--max-tenants", "1") as full:
        send(full, "http", plain_spans("first"), {"x-scope-orgid": "red"})
        response = post(full, plain_spans("second"), {"x-scope-orgid": "blue"})
        with pytest.raises(grpc.RpcError) as raised:
            call(full, plain_spans("second"), {"x-scope-orgid": "blue"})
        assert full.metric("spanguard_requests_refused_total", reason="tenants") == 2
    assert (response.status_code, response.headers["retry-after"]) == (503, "1")
    assert raised.value.code() == grpc.StatusCode.UNAVAILABLE
    trailers, detail = dict(raised.value.trailing_metadata()), RetryInfo()
    assert Status.FromString(trailers["grpc-status-details-bin"]).details[0].Unpack(detail)
    assert detail == RetryInfo.FromString(trailers["google.rpc.retryinfo-bin"])
    assert detail.retry_delay.seconds == 1


@pytest.mark.parametrize("flag", ["--grpc-listen", "--http-listen"])
def test_a_second_hop_cannot_share_a_port(tmp_path, hop, flag):
    second = Hop(tmp_path, flag, hop.grpc_address if "grpc" in flag else hop.http_address)
    ended = subprocess.run(second.command, env=second.env, capture_output=True, timeout=60)
    assert ended.returncode == 2
    assert f"already in use; choose another with {flag}" in ended.stderr.decode()


@pytest.mark.skipif("OTLP_EXAMPLES" not in os.environ, reason="OTLP_EXAMPLES names no folder")
def test_the_protocols_own_examples_are_accepted(hop, sink):
    """The folder is `examples` in the opentelemetry-proto repository."""
    files = sorted(Path(os.environ["OTLP_EXAMPLES"]).glob("*.json"))
    assert files
    for file in files:
        (key,) = json.loads(file.read_bytes())
        signal = {"resourceSpans": "traces", "resourceLogs": "logs"}.get(key, "metrics")
        sink.requests.clear()
        assert post(hop, file.read_bytes(), JSON, signal).json() == {}
        (found,) = hop.wait_until(lambda: sink.requests, what=file.name)
        assert (found.signal, found.message().ByteSize() > 100) == (signal, True)
