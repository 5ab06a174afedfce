"""The hop, the processor and the plugin each catch every broken example and pass its fix."""

import os
import subprocess
import sys

import pytest

from tests.support.guarded import run_pytest
from tests.support.processes import REPOSITORY, Hop
from tests.support.random_runs import check_random_runs

FAULTS = {
    "thread_pool": "tool_span_detached",
    "lazy_parent": "child_before_parent",
    "outlived_timeout": "agent_truncated",
}
CASES = [(example, version) for example in FAULTS for version in ("broken", "fixed")]


def test_every_example_is_tested():
    found = {path.stem for path in (REPOSITORY / "examples").glob("*.py")}
    assert found - {"__init__", "common"} == FAULTS.keys()


@pytest.mark.parametrize(("example", "version"), CASES)
def test_the_hop_and_the_processor_agree(tmp_path, sink, example, version):
    expected = [FAULTS[example]] if version == "broken" else []
    flags = ("--forward", sink.url("http/protobuf"), "--settle", "200ms", "--grace", "1s")
    with Hop(tmp_path, *flags) as hop:
        inherited = {key: value for key, value in os.environ.items() if not key.startswith("OTEL_")}
        ran = subprocess.run(
            [sys.executable, "-m", f"examples.{example}", version],
            cwd=REPOSITORY,
            env={**inherited, "OTEL_EXPORTER_OTLP_ENDPOINT": hop.url("http/protobuf")},
            capture_output=True,
            text=True,
        )
        hop.wait_until(lambda: len(sink.spans()) == 4, what="the example's spans")
        verdict = "violated" if expected else "ok"
        hop.wait_until(lambda: hop.metric("spanguard_runs_total", verdict=verdict), what=verdict)
        counted = [s for s in hop.metrics() if s.name == "spanguard_findings_total" and s.value]
    assert [sample.labels["kind"] for sample in counted] == expected
    printed = [line.partition(":")[0] for line in ran.stdout.splitlines()]
    assert printed == ([f"error {kind}" for kind in expected] or ["No findings."])
    assert (ran.returncode, ran.stderr) == (len(expected), "")


def test_the_plugin_fails_each_broken_example_with_its_tree(tmp_path):
    source = f"from examples import {', '.join(FAULTS)}\n" + "".join(
        f"def test_{example}_{version}(spanguard): {example}.{version}()\n"
        for example, version in CASES
    )
    results = run_pytest(tmp_path, source)
    for example, kind in FAULTS.items():
        assert results[f"test_{example}_broken"].startswith(f"spanguard found {kind}\n")
        assert f"← {kind}" in results[f"test_{example}_broken"]
        assert results[f"test_{example}_fixed"] == ""


def test_ten_thousand_random_runs_are_whole_or_marked(tmp_path):
    check_random_runs(10_000, 1, tmp_path)
