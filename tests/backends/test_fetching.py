"""The captures go into real backends, and come back through `check --from`. `-s` shows figures."""

import json
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import pytest

from benchmarks.faults import Case, cases_of
from spanguard.otlp.json_codec import to_protobuf
from spanguard.otlp.signals import TRACES
from tests.support.backends import Jaeger, Mlflow, Phoenix, Zipkin
from tests.support.captures import captures
from tests.support.collector import Collector
from tests.support.processes import OtlpPorts, wait_until
from tests.support.senders import post

# Each capture takes the next of these, where it has such a case.
GROUPS = ("lost", "healthy", "lost", "no-model", "healthy", "detached", "burst", "cut-off")
SECONDS_APART = 20


def _times(node) -> Iterator[tuple[dict, str]]:
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        if isinstance(child, dict | list):
            yield from _times(child)
        elif str(key).endswith("UnixNano") and int(child):
            yield node, key


@cache
def cases() -> list[Case]:
    """One case of each capture, moved so that they follow one another until an hour ago."""
    chosen = []
    for number, capture in enumerate(captures("corpus") + captures("wider")):
        first, *others = cases_of(capture)
        group = GROUPS[number % len(GROUPS)]
        chosen.append(next((case for case in (first, *others) if case.group == group), first))
    second = int(time.time()) - 3600
    for case in chosen:
        places = list(_times(case.requests))
        times = [int(node[key]) // 10**9 for node, key in places]
        for node, key in places:
            node[key] = str(int(node[key]) + (second - max(times)) * 10**9)
        second -= SECONDS_APART + min(max(times) - min(times), 600)
    return chosen


def requests() -> Iterator[tuple[str, bytes]]:
    """Yield each case's stack and its spans. These backends take no log records."""
    for case in cases():
        groups = [group for request in case.requests for group in request.get("resourceSpans", ())]
        body = json.dumps({"resourceSpans": groups}).encode()
        yield case.capture.stack, to_protobuf(TRACES, body)[0]


def check(*arguments: str | Path) -> dict:
    command = [sys.executable, "-m", "spanguard", "check", "--format", "json", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode in (0, 1), done.stderr
    return json.loads(done.stdout) | {"stderr": done.stderr}


def errors(report: dict) -> set[tuple]:
    """By tool, since without ids on their spans, parallel calls to one tool can change places."""
    found = (finding for finding in report["findings"] if finding["severity"] == "error")
    counts = Counter((f["trace_id"], f["kind"], f["span_id"], f["tool"]) for f in found)
    return {(*error, number) for error, count in counts.items() for number in range(count)}


@pytest.fixture(scope="module")
def from_files(tmp_path_factory) -> dict:
    file = tmp_path_factory.mktemp("otlp") / "cases.jsonl"
    file.write_text("".join(f"{json.dumps(r)}\n" for case in cases() for r in case.requests))
    return check(file)


def without_resources(file: Path) -> dict:
    """Judge the files as Phoenix keeps them, with only a project to tell processes apart."""
    with file.open("w") as lines:
        for case in cases():
            name = {"key": "service.name", "value": {"stringValue": case.capture.stack}}
            resource = {"resource": {"attributes": [name]}}
            for request in case.requests:
                for signal, groups in request.items():
                    print(json.dumps({signal: [group | resource for group in groups]}), file=lines)
    return check(file)


@contextmanager
def through_zipkins_format(backend: Jaeger | Zipkin, directory: Path) -> Iterator[str]:
    ports = OtlpPorts()
    exporter = {"endpoint": backend.zipkin_url, "sending_queue": {"enabled": False}}
    config = {
        "receivers": {"otlp": {"protocols": {"http": {"endpoint": ports.http_address}}}},
        "exporters": {"zipkin": exporter},
        "service": {"pipelines": {"traces": {"receivers": ["otlp"], "exporters": ["zipkin"]}}},
    }
    with backend:
        with Collector(directory / "collector", config):
            for _, body in requests():
                post(ports, body).raise_for_status()
        yield backend.url


@contextmanager
def filled(kind: str, directory: Path) -> Iterator[str]:
    if kind == "phoenix":
        with Phoenix(directory) as phoenix:
            for stack, body in requests():
                post(phoenix, body, {"x-project-name": stack}).raise_for_status()
            yield phoenix.url("http")
    elif kind == "mlflow":
        with Mlflow(directory) as mlflow:
            experiment = cache(mlflow.experiment)
            for stack, body in requests():
                headers = {"x-mlflow-experiment-id": experiment(stack)}
                post(mlflow, body, headers).raise_for_status()
            yield mlflow.url
    else:
        backend = Jaeger(directory) if kind == "jaeger" else Zipkin(directory)
        with through_zipkins_format(backend, directory) as url:
            yield url


@pytest.fixture(scope="module", params=["jaeger", "zipkin", "phoenix", "mlflow"])
def source(request, tmp_path_factory, from_files) -> Iterator[tuple[str, ...]]:
    with filled(request.param, tmp_path_factory.mktemp(request.param)) as url:
        flags = "--from", request.param, url
        spans = from_files["summary"]["spans"]
        wait_until(lambda: check(*flags)["summary"]["spans"] >= spans, 300, "every span", 5)
        yield flags


def test_it_raises_the_errors_of_the_files_and_no_others(source, from_files, tmp_path):
    began = time.monotonic()
    report = check(*source)
    rate = report["summary"]["traces"] / (time.monotonic() - began)
    found, expected = errors(report), errors(from_files)
    print(
        f"\n{source[1]}: {len(found & expected)} of {len(expected)} errors, "
        f"{len(found - expected)} others, {report['summary']['traces']} traces, {rate:.0f} a second"
    )
    assert report["summary"]["traces"] == from_files["summary"]["traces"]
    others = found - expected
    if source[1] == "phoenix":
        assert len(others) <= 1
        others -= errors(without_resources(tmp_path / "cases.jsonl"))
    assert not others
    assert len(found & expected) >= 0.95 * len(expected) > 100


def test_a_limit_and_a_shorter_period_blame_no_run(source, from_files):
    # A run whose tool span began a trace of its own has an error either way, of another kind.
    broken = {error[0] for error in errors(from_files)}
    limited = check(*source, "--limit", "100")
    assert "--limit 100 cut the period short" in limited["stderr"]
    for report in limited, check(*source, "--since", "3h", "--until", "2h"):
        assert 0 < report["summary"]["traces"] < from_files["summary"]["traces"]
        assert set() < {error[0] for error in errors(report)} <= broken


def test_one_trace(source):
    everything = errors(check(*source, "--limit", "100"))
    chosen = min(error[0] for error in everything if error[1] == "tool_span_lost")
    assert errors(check(*source, "--trace", chosen)) == {e for e in everything if e[0] == chosen}


def test_a_wrong_backend_service_or_trace_is_named(source):
    _, kind, url = source
    with pytest.raises(AssertionError, match=f"is not tempo; use --from {kind}"):
        check("--from", "tempo", url)
    with pytest.raises(AssertionError, match=r"has no \w+ named absent"):
        check(*source, "--service", "absent")
    with pytest.raises(AssertionError, match="has no whole trace 1234"):
        check(*source, "--trace", "1234" * 8)
