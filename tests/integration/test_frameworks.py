"""Real frameworks talk to a scripted model and export into the hop with their own exporters."""

import subprocess
from collections import Counter
from pathlib import Path

import pytest

from tests.integration.frameworks.model import scripted_model
from tests.support.environments import interpreter
from tests.support.processes import Hop
from tests.support.prometheus import Prometheus
from tests.support.sink import Sink

APPLICATIONS = Path(__file__).with_name("frameworks")
PROTOCOLS = {"pydantic_ai_app": "http/protobuf", "langgraph_app": "grpc"}


@pytest.fixture(scope="module")
def python():
    return interpreter(Path(__file__).with_name("frameworks") / "requirements.txt")


@pytest.fixture
def sink():
    with Sink() as sink:
        yield sink


@pytest.fixture
def hop(tmp_path, sink):
    forward = ("--forward", sink.url("grpc"), "--forward-protocol", "grpc")
    with Hop(tmp_path, *forward, "--settle", "500ms", "--grace", "5s") as hop:
        yield hop


@pytest.fixture
def run(python, hop):
    """Run an application's scenario, and wait until the hop has judged and delivered it all."""

    def is_done():
        received = hop.metric("spanguard_spans_received_total")
        forwarded = hop.metric("spanguard_spans_forwarded_total")
        return hop.metric("spanguard_runs_total") and received == forwarded

    def run(application, scenario):
        with scripted_model() as model_url:
            # Nothing is inherited, so no developer's key, proxy or tracing service is used.
            env = {
                "OPENAI_BASE_URL": model_url,
                "OPENAI_API_KEY": "unused",
                "OTEL_EXPORTER_OTLP_ENDPOINT": hop.url(PROTOCOLS[application]),
                "OTEL_SERVICE_NAME": application,
                "LANGSMITH_TRACING": "false",
                "DO_NOT_TRACK": "1",
            }
            command = [python, APPLICATIONS / f"{application}.py", scenario]
            subprocess.run(command, env=env, check=scenario != "killed", timeout=120)
        hop.wait_until(is_done, what="a verdict and the delivery of every span")

    return run


def counts(hop, name, *labels):
    """A counter's totals above zero, by the values of these labels joined with slashes."""
    totals = Counter()
    for sample in hop.metrics():
        if sample.name == f"spanguard_{name}_total" and sample.value:
            totals["/".join(sample.labels[label] for label in labels)] += sample.value
    return totals


def attributes(span):
    return {attribute.key: attribute.value for attribute in span.attributes}


def marks(sink):
    """The kinds of finding that each marked span carries, by the span's name."""
    return {
        span.name: [kind.string_value for kind in kinds.array_value.values]
        for span in sink.spans()
        if (kinds := attributes(span).get("spanguard.findings")) is not None
    }


def only(sink, name):
    (span,) = (span for span in sink.spans() if span.name == name)
    return span


@pytest.mark.parametrize(
    ("application", "tool_span"),
    [("pydantic_ai_app", "execute_tool quick_weather"), ("langgraph_app", "get_weather")],
)
def test_healthy_run_is_ok_and_leaves_unmarked(run, hop, sink, application, tool_span):
    run(application, "healthy")

    assert counts(hop, "runs", "service_name", "verdict") == {f"{application}/ok": 1}
    assert counts(hop, "tool_calls", "outcome") == {"matched": 2}
    assert counts(hop, "findings", "kind") == {}
    spans = sink.spans()
    assert len(spans) == hop.metric("spanguard_spans_received_total")
    assert [span.name for span in spans].count(tool_span) == 2
    assert [key for span in spans for key in attributes(span) if "spanguard" in key] == []


def test_pydantic_ai_tool_that_outlives_a_timeout_truncates_its_run(run, hop, sink):
    run("pydantic_ai_app", "timeout")

    assert counts(hop, "runs", "agent", "verdict") == {"forecaster/violated": 1}
    assert counts(hop, "findings", "kind", "severity") == {"agent_truncated/error": 1}
    assert marks(sink) == {
        "invoke_agent forecaster": ["agent_truncated"],
        "execute_tool stuck_weather": ["agent_truncated"],
    }
    assert attributes(only(sink, "invoke_agent forecaster"))["gen_ai.agent.truncated"].bool_value


def test_langgraph_tool_in_a_thread_pool_is_detached_and_not_lost(run, hop, sink):
    run("langgraph_app", "thread-pool")

    assert counts(hop, "runs", "verdict") == {"violated": 1}
    assert counts(hop, "tool_calls", "outcome") == {"detached": 1}
    assert counts(hop, "findings", "kind", "severity") == {"tool_span_detached/error": 1}
    assert counts(hop, "causes", "cause") == {"context_lost": 1}
    assert marks(sink)["forecaster"] == ["tool_span_detached"]
    agent, tool = only(sink, "forecaster"), only(sink, "get_weather")
    assert tool.trace_id != agent.trace_id
    assert attributes(agent)["spanguard.unaccounted_time_ms"].double_value > 0


@pytest.mark.parametrize(
    ("scenario", "alert", "cause"),
    [
        ("overflow", "SpanguardToolSpanLoss", "queue_overflow"),
        ("killed", "SpanguardRunSpansMissing", "process_exited"),
    ],
)
def test_damage_at_the_source_fires_an_alert_and_is_never_ok(
    run, hop, sink, tmp_path, scenario, alert, cause
):
    with Prometheus(tmp_path / "prometheus", hop) as prometheus:
        run("pydantic_ai_app", scenario)
        firing = f'ALERTS{{alertname="{alert}", alertstate="firing"}}'
        hop.wait_until(lambda: prometheus.query(firing), 90, alert)
    causes = counts(hop, "causes", "cause")
    assert causes.most_common(1)[0][0] == cause
    assert causes.keys() <= {cause, "unknown"}
    # A whole run has its own span, two model spans and two tool spans.
    sizes = Counter(span.trace_id for span in sink.spans()).values()
    whole = sum(size == 5 for size in sizes)
    assert hop.metric("spanguard_runs_total", verdict="ok") == whole < len(sizes)
