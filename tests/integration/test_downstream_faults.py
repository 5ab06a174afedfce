"""Firewalls, proxies, thin links and backends that take only traces, on default settings."""

import asyncio
import socket
import ssl
import subprocess

import pytest

from spanguard.export import tls
from spanguard.export.outcome import Answer
from tests.integration.test_delivery import answered_with, attempt, forwarding, names, transports
from tests.support.processes import LOOPBACK, Hop, free_port, http
from tests.support.proxy import Relay
from tests.support.senders import TRANSPORTS, plain_spans, post, send
from tests.support.shapes import EPOCH, call_id, one_call, request, span, trace
from tests.support.sink import PROTOBUF, Sink
from tests.support.wire import envelope, sized


@pytest.mark.parametrize(
    ("body", "media_type"),
    [
        (b"<!-- portal --><html>", "text/html"),
        (b"\xef\xbb\xbf<!DOCTYPE html>", "text/html"),
        (b'<meta http-equiv="refresh">', "text/html"),
        (b"Please sign in", "text/html"),
        ("<html>".encode("utf-16"), "application/xhtml+xml"),
        (b" <script>login()</script>", "application/octet-stream"),
        (b"<!-- portal --><html>", PROTOBUF),
    ],
)
def test_a_web_page_is_no_answer(body, media_type):
    outcome = asyncio.run(answered_with({"body": body, "content_type": media_type}))
    assert outcome.answer is Answer.BLOCKED


@pytest.mark.parametrize(
    ("body", "media_type"),
    [(b"OK", "text/plain"), (b'{"a":"<"}', "application/json"), (b"", "text/html")],
)
def test_a_backend_may_answer_loosely(body, media_type):
    outcome = asyncio.run(answered_with({"body": body, "content_type": media_type}))
    assert outcome.answer is Answer.DELIVERED


@transports
def test_a_firewall_costs_only_the_spans_that_it_blocks(tmp_path, sink, transport):
    sink.fail(403, only=lambda received: b"<script>" in received.body)
    with forwarding(tmp_path, sink, transport) as hop:
        for _ in range(36):
            send(hop, transport, plain_spans("fine", 495, 1000) + plain_spans("<script>", 5, 1000))
        hop.wait_until(lambda: not hop.metric("spanguard_spans_held"), 45, "an answer for each")
        assert names(sink) == ["fine"] * 36 * 495
        assert hop.metric("spanguard_set_aside_items") == 180


@transports
def test_a_proxy_that_times_out_on_large_batches_gets_smaller_ones(tmp_path, sink, transport):
    sink.fail(504, only=lambda received: len(received.body) > 300_000)
    with forwarding(tmp_path, sink, transport) as hop:
        send(hop, transport, plain_spans("fine", 300, 10_000))
        hop.wait_until(lambda: not hop.metric("spanguard_spans_held"), 45, "delivery")
    assert names(sink) == ["fine"] * 300


@transports
def test_logs_that_the_backend_lacks_touch_neither_traces_nor_verdicts(tmp_path, sink, transport):
    sink.fail(404, only=lambda received: received.signal != "traces")
    with forwarding(tmp_path, sink, transport, "--disk-limit", "32MiB", "--grace", "1s") as hop:
        for number in range(1, 61):
            send(hop, transport, envelope(sized(3, b"gen_ai." + bytes(200_000))), signal="logs")
            hop.wait_until(lambda: hop.metric("spanguard_set_aside_items"))
            if number % 20 == 0:
                hop.wait_until(
                    lambda n=number: hop.metric("spanguard_relayed_total", state="dropped") >= n - 8
                )
        send(hop, transport, request(trace(one_call(spanned=False))))
        hop.wait_until(lambda: hop.metric("spanguard_runs_total", verdict="violated"))
        hop.wait_until(lambda: len(sink.spans()) == 3)
        assert hop.metric("spanguard_requests_refused_total") == 0
        assert hop.metric("spanguard_backlog_bytes") == 0
        assert hop.output().count("--forward-logs") == hop.output().count("WARNING") == 1
        sink.recover()
        assert http.post(f"{hop.admin_url}/api/rejected/resend").json()["queued"] == 8
        hop.wait_until(lambda: hop.metric("spanguard_relayed_total", state="forwarded") == 8)


def test_logs_go_where_their_variable_says_beside_forward(tmp_path, sink):
    with Sink() as logs:
        env = {"OTEL_EXPORTER_OTLP_LOGS_ENDPOINT": f"{logs.url('http')}/v1/logs"}
        with forwarding(tmp_path, sink, "grpc", env=env) as hop:
            send(hop, "grpc", envelope(sized(3, b"INFO")), signal="logs")
            send(hop, "grpc", plain_spans("one"))
        assert [[r.signal for r in to.requests] for to in (sink, logs)] == [["traces"], ["logs"]]


