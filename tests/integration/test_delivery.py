"""Delivery to a downstream that refuses, throttles, redirects or rejects."""

import asyncio
import json
import subprocess
import time
from email.utils import formatdate

import pytest
from aiohttp import web

from spanguard import __version__
from spanguard.export.dispatcher import sender_for
from spanguard.export.endpoint import endpoint_for
from spanguard.export.outcome import Answer
from spanguard.otlp.signals import TRACES
from spanguard.otlp.tenants import NO_TENANT
from spanguard.settings.load import load
from tests.support import wire
from tests.support.collector import Collector
from tests.support.processes import LOOPBACK, Hop, OtlpPorts, free_port
from tests.support.senders import TRANSPORTS, plain_spans, send
from tests.support.shapes import span, trace
from tests.support.sink import PROTOBUF, Sink
from tests.support.wire import envelope, sized

transports = pytest.mark.parametrize("transport", TRANSPORTS)


def forwarding(directory, to, transport, *flags, **options):
    forward = ("--forward", to.url(transport), "--forward-protocol", transport)
    return Hop(directory, *forward, "--settle", "100ms", *flags, **options)


def resend(hop, *flags, **variables):
    command = [hop.command[0], "resend", *flags]
    return subprocess.run(command, env=hop.env | variables, capture_output=True, text=True)


def names(sink):
    return sorted(found.name for found in sink.spans())


async def attempt(url, transport, **flags):
    sender = sender_for(
        endpoint_for(TRACES, load({"forward": url, "forward_protocol": transport} | flags, {}), {})
    )
    try:
        return await sender.send(TRACES, NO_TENANT, plain_spans("one"))
    finally:
        await sender.close()


@transports
def test_each_refusal_has_its_meaning(sink, transport):
    expected = {400: Answer.REJECTED, 403: Answer.BLOCKED, 404: Answer.UNSUPPORTED}
    expected |= {500: Answer.FAULT} | dict.fromkeys((401, 429, 502, 503, 504), Answer.LATER)
    for status, answer in expected.items():
        sink.fail(status, retry_after=7)
        outcome = asyncio.run(attempt(sink.url(transport), transport))
        assert (status, outcome.answer, outcome.retry_after) == (status, answer, 7)
    sink.stop()
    assert asyncio.run(attempt(sink.url(transport), transport)).answer is Answer.LATER


def test_resource_exhausted_without_a_hint_may_be_a_quota(sink):
    sink.fail(429)
    assert asyncio.run(attempt(sink.url("grpc"), "grpc")).try_smaller


@pytest.mark.parametrize(
    ("response", "answer", "refused"),
    [
        ({"status": 204}, Answer.DELIVERED, 0),
        ({"body": sized(1, b"\x08\x01"), "content_type": PROTOBUF}, Answer.DELIVERED, 1),
        ({"text": "<!DOCTYPE html>Sign in"}, Answer.BLOCKED, 0),
        *(({"status": s, "headers": {"location": "/moved"}}, Answer.LATER, 0) for s in (302, 308)),
        ({"status": 413}, Answer.TOO_LARGE, 0),
        ({"status": 503, "headers": {"retry-after": "soon"}}, Answer.LATER, 0),
    ],
)
def test_other_http_answers(response, answer, refused):
    outcome = asyncio.run(answered_with(response))
    assert (outcome.answer, outcome.refused_items, outcome.retry_after) == (answer, refused, 0)


def test_retry_after_may_be_a_date():
    headers = {"retry-after": formatdate(time.time() + 200, usegmt=True)}
    assert 100 < asyncio.run(answered_with({"status": 429, "headers": headers})).retry_after <= 200


async def answered_with(response):
    async def handle(request):
        return web.Response(**response) if request.path == "/v1/traces" else web.Response()

    runner, port = web.ServerRunner(web.Server(handle)), free_port()
    await runner.setup()
    try:
        await web.TCPSite(runner, LOOPBACK, port).start()
        return await attempt(f"http://{LOOPBACK}:{port}", "http/protobuf")
    finally:
        await runner.cleanup()


@transports
def test_tenants_and_the_standard_variables_survive_refusals_and_a_crash(tmp_path, sink, transport):
    dead_end = f"http://{LOOPBACK}:{free_port()}"
    variables = {"ENDPOINT": sink.url(transport), "PROTOCOL": transport, "COMPRESSION": "gzip"}
    variables["HEADERS"] = "Authorization=Basic%20a+b=="
    env = {f"OTEL_EXPORTER_OTLP_{name}": value for name, value in variables.items()}
    env |= {"http_proxy": dead_end, "HTTP_PROXY": dead_end, "no_proxy": "", "NO_PROXY": ""}
    sink.fail(401)
    with Hop(tmp_path, "--settle", "100ms", "--tenant-headers", "X-Org,X-Team", env=env) as hop:
        for intake, name in zip(TRANSPORTS, ("red", "blue"), strict=True):
            send(hop, intake, plain_spans(name), {"x-org": name, "x-team": "a,b", "x-other": "c"})
        hop.wait_until(lambda: len(sink.refused) >= 4, what="retries")
        hop.kill()
        sink.recover()
        hop.start()
        hop.wait_until(lambda: hop.metric("spanguard_spans_forwarded_total") == 2, what="delivery")
    assert names(sink) == ["blue", "red"]
    for received in sink.requests:
        headers = received.headers
        assert headers["x-org"].encode() in received.body
        assert (headers["x-team"], headers["authorization"]) == ("a,b", "Basic a+b==")
        assert headers["user-agent"].startswith(f"spanguard/{__version__}")
        assert (received.protocol, "x-other" in headers) == (transport, False)


