"""TLS, tokens, the admin listener's guards, and what stays out of logs."""

import asyncio
import ssl
import subprocess
from types import SimpleNamespace

import grpc
import httpx
import pytest
import trustme
from starlette.responses import PlainTextResponse

from spanguard.server.admin.access import MAX_BODY, Access
from spanguard.settings.load import load
from tests.support.collector import Collector
from tests.support.processes import LOOPBACK, Hop, OtlpPorts, http
from tests.support.senders import JSON, TRANSPORTS, call, plain_spans, post, send
from tests.support.shapes import one_call, request, trace
from tests.support.sink import PROTOBUF

RESEND = "/api/rejected/resend"


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    """A CA's file, a pair that it signed for loopback, and a stranger's pair."""
    folder, authority = tmp_path_factory.mktemp("keys"), trustme.CA()
    own, other = authority.issue_cert(LOOPBACK), trustme.CA().issue_cert(LOOPBACK)
    blobs = {"ca": authority.cert_pem, "cert": own.cert_chain_pems[0], "key": own.private_key_pem}
    blobs |= {"other_cert": other.cert_chain_pems[0], "other_key": other.private_key_pem}
    for name, blob in blobs.items():
        blob.write_to_path(folder / name)
    return SimpleNamespace(**{name: folder / name for name in blobs})


def https(keys, *pair):
    context = ssl.create_default_context(cafile=keys.ca)
    if pair:
        context.load_cert_chain(*pair)
    return httpx.Client(verify=context, trust_env=False, timeout=10)


class TlsHop(Hop):
    def __init__(self, directory, keys, *flags):
        super().__init__(directory, "--tls-cert", keys.cert, "--tls-key", keys.key, *flags)
        self.admin_url = self.admin_url.replace("http:", "https:")
        self._keys = keys

    def get(self, path):
        with https(self._keys) as client:
            return client.get(self.admin_url + path)


@pytest.mark.parametrize("mutual", [False, True], ids=["tls", "mutual"])
def test_intake_over_tls(tmp_path, keys, mutual):
    def over_http(hop, *pair):
        with https(keys, *pair) as client:
            url, headers = f"https://{hop.http_address}/v1/traces", {"content-type": PROTOBUF}
            client.post(url, content=plain_spans("one"), headers=headers).raise_for_status()

    def over_grpc(hop, *pair):
        files = (path.read_bytes() for path in (keys.ca, *reversed(pair)))
        call(hop, plain_spans("one"), tls=grpc.ssl_channel_credentials(*files))

    with TlsHop(tmp_path, keys, *(("--tls-client-ca", keys.ca) if mutual else ())) as hop:
        for export, transport in ((over_grpc, "grpc"), (over_http, "http")):
            export(hop, *((keys.cert, keys.key) if mutual else ()))
            with pytest.raises((grpc.RpcError, httpx.TransportError)):
                send(hop, transport, plain_spans("in the clear"))
            for pair in ((), (keys.other_cert, keys.other_key)) if mutual else ():
                with pytest.raises((grpc.RpcError, httpx.TransportError)):
                    export(hop, *pair)
        assert hop.metric("spanguard_spans_received_total") == 2
        resend = [hop.command[0], "resend", "--url", hop.admin_url]
        untrusted = subprocess.run(resend, env=hop.env, capture_output=True, text=True)
        assert "pass its CA with --ca" in untrusted.stderr
        subprocess.run([*resend, "--ca", keys.ca], env=hop.env, check=True)
    assert "Traceback" not in hop.output()


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_spans_wait_until_mutual_tls_with_a_collector_is_right(tmp_path, keys, sink, transport):
    ports = OtlpPorts()
    tls = {"cert_file": str(keys.cert), "key_file": str(keys.key), "client_ca_file": str(keys.ca)}
    addresses = {"grpc": ports.grpc_address, "http": ports.http_address}
    protocols = {name: {"endpoint": address, "tls": tls} for name, address in addresses.items()}
    config = {
        "receivers": {"otlp": {"protocols": protocols}},
        "exporters": {"otlp_http": {"endpoint": sink.url("http")}},
        "service": {"pipelines": {"traces": {"receivers": ["otlp"], "exporters": ["otlp_http"]}}},
    }
    right = {
        "ENDPOINT": ports.url(transport).replace("http:", "https:"),
        "CERTIFICATE": keys.ca,
        "CLIENT_CERTIFICATE": keys.cert,
        "CLIENT_KEY": keys.key,
    }
    mistakes = (
        {"ENDPOINT": ports.url(transport)},
        {"CERTIFICATE": ""},
        {"CLIENT_CERTIFICATE": "", "CLIENT_KEY": ""},
    )
    flags = ("--forward-protocol", transport, "--settle", "100ms", "--drain-timeout", "0")
    with Collector(tmp_path, config):
        for mistake in (*mistakes, {}):
            env = {f"OTEL_EXPORTER_OTLP_{k}": str(v) for k, v in (right | mistake).items()}
            with Hop(tmp_path, *flags, env=env) as hop:
                send(hop, transport, plain_spans("one"))
                if mistake:
                    hop.wait_until(lambda h=hop: "they are kept" in h.output(), what="a warning")
                    assert sink.requests == []
                else:
                    hop.wait_until(lambda: len(sink.spans()) == 4, what="every span")


