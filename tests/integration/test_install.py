"""Installed outside the checkout, with only its declared dependencies, the commands work.

Nothing is pinned here, so these tests get the versions that a user gets today.
"""

import json
import shutil
import subprocess
import sys

import pytest
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace.export import SpanExportResult

from tests.support.processes import REPOSITORY, Hop


def run(*command, cwd):
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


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


@pytest.mark.parametrize("package", [wheel, git_url])
def test_serve_and_check_work_once_installed(tmp_path, monkeypatch, source, played, package):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    scripts = tmp_path / "venv" / "bin"
    run(sys.executable, "-m", "venv", scripts.parent, cwd=tmp_path)
    run(scripts / "pip", "install", "--quiet", "--no-compile", package(source), cwd=tmp_path)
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
    # The demo is the only command that imports the SDK.
    run(scripts / "python", "-c", "import spanguard.cli.demo", cwd=tmp_path)
