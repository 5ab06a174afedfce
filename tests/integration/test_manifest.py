"""With a manifest and no content, the spans that are dropped are errors, and nothing else is."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.integration.frameworks.model import scripted_model
from tests.support.environments import interpreter
from tests.support.node import node
from tests.support.processes import REPOSITORY, Hop

APPLICATIONS = Path(__file__).with_name("frameworks")
RUNS = int(os.environ.get("MANIFEST_RUNS", 60))


@pytest.fixture
def hop(tmp_path):
    with Hop(tmp_path, "--mode", "observe", "--settle", "300ms", "--grace", "2s") as hop:
        yield hop


def findings(hop, runs):
    hop.wait_until(lambda: hop.metric("spanguard_runs_total") >= runs, what="the verdicts")
    return hop.get("/api/findings", limit=1000).json()["findings"]


@pytest.mark.parametrize("framework", ["pydantic_ai", "langgraph", "openai_agents"])
def test_every_dropped_span_is_an_error_and_every_other_run_is_ok(hop, framework):
    python = interpreter(APPLICATIONS / "requirements.txt")
    with scripted_model() as model_url:
        env = {
            "OPENAI_BASE_URL": model_url,
            "OPENAI_API_KEY": "unused",
            "OTEL_EXPORTER_OTLP_ENDPOINT": hop.url("http/protobuf"),
            "LANGSMITH_TRACING": "false",
            "DO_NOT_TRACK": "1",
            "PYTHONPATH": f"{REPOSITORY}/service:{REPOSITORY}/proto_gen",
        }
        command = [python, APPLICATIONS / "lossy_app.py", framework, str(RUNS)]
        dropped = json.loads(subprocess.check_output(command, env=env, timeout=300))
    found = [finding for finding in findings(hop, RUNS) if finding["severity"] != "info"]
    reported = {f["evidence"].get("missing_span_id"): (f["kind"], f["cause"]) for f in found}
    damaged = len({trace for _, trace in dropped.values()})
    print(f"{framework}: {len(reported)} of {len(dropped)} spans; {RUNS - damaged} healthy runs")
    assert reported == {id_: (f"{role}_span_lost", "dropped") for id_, (role, _) in dropped.items()}
    assert len(found) == len(dropped) > RUNS / 4
    assert hop.metric("spanguard_runs_total", verdict="violated") == damaged
    assert hop.metric("spanguard_runs_total", verdict="ok") == RUNS - damaged


@pytest.mark.parametrize("limit", [[], ["20"]])
def test_the_processor_for_node(hop, limit):
    processor = REPOSITORY / "examples/node/manifest-processor.js"
    lost = node("manifest.js", processor, hop.url("http/protobuf") + "/v1/traces", *limit).strip()
    (finding,) = findings(hop, 3)
    assert (finding["cause"], finding["tool"], finding["call_id"]) == ("dropped", "né,1", "a;b")
    assert finding["evidence"]["missing_span_id"] == lost
    assert hop.metric("spanguard_runs_total", verdict="ok") == 2