def test_tokens_are_required_and_neither_they_nor_prompts_are_shown(tmp_path, sink):
    secrets = {
        "SPANGUARD_INTAKE_TOKEN": "secret-intake",
        "SPANGUARD_ADMIN_TOKEN": "secret-admin",
        "SPANGUARD_FORWARD_HEADERS": "authorization=secret-forward",
        "SPANGUARD_FORWARD": sink.url("http") + "?key=secret-query",
        "SPANGUARD_STORE": f"postgresql://me:secret-store@{OtlpPorts().http_address}/findings",
    }
    flags = ("--log-level", "debug", "--settle", "100ms", "--grace", "1s")
    body, right = request(trace(one_call(spanned=False))), {"authorization": "bearer secret-intake"}
    sink.fail(401, times=1)
    with Hop(tmp_path, *flags, env=secrets) as hop:
        shown = []
        for wrong in ({}, {"authorization": "Bearer secret-admin"}):
            response = post(hop, body, wrong)
            with pytest.raises(grpc.RpcError) as raised:
                call(hop, body, wrong)
            assert (response.status_code, raised.value.code().name) == (401, "UNAUTHENTICATED")
            shown += response.text, raised.value.details()
        assert hop.metric("spanguard_requests_refused_total", reason="unauthenticated") == 4
        quoting = b'{"resourceSpans":[{"scopeSpans":[{"spans":[{"kind":"A private question"}]}]}]}'
        assert post(hop, quoting, JSON | right).status_code == 400
        send(hop, "http", body, right)
        hop.wait_until(lambda: sink.spans(), what="delivery")
        sink.fail(400)
        send(hop, "grpc", body, right)
        hop.wait_until(lambda: hop.metric("spanguard_set_aside_items") == 3, what="the rejection")
        assert {received.headers["authorization"] for received in sink.requests} == {
            "secret-forward"
        }

        url = hop.admin_url + RESEND
        tries = (None, ("me", "secret-intake"), ("anyone", "secret-admin"))
        responses = [http.post(url, auth=auth) for auth in tries]
        assert [response.status_code for response in responses] == [401, 401, 200]
        assert responses[0].headers["www-authenticate"].startswith("Basic ")
        shown += hop.get("/metrics").text, responses[1].text
    for text in (*shown, hop.output()):
        assert "secret-" not in text
        assert "A private question" not in text


def guarded(**settings):
    """The guard in this process, around an application that answers anything."""
    transport = httpx.ASGITransport(Access(PlainTextResponse("ok"), load(settings, {})))
    client = httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1:9464")
    return SimpleNamespace(
        get=lambda path, **options: asyncio.run(client.get(path, **options)),
        post=lambda path, **options: asyncio.run(client.post(path, **options)),
    )


@pytest.mark.parametrize(("token", "status"), [(None, 403), ("hunter2", 401)])
def test_beyond_loopback_only_metrics_and_health_are_open(token, status):
    client = guarded(admin_listen=":9464", admin_token=token)
    assert {client.get(p).status_code for p in ("/metrics", "/healthz", "/readyz")} == {200}
    for path in ("/", "/api/findings", "/openapi.json", "/metrics/", "/metrics/x"):
        response = client.get(path, headers={"host": "localhost", "authorization": "Basic ~"})
        assert (response.status_code, "--admin-token" in response.text) == (status, True)
    assert client.get("/", headers={"authorization": "Bearer hunter2"}).is_success == bool(token)


@pytest.mark.parametrize(
    ("host", "status"),
    [
        *((host, 200) for host in ("localhost:1", "LOCALHOST", "127.0.0.1:1", "[::1]:1", "[::1]")),
        *((host, 403) for host in ("example.com:9464", "127.0.0.1.example.com", "")),
    ],
)
def test_without_a_token_a_foreign_host_is_refused(host, status):
    assert guarded().get("/", headers={"host": host}).status_code == status


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"origin": "http://127.0.0.1:9464"}, 200),
        ({"origin": "https://behind.example.com", "sec-fetch-site": "same-origin"}, 200),
        ({"origin": "http://127.0.0.1:8000"}, 403),
        ({"origin": "null"}, 403),
        ({"sec-fetch-site": "same-site"}, 403),
        ({"sec-fetch-site": "cross-site"}, 403),
    ],
)
@pytest.mark.parametrize("token", [None, "hunter2"])
def test_another_origin_cannot_post_even_with_the_browsers_password(token, headers, status):
    response = guarded(admin_token=token).post(RESEND, headers=headers, auth=("me", "hunter2"))
    assert response.status_code == status
    assert response.headers["x-content-type-options"] == "nosniff"
    policy = response.headers["content-security-policy"].split("; ")
    assert {"default-src 'self'", "frame-ancestors 'none'"} <= set(policy)
    assert "access-control-allow-origin" not in response.headers


def test_admin_bodies_are_capped_with_or_without_a_length():
    async def streamed():
        yield bytes(MAX_BODY + 1)

    bodies = (bytes(MAX_BODY), bytes(MAX_BODY + 1), streamed())
    assert [guarded().post(RESEND, content=body).status_code for body in bodies] == [200, 413, 413]