@transports
def test_projects_stay_apart_and_a_credential_stays_in_the_spool(tmp_path, sink, transport):
    flags = "--pass-headers", "Authorization", "--grace", "1s", "--log-level", "debug"
    sink.fail(503, times=2)
    with forwarding(tmp_path, sink, transport, *flags) as hop:
        for intake, project in zip(TRANSPORTS, ("red", "blue"), strict=True):
            headers = {"x-project-name": project, "authorization": f"Basic s3cret-{project}"}
            run = one_call(spanned=False, call=f"{project[0]}1")
            for shape in (run, *run.children):
                shape.service = project
            send(hop, intake, request(trace(run)), headers)
        hop.wait_until(lambda: len(sink.spans()) == 6)
        hop.restart()
        times = {"start_unix_nano": EPOCH + 310 * 10**6, "end_unix_nano": EPOCH + 490 * 10**6}
        rows = [{"call_id": call_id(short), **times} for short in ("r1", "b1")]
        http.post(f"{hop.admin_url}/api/backfill", json={"rows": rows}).raise_for_status()
        hop.wait_until(lambda: len(sink.spans()) == 8)
        shown = hop.get("/metrics").text + hop.get("/api/findings").text
    assert "s3cret" not in shown + hop.log.read_text()
    holders = {path.name for path in hop.data_dir.iterdir() if b"s3cret" in path.read_bytes()}
    assert holders == {"spool.db"}
    for received in sink.requests:
        for group in received.message().resource_spans:
            project = group.resource.attributes[0].value.string_value
            passed = received.headers["x-project-name"], received.headers["authorization"]
            assert passed == (project, f"Basic s3cret-{project}")


def test_a_project_name_need_not_be_ascii_and_a_credential_does_not_pass_unasked(tmp_path, sink):
    with forwarding(tmp_path, sink, "http/protobuf") as hop:
        headers = {"Langsmith-Project": "café".encode(), "authorization": "Basic s3cret"}
        post(hop, plain_spans("one"), headers).raise_for_status()
    (received,) = sink.requests
    assert (received.headers["langsmith-project"], received.headers.get("authorization")) == (
        "café",
        None,
    )


def test_a_black_holed_connection_is_replaced(tmp_path, sink):
    env = {"OTEL_EXPORTER_OTLP_TIMEOUT": "1000", "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}
    with (
        Relay(sink.grpc_port) as relay,
        Hop(
            tmp_path, "--forward", f"http://{LOOPBACK}:{relay.port}", "--settle", "0", env=env
        ) as hop,
    ):
        send(hop, "grpc", plain_spans("before"))
        hop.wait_until(lambda: hop.metric("spanguard_spans_forwarded_total"))
        relay.black_hole()
        send(hop, "grpc", plain_spans("after"))
        hop.wait_until(lambda: len(sink.spans()) == 2, 30, "a new connection")
    assert relay.connections == 2


@transports
def test_the_log_says_why_a_connection_failed(transport):
    outcome = asyncio.run(attempt(f"http://{LOOPBACK}:{free_port()}", transport))
    assert "Connection refused" in outcome.status


@transports
def test_a_private_ca_from_plain_openssl_is_trusted_and_an_unknown_one_is_named(
    tmp_path, transport
):
    def openssl(*arguments):
        subprocess.run(["openssl", *arguments], cwd=tmp_path, check=True, capture_output=True)

    new_key = "req", "-newkey", "rsa:2048", "-nodes"
    openssl(*new_key, "-x509", "-keyout", "ca.key", "-out", "ca.pem", "-subj", "/CN=ca")
    names = "-subj", "/CN=hop", "-addext", f"subjectAltName=IP:{LOOPBACK}"
    openssl(*new_key, "-keyout", "hop.key", "-out", "hop.csr", *names)
    signer = "-CA", "ca.pem", "-CAkey", "ca.key", "-copy_extensions", "copy"
    openssl("x509", "-req", "-in", "hop.csr", "-out", "hop.pem", *signer)
    ca = str(tmp_path / "ca.pem")
    downstream = Hop(
        tmp_path, "--tls-cert", tmp_path / "hop.pem", "--tls-key", tmp_path / "hop.key"
    )
    downstream._ready = lambda: "is ready" in downstream.output()
    with downstream:
        url = downstream.url(transport).replace("http:", "https:")
        assert "certificate" in asyncio.run(attempt(url, transport)).status.lower()
        assert asyncio.run(attempt(url, transport, forward_ca=ca)).answer is Answer.DELIVERED


def test_a_named_ca_is_not_held_to_the_strict_profile_of_newer_pythons(tmp_path, monkeypatch):
    strict = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    strict.verify_flags |= ssl.VERIFY_X509_STRICT
    monkeypatch.setattr(ssl, "create_default_context", lambda *_, **__: strict)
    made = tls.context(server=False, ca="ca.pem", cert="", key="", settings="--forward")
    assert (made.verify_flags & ssl.VERIFY_X509_STRICT, made.verify_mode) == (0, ssl.CERT_REQUIRED)


def test_an_address_without_a_host_listens_on_both_families(tmp_path):
    hop = Hop(tmp_path)
    hop.command = [part.removeprefix(LOOPBACK) for part in hop.command]
    with hop:
        for host in (LOOPBACK, "::1"):
            for port in (hop.grpc_port, hop.http_port, hop.admin_port):
                socket.create_connection((host, port)).close()
        assert http.get(f"http://[::1]:{hop.admin_port}/readyz").text == "ready\n"


def test_a_hop_whose_disk_is_full_is_not_ready_until_the_backlog_leaves(tmp_path, sink):
    sink.fail(503)
    with forwarding(tmp_path, sink, "grpc", "--disk-limit", "16MiB") as hop:

        def refused():
            post(hop, request(trace(span("GET", 0, 1, attributes={"pad": "x" * 300_000}))))
            return hop.get("/readyz").status_code == 503

        hop.wait_until(refused, 60, "the disk to fill")
        assert hop.get("/healthz").status_code == 200
        sink.recover()
        hop.wait_until(hop.is_ready, 60, "room")