@transports
def test_one_tenants_throttling_blocks_no_other(tmp_path, sink, transport):
    sink.fail(429, times=1, retry_after=120)
    with forwarding(tmp_path, sink, transport, "--drain-timeout", "0") as hop:
        send(hop, transport, plain_spans("red"), {"x-scope-orgid": "red"})
        hop.wait_until(lambda: sink.refused, what="the refusal")
        for name in ("red", "blue"):
            send(hop, transport, plain_spans(name), {"x-scope-orgid": name})
        hop.wait_until(lambda: hop.metric("spanguard_spans_forwarded_total"), what="delivery")
        assert (names(sink), hop.metric("spanguard_spans_held")) == (["blue"], 2)


@transports
def test_a_collector_gets_all_but_the_spans_that_it_will_never_take(tmp_path, sink, transport):
    ports = OtlpPorts()
    protocols = {
        "grpc": {"endpoint": ports.grpc_address, "max_recv_msg_size_mib": 1},
        "http": {"endpoint": ports.http_address, "max_request_body_size": 2**20},
    }
    config = {
        "receivers": {"otlp": {"protocols": protocols}},
        "exporters": {"otlp_http": {"endpoint": sink.url("http")}},
        "service": {"pipelines": {"traces": {"receivers": ["otlp"], "exporters": ["otlp_http"]}}},
    }
    # The hop does not look for a wrong wire type as deep as an event's name.
    wrong = sized(11, wire.encode([(2, wire.VARINT, 1)]))
    poison = envelope(trace(span("poison", 0, 1))[0].span.SerializeToString() + wrong)
    body = plain_spans("fine", 60, size=100_000) + poison + plain_spans("huge", size=1_500_000)
    with Collector(tmp_path, config), forwarding(tmp_path, ports, transport) as hop:
        send(hop, transport, body)
        hop.wait_until(lambda: not hop.metric("spanguard_spans_held"), 60, "an answer for each")
        hop.wait_until(lambda: len(sink.spans()) >= 60, what="the Collector's export")
        assert names(sink) == ["fine"] * 60
        assert hop.metric("spanguard_spans_dropped_total", reason="rejected") == 2
        assert hop.metric("spanguard_set_aside_items") == 2


def test_resend_queues_what_was_set_aside_once(tmp_path):
    token = {"SPANGUARD_ADMIN_TOKEN": "hunter2", "HTTP_PROXY": f"http://{LOOPBACK}:{free_port()}"}
    with Sink() as sink, forwarding(tmp_path, sink, "grpc", "--admin-token", "hunter2") as hop:
        url = ("--url", hop.admin_url)
        sink.fail(400)
        send(hop, "grpc", plain_spans("large", 5, size=600_000))
        hop.wait_until(lambda: hop.metric("spanguard_set_aside_items") == 5, what="the rejection")
        assert resend(hop, *url, **token).stdout.startswith("queued 5 ")
        hop.wait_until(lambda: hop.metric("spanguard_spans_dropped_total") == 10, what="another")

        sink.recover()
        for flags, variables, why in (
            (url, {}, "SPANGUARD_ADMIN_TOKEN must be set"),
            (("--url", hop.url("http")), {}, "is not a hop's admin listener"),
            (("--url", f"{LOOPBACK}:{free_port()}"), {}, "no answer from"),
        ):
            failed = resend(hop, *flags, **variables)
            assert (failed.returncode, why in failed.stderr) == (2, True)
        listen = {"SPANGUARD_ADMIN_LISTEN": f":{hop.admin_port}"}
        assert resend(hop, **token, **listen).stdout.startswith("queued 5 ")
        hop.wait_until(lambda: hop.metric("spanguard_spans_forwarded_total") == 5, what="delivery")
        assert resend(hop, *url, **token).stdout == "nothing is set aside\n"
        assert (names(sink), hop.metric("spanguard_spans_held")) == (["large"] * 5, 0)


def test_with_no_downstream_each_tenant_and_signal_gets_a_file(tmp_path):
    with Hop(tmp_path) as hop:
        send(hop, "grpc", plain_spans("mine"))
        send(hop, "grpc", plain_spans("theirs"), {"x-scope-orgid": "../red"})
        send(hop, "grpc", envelope(sized(3, b"INFO")), signal="logs")
    assert "go to JSON lines in" in hop.output()
    files = {path.name: json.loads(path.read_text()) for path in tmp_path.rglob("*.jsonl")}
    assert sorted(files) == ["logs.jsonl", "traces...%2Fred.jsonl", "traces.jsonl"]
    (written,) = files["traces.jsonl"]["resourceSpans"][0]["scopeSpans"][0]["spans"]
    assert (written["name"], len(bytes.fromhex(written["traceId"]))) == ("mine", 16)
