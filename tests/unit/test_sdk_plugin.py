"""The global provider can be set only once, so each case is a pytest process of its own."""

import json
import subprocess
import sys
import textwrap

import pytest

from tests.support.guarded import run_pytest

PRELUDE = """
import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from spanguard.sdk import Policy, Rule, agent_run

TOOL = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "early"}

def broken(provider=None):
    tracer = trace.get_tracer("app", tracer_provider=provider)
    with agent_run("helper", tracer_provider=provider):
        tracer.start_span("execute_tool early", attributes=TOOL, start_time=1).end()
"""
SERVER = (
    *("grpc", "fastapi", "uvicorn", "aiohttp", "sqlalchemy", "prometheus_client"),
    *("spanguard.server", "spanguard.receive", "spanguard.export", "spanguard.server.admin"),
)


def outcomes(folder, source):
    return run_pytest(folder, PRELUDE + textwrap.dedent(source))


def loaded_by(code):
    code += "; import json, sys; print(json.dumps(list(sys.modules)))"
    return set(json.loads(subprocess.check_output([sys.executable, "-c", code])))


def test_the_sdk_loads_no_server_code():
    loaded = loaded_by("from spanguard.sdk import *; import spanguard.sdk.strict")
    assert "spanguard.sdk.processor" in loaded
    assert loaded.isdisjoint(SERVER)


def test_the_entry_point_loads_nothing_else():
    added = loaded_by("import pytest, spanguard.sdk.pytest_plugin") - loaded_by("import pytest")
    assert added == {"spanguard", "spanguard.sdk", "spanguard.sdk.pytest_plugin"}


def test_the_fixture_fails_the_test_itself_and_only_when_asked(tmp_path):
    results = outcomes(
        tmp_path,
        """
        def test_unasked():
            broken()
            assert isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)

        def test_asked_late(request):
            request.getfixturevalue("spanguard")
            broken()

        def test_broken(spanguard):
            broken()

        def test_next_starts_afresh(spanguard):
            assert spanguard.spans == []
            spanguard.expect_no_run()

        def test_no_run(spanguard):
            pass

        def test_expected(spanguard):
            spanguard.expect("child_before_parent")
            broken()
            assert [finding.tool for finding in spanguard.findings] == ["early"]

        def test_expected_in_vain(spanguard):
            spanguard.expect_no_run()
            spanguard.expect("tool_span_lost")

        def test_misspelt(spanguard):
            spanguard.expect("lost")

        def test_own_failure(spanguard):
            broken()
            raise KeyError("mine")

        def test_policy(spanguard):
            spanguard.policy = Policy(rules=(Rule(severity={"child_before_parent": "info"}),))
            broken()

        def test_own_provider(spanguard):
            spanguard.watch(provider := TracerProvider())
            broken(provider)

        def test_tool_still_open(spanguard):
            with agent_run("helper"):
                trace.get_tracer("app").start_span("execute_tool early", attributes=TOOL)
        """,
    )
    expected = {
        "test_asked_late": "spanguard found child_before_parent",
        "test_broken": "└─ execute_tool early",
        "test_expected_in_vain": "spanguard expected tool_span_lost, but found nothing",
        "test_no_run": "spanguard saw no agent run",
        "test_misspelt": "unknown kind 'lost'",
        "test_own_failure": "KeyError: 'mine'",
        "test_own_provider": "← child_before_parent",
        "test_tool_still_open": "← agent_truncated",
    }
    assert len(results) == 12
    assert {name for name, failure in results.items() if failure} == expected.keys()
    assert [name for name, words in expected.items() if words not in results[name]] == []


@pytest.mark.parametrize("scope", ["session", "function"])
def test_the_users_provider_is_kept_and_goes_on_exporting(tmp_path, scope):
    source = f"""
        @pytest.fixture(scope="{scope}")
        def exporter():
            provider, exporter = TracerProvider(), InMemorySpanExporter()
            provider.add_span_processor(SimpleSpanProcessor(exporter))
            trace.set_tracer_provider(provider)
            return exporter

        def test_both(spanguard, exporter):
            spanguard.expect("child_before_parent")
            broken()
            assert len(exporter.get_finished_spans()) == len(spanguard.spans) == 2
        """
    assert outcomes(tmp_path, source) == {"test_both": ""}
