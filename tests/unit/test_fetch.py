"""`check --from`, against mocks. tests/backends has the backends that can be run."""

import argparse
import random
import ssl
import time
from base64 import b64encode
from collections import Counter
from contextlib import closing

import pytest
import trustme

from spanguard.cli import check as command
from spanguard.cli.fetch_flags import add_fetch_flags
from spanguard.cli.fetching import fetch_traces
from spanguard.cli.main import CommandError, make_parser
from spanguard.fetch import api, windows
from spanguard.fetch.backend import SECOND, Listed, Period, iso
from spanguard.model.policy import Policy
from spanguard.offline.checker import BatchChecker
from spanguard.settings.load import variable_warnings
from tests.support.mock_backends import JaegerV3, Langfuse, Mock, Tempo
from tests.support.processes import LOOPBACK, free_port
from tests.support.shapes import EPOCH, Sent, Shape, missing, new_id, one_call, tool, trace

NOW = time.time_ns() // SECOND * SECOND
EVERY_API = [(Tempo, False), (Tempo, True), (JaegerV3, False), (Langfuse, False), (Langfuse, True)]


@pytest.fixture(autouse=True)
def slept(monkeypatch) -> list[float]:
    pauses: list[float] = []
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(time, "sleep", pauses.append)
    monkeypatch.setattr(time, "time_ns", lambda: NOW)
    return pauses


def ago(seconds: float, shape: Shape, service="shop", **options) -> list[Sent]:
    spans = trace(shape, **options)
    for sent in spans:
        sent.shape.service = service
        sent.span.start_time_unix_nano += NOW - round(seconds * SECOND) - EPOCH
        sent.span.end_time_unix_nano += NOW - round(seconds * SECOND) - EPOCH
    return spans


def run(seconds: float, spanned=True, **options) -> list[Sent]:
    return ago(seconds, one_call(spanned=spanned, call=new_id(8).hex()), **options)


def id_of(spans: list[Sent]) -> str:
    return spans[0].span.trace_id.hex()


def verdicts(mock: Mock, *flags: str, kind="", url="") -> Counter[str]:
    parser = argparse.ArgumentParser()
    add_fetch_flags(parser)
    arguments = parser.parse_args(["--from", kind or mock.kind, url or mock.url, *flags])
    with closing(BatchChecker(Policy())) as checker:
        fetch_traces(arguments, checker)
        return Counter(v.name for _, judged in checker.results() for v in judged.verdicts)


def failure(mock: Mock, *flags: str, **options) -> str:
    with pytest.raises(CommandError) as caught:
        verdicts(mock, *flags, **options)
    return str(caught.value)


@pytest.mark.parametrize(("backend", "old"), EVERY_API)
def test_every_page_is_read_and_the_flags_choose(backend, old, monkeypatch, capsys):
    monkeypatch.setattr(windows, "PAGE", 10)
    runs = [run(1000 + 100 * n, spanned=n % 4 > 0) for n in range(80)]
    others = [run(500, service="bank", trace_id=bytes(3) + new_id(13)), run(10 * 86400)]
    with backend(runs + others, old) as mock:
        assert verdicts(mock) == {"ok": 61, "violated": 20}
        assert verdicts(mock, "--since", "30d", "--until", "2d") == {"ok": 1}
        assert verdicts(mock, "--since", iso(NOW - 1150 * SECOND)) == {"ok": 2, "violated": 1}
        assert verdicts(mock, "--trace", id_of(others[1]), "--trace", id_of(runs[0])).total() == 2
        assert "has no whole trace 1234" in failure(mock, "--trace", "1234" * 8)
        assert not capsys.readouterr().err
        assert verdicts(mock, "--service", "bank") == {"ok": 1}
        assert verdicts(mock, "--limit", "5") == {"ok": 4, "violated": 1}
        assert "--limit 5 cut the period short" in capsys.readouterr().err


@pytest.mark.parametrize("order", ["newest", "oldest", "any", "capped"])
def test_windows_find_every_trace_newest_first(order):
    chance = random.Random(1)
    times = [chance.randrange(10**6) for _ in range(2000)] + [5000] * 900 * (order != "capped")
    stored, answered = [Listed(t * SECOND, str(n)) for n, t in enumerate(times)], []

    def search(window: Period, limit: int) -> list[Listed]:
        found = [listed for listed in stored if window.start <= listed.time <= window.end]
        found = found if order == "any" else sorted(found, reverse=order != "oldest")
        answered.extend(found := found[: 50 if order == "capped" else limit])
        return found

    listed = list(windows.newest_first(search, Period(0, 10**6 * SECOND), SECOND))
    assert set(listed) == set(stored)
    assert [t for t, _ in listed] == sorted((t for t, _ in listed), reverse=True)
    assert len(answered) < 10 * len(stored)


