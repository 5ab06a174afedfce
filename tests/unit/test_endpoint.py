"""Where each signal goes, from the settings and the standard exporter variables."""

import pytest

from spanguard.export.endpoint import Endpoint, endpoint_for, endpoints_for, passed_headers
from spanguard.otlp.signals import LOGS, TRACES
from spanguard.otlp.tenants import Tenant
from spanguard.settings.load import SettingError, load

URL = "http://collector:4318"


def endpoint(signal=TRACES, flags=None, **variables):
    environment = {f"OTEL_EXPORTER_OTLP_{name}": value for name, value in variables.items()}
    return endpoint_for(signal, load(flags or {}, {}), environment)


def away(**variables):
    """With listeners on other ports, so that no name has to be looked up."""
    flags = {"grpc_listen": "127.0.0.1:1", "http_listen": "127.0.0.1:2"}
    return endpoint(
        variables.pop("signal", TRACES), flags | variables.pop("flags", {}), **variables
    )


VARIABLES = {
    "ENDPOINT": "collector:4000",
    "PROTOCOL": "grpc",
    "HEADERS": "A=b",
    "TIMEOUT": "2500",
    "COMPRESSION": "gzip",
    "INSECURE": "TRUE",
    "CERTIFICATE": "ca",
    "CLIENT_CERTIFICATE": "cert",
    "CLIENT_KEY": "key",
}
EXPECTED = Endpoint(
    True, False, "collector", 4000, "", True, 2.5, "ca", "cert", "key", (("a", "b"),)
)


def test_every_variable_is_read():
    assert away(**VARIABLES) == EXPECTED


def test_the_form_for_a_signal_wins_and_an_empty_one_is_unset():
    own = {f"LOGS_{name}": value for name, value in VARIABLES.items()}
    assert away(signal=LOGS, **dict.fromkeys(VARIABLES, "wrong"), **own) == EXPECTED
    assert away(signal=LOGS, **VARIABLES, **dict.fromkeys(own, "")) == EXPECTED
    assert away(signal=TRACES, **own) is None


def test_flags_win():
    flags = {"forward": URL, "forward_protocol": "http/protobuf", "forward_compression": "none"}
    found = away(flags=flags, **VARIABLES)
    assert (found.url, found.grpc, found.gzip) == (f"{URL}/v1/traces", False, False)


@pytest.mark.parametrize(
    ("variable", "written", "url"),
    [
        ("ENDPOINT", URL, f"{URL}/v1/logs"),
        ("ENDPOINT", f"{URL}/otlp/", f"{URL}/otlp/v1/logs"),
        ("ENDPOINT", f"{URL}/v1/traces", f"{URL}/v1/logs"),
        ("ENDPOINT", "https://collector", "https://collector:443/v1/logs"),
        ("ENDPOINT", "http://[::1]", "http://[::1]:80/v1/logs"),
        ("LOGS_ENDPOINT", URL, f"{URL}/"),
        ("LOGS_ENDPOINT", f"{URL}/in?k=v", f"{URL}/in?k=v"),
    ],
)
def test_http_paths(variable, written, url):
    assert away(signal=LOGS, **{variable: written}).url == url


@pytest.mark.parametrize(
    ("written", "insecure", "tls"),
    [("http://c:4317", "false", False), ("https://c:4317", "true", True), ("c:4317", "", True)],
)
def test_the_scheme_decides_on_tls_and_the_port_on_the_protocol(written, insecure, tls):
    found = away(ENDPOINT=written, INSECURE=insecure)
    assert (found.grpc, found.tls) == (True, tls)


def test_timeouts():
    assert [away(ENDPOINT=URL, TIMEOUT=ms).timeout for ms in ("", "0")] == [10, None]


