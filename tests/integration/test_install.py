"""Installed outside the checkout, with only its declared dependencies, each distribution works.

Only protobuf is ever pinned here, so these tests get the versions that a user gets today.
"""

import json
import shutil
import subprocess
import sys
import venv
from zipfile import ZipFile

import pytest
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace.export import SpanExportResult

from tests.support.processes import REPOSITORY, Hop

APPLICATION = """
import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from spanguard.sdk import SpanguardProcessor, ToolSpanLossError, agent_run

def start_a_tool_early(provider=None):
    tool = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "early"}
    tracer = trace.get_tracer("app", tracer_provider=provider)
    with agent_run("helper", tracer_provider=provider):
        tracer.start_span("execute_tool early", attributes=tool, start_time=1).end()

def test_guard():
    provider = TracerProvider()
    with pytest.raises(ToolSpanLossError) as raised:
        with agent_run("helper", strict=True, tracer_provider=provider) as run:
            run.declare([("search", "c1"), ("search", "c2")])
            run.bind(str, tool="search", call_id="c1")()
    assert raised.value.call_ids == ["c2"]

def test_processor():
    found, provider = [], TracerProvider()
    provider.add_span_processor(SpanguardProcessor(found.append))
    start_a_tool_early(provider)
    provider.shutdown()
    assert [finding.kind for finding in found] == ["child_before_parent"]

def test_fixture(spanguard):
    spanguard.expect("child_before_parent")
    start_a_tool_early()

def test_repair():
    from opentelemetry.proto.trace.v1.trace_pb2 import Span
    from spanguard.otlp.repair import repaired
    broken = Span(events=[{"name": "~"}]).SerializeToString().replace(b"~", b"\\xff")
    assert Span.FromString(repaired(Span, broken)).events[0].name == "\\ufffd"
"""


def run(*command, cwd=None):
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


def pip(*arguments):
    """Run pip for the test's environment, which is quicker to make without a pip of its own."""
    return run(sys.executable, "-m", "pip", "--python", "venv", *arguments)


def install(*packages):
    pip("install", "--quiet", "--no-compile", *packages)


def run_application():
    assert "4 passed" in run("venv/bin/python", "-m", "pytest", "-Werror", "test_app.py")


@pytest.fixture
def scripts(tmp_path, monkeypatch):
    """Change to a folder with an application and an empty environment. Return the latter's bin."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    (tmp_path / "test_app.py").write_text(APPLICATION)
    venv.create("venv", symlinks=True)
    return tmp_path / "venv" / "bin"


@pytest.fixture
def source(tmp_path):
    """A copy of what git would commit, so that changes are tested before they are committed."""
    copy = tmp_path / "source"
    listed = run("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=REPOSITORY)
    for name in listed.split("\0"):
        if (REPOSITORY / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPOSITORY / name, copy / name)
    return copy


def wheel(source):
    # `build` makes the wheel from the sdist, which tests both.
    run(sys.executable, "-m", "build", cwd=source)
    (built,) = source.glob("dist/*.whl")
    return str(built)


def git_url(source):
    settings = ("user.name=test", "user.email=test@example.invalid", "commit.gpgsign=false")
    git = ("git", *(part for setting in settings for part in ("-c", setting)))
    for arguments in (("init", "-q"), ("add", "."), ("commit", "-qm", "Snapshot")):
        run(*git, *arguments, cwd=source)
    return f"git+{source.as_uri()}"


def test_the_sdk_alone_is_small_and_works_on_protobuf_5(scripts, source):
    install(f"{git_url(source)}#subdirectory=packages/sdk", "protobuf==5.*")
    shutil.rmtree(source)
    names = {path.name.partition("-")[0] for path in scripts.parent.rglob("*.dist-info")}
    assert {"spanguard_sdk", "protobuf"} <= names
    assert len(names) <= 15, names
    install("pytest")
    run_application()


def test_the_distributions_share_no_file_so_the_sdk_outlasts_the_hop(scripts, source):
    wheels = wheel(source / "packages/sdk"), wheel(source)
    sdk, full = (set(ZipFile(path).namelist()) for path in wheels)
    assert sdk.isdisjoint(full)
    # The hop's own dependencies are slow to install, and the SDK needs none of them.
    install(wheels[0], "pytest")
    install("--no-deps", wheels[1])
    run(scripts / "python", "-c", "import spanguard.server")
    run_application()
    pip("uninstall", "--yes", "spanguard")
    run_application()


@pytest.mark.parametrize("package", [wheel, git_url])
def test_serve_and_check_work_once_installed(tmp_path, scripts, source, played, package):
    install(package(source))
    shutil.rmtree(source)
    (site,) = scripts.parent.glob("lib/*/site-packages")
    (record,) = site.glob("spanguard-*.dist-info/RECORD")
    installed = {line.split("/")[0] for line in record.read_text().splitlines()}
    assert installed == {"..", record.parent.name, "spanguard", "spanguard_proto"}

    spans = [span for one in played for span in one.spans]
    hop = Hop(tmp_path, "--settle", "500ms", "--grace", "3s")
    hop.command[0] = str(scripts / "spanguard")
    with hop:
        exporter = OTLPSpanExporter(hop.url("http/protobuf") + "/v1/traces")
        assert exporter.export(spans) is SpanExportResult.SUCCESS
        hop.wait_until(lambda: hop.metric("spanguard_spans_forwarded_total") == len(spans))
        assert hop.metric("spanguard_tool_calls_total", outcome="lost") == 1
        assert hop.terminate() == 0

    output = hop.data_dir / "output" / "traces.jsonl"
    command = [scripts / "spanguard", "check", "--format", "json", output]
    checked = subprocess.run(command, capture_output=True, text=True, env=hop.env)
    assert (checked.returncode, checked.stderr) == (1, "")
    found = {(f["kind"], f["trace_id"]) for f in json.loads(checked.stdout)["findings"]}
    assert found == {
        (one.scenario.fault.name, one.trace_id) for one in played if one.scenario.fault
    }
    # The demo is the only command that imports OpenTelemetry's SDK.
    run(scripts / "python", "-c", "import spanguard.cli.demo", cwd=tmp_path)