def linked_pair(seconds: float) -> list[list[Sent]]:
    """A healthy run, and its tool span in a trace of its own, which links to it."""
    asker = ago(seconds, one_call(spanned=False))
    link = {"trace_id": asker[-1].span.trace_id, "span_id": asker[-1].span.span_id}
    return [asker, ago(seconds, tool(305, 500, "c1", links=[link]), "worker")]


def test_a_tool_span_beyond_an_edge_is_not_lost():
    asker, worker = linked_pair(1000)
    with JaegerV3([asker, worker]) as mock:
        assert verdicts(mock) == {"ok": 1}
        assert verdicts(mock, "--until", "999.8s") == {"inconclusive": 1}
        assert verdicts(mock, "--since", "999.6s") == {"inconclusive": 1}
        assert verdicts(mock, "--trace", id_of(asker)) == {"ok": 1}
        # The run is read as evidence, and not judged.
        assert verdicts(mock, "--service", "worker") == {}
    with Langfuse([asker, ago(1000, tool(305, 500, "c1"))]) as mock:
        assert verdicts(mock, "--limit", "1") == {"inconclusive": 1}


def test_traces_that_may_get_more_spans_are_left_out(capsys):
    under_way = ago(600, missing(*one_call(spanned=False).children))
    with Tempo([run(10, spanned=False), under_way, run(100)]) as mock:
        assert verdicts(mock) == {"ok": 1}
        assert "left out 2 trace(s) that may get more spans" in capsys.readouterr().err
        assert verdicts(mock, "--min-age", "0").total() == 3
        assert not verdicts(mock, "--min-age", "1h")
        assert "left out 3" in capsys.readouterr().err


def test_the_report_counts_what_was_judged_and_says_what_was_not(capsys):
    def report(*flags: str) -> str:
        command.run(make_parser().parse_args(["check", "--from", "tempo", mock.url, *flags]))
        return capsys.readouterr().out

    with Tempo([chosen := run(100), run(100), run(200)]) as mock:
        assert f"{len(chosen)} in 1 trace(s)" in report("--trace", id_of(chosen))
        assert "No agent run was found" not in report("--min-age", "1h")
        for form in "html", "json":
            assert "--limit 2 cut the period short" in report("--limit", "2", "--format", form)


def test_an_empty_period_is_said_to_be(capsys):
    with Tempo([run(100)]) as mock:
        assert not verdicts(mock, "--since", "10s")
    assert "has no trace from" in capsys.readouterr().err


def test_a_trace_that_tempo_cut_is_left_out(capsys):
    with Tempo([cut := run(100, spanned=False), run(200)]) as mock:
        mock.partial = (id_of(cut),)
        assert verdicts(mock) == {"ok": 1}
    assert "1 trace(s) that were not returned whole" in capsys.readouterr().err


def test_a_trace_that_fails_stops_nothing_unless_most_do(capsys):
    traces = [run(100), run(200, spanned=False), run(300)]
    with JaegerV3(traces) as mock:
        mock.failing = (id_of(traces[0]),)
        assert verdicts(mock) == {"ok": 1, "violated": 1}
        assert "500: damaged block" in capsys.readouterr().err
        assert "500: damaged block" in failure(mock, "--trace", id_of(traces[0]))
        mock.failing += (id_of(traces[1]),)
        assert "500: damaged block" in failure(mock)


def test_a_tool_span_in_a_trace_that_was_not_returned_is_not_lost():
    elsewhere = ago(1000, tool(305, 500, "c1"))
    with Tempo([ago(1000, one_call(spanned=False)), elsewhere]) as mock:
        mock.partial = (id_of(elsewhere),)
        assert verdicts(mock) == {"inconclusive": 1}


def test_it_waits_as_long_as_a_rate_limit_asks(slept):
    with Langfuse([run(100)]) as mock:
        mock.scripted = [(429, "", {"retry-after": "7"}), (503, "", {})]
        assert verdicts(mock) == {"ok": 1}
        assert slept[0] == 7
        mock.scripted = [(429, "", {"retry-after": "86400"})] * 9
        assert "rate limit outlasted the retries" in failure(mock)
        assert max(slept) == 120


