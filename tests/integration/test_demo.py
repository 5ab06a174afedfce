"""`spanguard demo`, as a process."""

import re
import signal
import subprocess
import sys

import pytest

from spanguard.demo.scenarios import BROKEN
from tests.support.processes import LOOPBACK, Hop, Process, free_port, wait_until

DEMO = (sys.executable, "-m", "spanguard", "demo")
KINDS = {scenario.fault.name for scenario in BROKEN}


def demo(directory, *flags, env=None):
    """Like `Hop`, but the data folder is the demo's own, under `directory`/tmp."""
    (directory / "tmp").mkdir()
    hop = Hop(directory, *flags, env={"TMPDIR": str(directory / "tmp"), **(env or {})})
    hop.command[1] = "demo"
    at = hop.command.index("--data-dir")
    del hop.command[at : at + 2]
    return hop


def announced(process):
    return set(re.findall(r"^broken run: (\w+) +trace (\w{32})", process.output(), re.MULTILINE))


def marked(sink):
    return {
        (kind.string_value, span.trace_id.hex())
        for span in sink.spans()
        for item in span.attributes
        # A run is what is announced, and a detached tool span is in another trace.
        if item.key == "spanguard.findings" and span.name.startswith("invoke_agent")
        for kind in item.value.array_value.values
    }


def test_demo_finds_each_kind_and_touches_nothing_that_the_environment_names(tmp_path, sink):
    env = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": sink.url("http/protobuf"),
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": sink.url("http/protobuf") + "/v1/traces",
        "OTEL_SDK_DISABLED": "true",
        "SPANGUARD_FORWARD": sink.url("http/protobuf"),
        "SPANGUARD_DATA_DIR": str(tmp_path / "production"),
        "SPANGUARD_INTAKE_TOKEN": "sesame",
        "http_proxy": f"http://{LOOPBACK}:{free_port()}",
        "no_proxy": "",
        "NO_PROXY": "",
    }
    with demo(tmp_path, env=env) as hop:
        # Well short of `serve`'s default grace, which a lost span would wait out.
        hop.wait_until(
            lambda: all(hop.metric("spanguard_findings_total", kind=kind) for kind in KINDS), 20
        )
        hop.wait_until(lambda: hop.metric("spanguard_runs_total", verdict="ok"))
        hop.wait_until(lambda: hop.metric("spanguard_runs_total", reason="content_off"))
        assert list(tmp_path.glob("tmp/*/output/traces.jsonl"))
        hop.send_signal(signal.SIGINT)
        wait_until(lambda: not hop.running)
        assert hop.terminate() == 0
        assert f"{hop.admin_url}/metrics" in hop.output()
        assert "Traceback" not in hop.output()
    assert sink.requests == []
    assert not (tmp_path / "production").exists()
    assert list((tmp_path / "tmp").iterdir()) == []


def test_explicit_downstream_gets_the_announced_runs_marked(tmp_path, sink):
    with demo(tmp_path, "--forward", sink.url("http/protobuf")) as hop:
        hop.wait_until(lambda: {kind for kind, _ in announced(hop)} == KINDS)
        first = announced(hop)
        hop.wait_until(lambda: marked(sink) >= first)
        assert marked(sink) <= announced(hop)


def test_agents_alone_wait_for_their_endpoint(tmp_path, sink):
    sink.stop()
    command = [*DEMO, "--agents-only", sink.url("http/protobuf")]
    with Process(command, tmp_path / "agents.log") as agents:
        agents.wait_until(lambda: "Cannot send to" in agents.output())
        assert announced(agents) == set()
        sink.start()
        agents.wait_until(lambda: {kind for kind, _ in announced(agents)} == KINDS)
        assert agents.terminate() == 0
        assert {trace for _, trace in announced(agents)} <= {s.trace_id.hex() for s in sink.spans()}
    assert marked(sink) == set()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--agents-only", "127.0.0.1:4318"], "OTLP/HTTP URL"),
        (["--agents-only", "http://127.0.0.1:port"], "OTLP/HTTP URL"),
        (["--agents-only", "", "--grace", "1s"], "--grace does not apply"),
        (["--http-listen", "127.0.0.1:0"], "fixed --http-listen port"),
        (["--grace", "soon"], "--grace"),
    ],
)
def test_bad_flags_are_named(flags, cause):
    done = subprocess.run([*DEMO, *flags], capture_output=True, text=True, timeout=30)
    assert done.returncode == 2
    assert cause in done.stderr
    assert "Traceback" not in done.stderr