def test_headers_are_trimmed_and_decoded():
    found = away(ENDPOINT=URL, HEADERS=" Authorization = Basic%20a+b== ,, k=x y%2Cz")
    assert found.headers == (("authorization", "Basic a+b=="), ("k", "x y,z"))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("ENDPOINT", "ftp://hunter2"),
        ("ENDPOINT", "http://c:hunter2"),
        ("ENDPOINT", "http://me:hunter2@c"),
        ("HEADERS", "hunter2"),
        ("HEADERS", "k=hunter2%0a%0dx"),
        ("HEADERS", "k=hunter2é"),
        ("HEADERS", "k-bin=hunter2"),
        ("PROTOCOL", "http/json"),
        ("COMPRESSION", "zstd"),
        ("TIMEOUT", "10s"),
    ],
)
def test_a_wrong_variable_is_named_and_no_secret_shown(name, value):
    with pytest.raises(SettingError, match=f"^OTEL_EXPORTER_OTLP_{name}") as raised:
        away(**{"ENDPOINT": URL, name: value})
    assert "hunter2" not in str(raised.value)


def test_what_is_logged_of_an_endpoint_holds_no_secret():
    assert "hunter2" not in str(away(ENDPOINT=f"{URL}?key=hunter2", HEADERS="k=hunter2"))


@pytest.mark.parametrize("listen", ["127.0.0.1:4317", ":4317"])
@pytest.mark.parametrize("url", ["localhost:4317", "127.0.0.1:4317", "0.0.0.0:4317", "127.1:4318"])
def test_the_hops_own_listener_is_refused(listen, url):
    with pytest.raises(SettingError, match="own listener"):
        endpoint(flags={"grpc_listen": listen}, ENDPOINT=f"http://{url}")


def test_the_same_port_at_another_address_is_not_the_hops_own():
    assert endpoint(ENDPOINT="http://127.0.0.2:4317").port == 4317


@pytest.mark.parametrize("seconds", ["1", "30", "300"])
def test_a_timeout_that_was_meant_in_seconds_is_refused(seconds):
    with pytest.raises(SettingError, match=f"TIMEOUT: .* write {seconds}000 for {seconds} s"):
        away(ENDPOINT=URL, TIMEOUT=seconds)


def test_a_signal_has_its_own_destination_beside_forward_and_not_its_credentials():
    flags = {"forward": "tempo:4317", "forward_protocol": "grpc", "forward_headers": "key=secret"}
    variables = {"HEADERS": "key=secret", "LOGS_HEADERS": "own=1"}
    for found in (
        away(signal=LOGS, flags=flags, LOGS_ENDPOINT=f"{URL}/v1/logs", **variables),
        away(signal=LOGS, flags=flags | {"forward_logs": URL}, **variables),
    ):
        assert (found.url, found.grpc, found.headers) == (f"{URL}/v1/logs", False, (("own", "1"),))
    assert away(flags=flags, LOGS_ENDPOINT=URL, TRACES_ENDPOINT=URL).host == "tempo"


def test_beside_forward_a_variable_that_names_the_hop_is_left_to_the_application():
    flags = {"forward": "http://127.0.0.1:9"}
    assert endpoint(LOGS, flags, LOGS_ENDPOINT="http://127.0.0.1:4318/v1/logs").port == 9
    with pytest.raises(SettingError, match=r"--forward-logs: .* own listener"):
        endpoint(LOGS, flags | {"forward_logs": "http://127.0.0.1:4318"})


def test_a_senders_credential_goes_to_the_traces_backend_only():
    flags = {"forward": "http://langfuse", "forward_logs": URL, "pass_headers": "authorization"}
    found = endpoints_for(load(flags | {"http_listen": "127.0.0.1:2"}, {}), {})
    tenant = Tenant("", (("authorization", "secret"), ("x-project-name", "red")))
    assert found[LOGS].headers_for(tenant) == {"x-project-name": "red"}
    assert found[TRACES].headers_for(tenant) == dict(tenant.headers)


def passed(**flags):
    return passed_headers(load(flags, {}), away(flags=flags | {"forward": URL}))


def test_which_headers_are_passed():
    assert ("x-project-name" in passed(), "authorization" in passed()) == (True, False)
    assert set(passed(pass_headers="Authorization")) == {*passed(), "authorization"}
    assert passed(pass_headers="none, X-Team, X-Scope-OrgID") == ("x-team",)
    assert "x-project-name" not in passed(forward_headers="X-Project-Name=fixed")


@pytest.mark.parametrize(
    "flags", [{"pass_headers": "Host"}, {"pass_headers": "authorization", "intake_token": "t"}]
)
def test_a_header_that_must_not_pass_stops_the_start(flags):
    with pytest.raises(SettingError, match="--pass-headers"):
        passed(**flags)