@pytest.mark.parametrize(
    ("variables", "header", "value"),
    [
        (
            {"LANGFUSE_PUBLIC_KEY": "pk", "LANGFUSE_SECRET_KEY": "hush"},
            "authorization",
            f"Basic {b64encode(b'pk:hush').decode()}",
        ),
        ({"SPANGUARD_FROM_TOKEN": "hush\n"}, "authorization", "Bearer hush"),
        ({"SPANGUARD_FROM_HEADERS": "X-Scope-OrgID=hush"}, "x-scope-orgid", "hush"),
    ],
)
def test_credentials_go_to_the_backend_and_nowhere_else(monkeypatch, variables, header, value):
    for name, secret in variables.items():
        monkeypatch.setenv(name, secret)
    assert not list(variable_warnings(variables, listening=False))
    with Langfuse([run(100)]) as mock, Langfuse([]) as elsewhere:
        verdicts(mock)
        assert {tuple(headers.get_all(header)) for _, headers in mock.requests} == {(value,)}
        mock.scripted = [(302, "", {"location": f"{elsewhere.url}/login?state=hush"})]
        assert f"a redirect to {elsewhere.url}/login, which" in failure(mock)
        assert not elsewhere.requests
        mock.scripted = [(400, f"bad \x1b[2J{value}", {}), (401, value, {})]
        assert r"400: bad \x1b[2J" in (said := failure(mock))
        assert value.split()[-1] not in said
        assert "refused the credentials; check LANGFUSE_PUBLIC_KEY" in failure(mock)


def test_one_backends_variables_are_not_sent_to_another(monkeypatch):
    monkeypatch.setenv("PHOENIX_API_KEY", "hush")
    with Tempo([]) as mock:
        mock.scripted = [(401, "", {})]
        assert "401: set SPANGUARD_FROM_TOKEN" in failure(mock)
        assert "authorization" not in mock.requests[0][1]


def test_a_private_ca(tmp_path):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert(LOOPBACK).configure_cert(tls)
    authority.cert_pem.write_to_path(file := str(tmp_path / "ca.pem"))
    with Tempo([run(100)], tls=tls) as mock:
        assert "pass its CA with --ca" in failure(mock)
        assert verdicts(mock, "--ca", file) == {"ok": 1}


def test_only_tls_goes_through_a_proxy(monkeypatch):
    with Tempo([run(100)]) as mock, Tempo([]) as proxy:
        monkeypatch.setenv("no_proxy", "")
        for variable in "http_proxy", "https_proxy":
            monkeypatch.setenv(variable, proxy.url.replace("//", "//me:hush%21@"))
        assert verdicts(mock) == {"ok": 1}
        assert not proxy.requests
        secure = mock.url.replace("http", "https")
        assert "check HTTPS_PROXY" in failure(mock, url=secure)
        target, headers = proxy.requests[0]
        assert secure == f"https://{target}"
        assert headers["proxy-authorization"] == f"Basic {b64encode(b'me:hush!').decode()}"
        monkeypatch.setenv("https_proxy", f"socks5://me:hush@{LOOPBACK}:1")
        assert "must be an http:// URL" in failure(mock, url=secure)
        monkeypatch.setenv("no_proxy", LOOPBACK)
        assert "TLS failed" in failure(mock, url=secure)


def test_each_failure_names_its_cause(monkeypatch):
    with JaegerV3([run(100)]) as mock:
        assert "Connection refused" in failure(mock, url=f"{LOOPBACK}:{free_port()}")
        assert "TLS failed" in failure(mock, url=mock.url.replace("http", "https"))
        assert "is not zipkin; use --from jaeger" in failure(mock, kind="zipkin")
        assert "such as http://jaeger:16686" in failure(mock, url=f"{mock.url}/search")
        assert "--from takes one of jaeger" in failure(mock, kind="jager")
        assert "no service named shpo; it has shop" in failure(mock, "--service", "shpo")
        assert "--since takes a duration" in failure(mock, "--since", "yesterday")
        assert "earlier than --until" in failure(mock, "--since", "1h", "--until", "2h")
        assert "--limit must be" in failure(mock, "--limit", "0")
        monkeypatch.setattr(api, "MAX_ANSWER", 10)
        assert "answered with over" in failure(mock)
