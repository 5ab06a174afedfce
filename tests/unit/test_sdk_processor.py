import logging
import os
import random
import threading
import tracemalloc
from collections import Counter

import pytest
from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan

from spanguard.demo.agents import Agents
from spanguard.demo.scenarios import BROKEN, HEALTHY
from spanguard.sdk import Policy, Rule, SpanguardProcessor
from spanguard.sdk.capture import as_request
from spanguard.sdk.checker import InProcessChecker
from tests.support.guarded import Traced
from tests.support.rig import findings

CALL = "call_0123456789abcdef01234567"


@pytest.fixture
def make():
    """Return an application whose processor has a clock that stands still, and its findings."""
    made = []

    def make(on_finding=None, **options):
        found = []
        made.append(SpanguardProcessor(on_finding or found.append, **{"clock": float} | options))
        app = Traced(made[-1])
        app.processor, app.found = made[-1], found
        return app

    yield make
    for processor in made:
        processor.shutdown()


def kinds(found):
    return sorted(finding.kind for finding in found if finding.severity != "info")


def lose_a_call(app):
    with app.run() as run:
        run.declare("search", call_id=CALL)


def start_early(app, name="early"):
    with app.run():
        app.tool_span(name, "c1", start_time=1).end()


def played(rounds=1):
    agents = Agents(random.Random(0))
    return [agents.play(scenario) for _ in range(rounds) for scenario in HEALTHY | BROKEN]


def test_no_callback_means_logging(caplog):
    processor = SpanguardProcessor(on_finding=None)
    start_early(Traced(processor))
    processor.shutdown()
    assert "child_before_parent" in caplog.text


def test_a_callback_that_would_never_run_is_refused():
    async def report(finding):
        pass

    for callback in (report, []):
        with pytest.raises(TypeError, match="plain function"):
            SpanguardProcessor(callback)


def test_a_callback_that_exits_loses_no_later_finding(make):
    seen = []

    def stop(finding):
        seen.append(finding)
        raise SystemExit

    app = make(stop)
    start_early(app)
    start_early(app)
    assert app.processor.force_flush()
    assert kinds(seen) == ["child_before_parent"] * 2


def test_it_finds_what_check_finds_each_once(make):
    app, spans = make(), [span for run in played() for span in run.spans]
    for _ in range(2):
        for span in spans:
            app.processor.on_end(span)
        assert app.processor.force_flush()
    flushed = list(app.found)
    app.processor.shutdown()
    expected = [f for f in findings(as_request(spans).body) if f.severity != "info"]
    assert Counter(f.id for f in app.found if f.severity != "info") == {f.id: 1 for f in expected}
    assert {"tool_span_lost", "tool_span_detached"} <= set(kinds(flushed))


def test_an_absence_waits_for_grace_and_a_flush_does_not_judge_an_open_run(make):
    app, checker = Traced(), InProcessChecker(Policy(), 2, 30, 2**20, 0)
    app.teach_baseline()
    checker.add(as_request(app.spans), 0)
    checker.step(3)
    lose_a_call(app)
    checker.add(as_request(app.spans[-1:]), 3)
    assert kinds(checker.step(32)) == []
    assert kinds(checker.step(34)) == ["tool_span_lost"]

    app = make()
    with app.run() as run:
        run.bind(str, tool="search", call_id=CALL)()
        app.processor.force_flush()
    app.processor.shutdown()
    assert app.found == []


def test_a_flush_does_not_call_a_running_tool_lost(make):
    app = make()
    app.teach_baseline()
    with app.run() as run:
        run.declare("search", call_id=CALL)
        running = app.tool_span("search", CALL)
    app.processor.force_flush()
    assert kinds(app.found) == []
    running.end(running.start_time + 10**10)
    app.processor.force_flush()
    assert kinds(app.found) == ["agent_truncated"]


def test_shutdown_judges_a_run_whose_span_never_ended(make):
    app = make()
    parent = trace.set_span_in_context(app.tracer.start_span("never ended"), Context())
    app.tool_span("search", "c1", context=parent).end()
    app.processor.force_flush()
    assert kinds(app.found) == []
    app.processor.shutdown()
    assert kinds(app.found) == ["parent_missing"]


def test_findings_are_logged_as_text_without_a_flush(caplog):
    logged = threading.Event()
    caplog.handler.addFilter(lambda record: logged.set() or True)
    processor = SpanguardProcessor(settle=0, max_queue_size=2)
    start_early(Traced(processor), "a\x1b[2J")
    assert logged.wait(30)
    processor.shutdown()
    ((name, level, message),) = caplog.record_tuples
    assert (name, level) == ("spanguard.sdk", logging.ERROR)
    assert message.startswith(r"child_before_parent: The span of tool a\x1b[2J starts")


def test_a_policy_applies_and_a_failing_callback_stops_nothing(make, caplog):
    rule = Rule(severity={"child_before_parent": "warning"})
    app = make(lambda finding: {}[finding.severity], policy=Policy(rules=(rule,)))
    start_early(app)
    start_early(app)
    assert app.processor.force_flush()
    assert caplog.text.count("KeyError: 'warning'") == 2


@pytest.mark.parametrize("how", ["full queue", "unreadable"])
def test_a_span_that_it_missed_is_never_called_lost(make, how):
    app = make(max_queue_size=64)
    app.teach_baseline()
    app.processor.force_flush()
    # Holding the lock keeps the processor's thread from emptying the queue.
    with app.processor._lock, app.run() as run:
        run.declare("search", call_id=CALL)
        for _ in range(64 if how == "full queue" else 0):
            app.tracer.start_span("filler").end()
        app.tool_span("search", CALL).end()
        if how == "unreadable":
            app.processor.on_end(ReadableSpan("no context"))
        app.processor.force_flush()
    app.processor.shutdown()
    assert (kinds(app.found), app.processor.unseen) == ([], 1 if how == "full queue" else 2)


def test_memory_stays_bounded_and_forgetting_blames_nothing():
    app, checker = Traced(), InProcessChecker(Policy(), 2, 30, 2**17, 0)
    app.teach_baseline()
    runs = [app.run() for _ in range(1200)]
    for number, run in enumerate(runs):
        with run:
            run.declare("search", call_id=f"{CALL}{number}")
            run.bind(str, tool="search", call_id=f"{CALL}{number}")()
    # Every tool span comes long before its run's, and is forgotten by then.
    spans = sorted(app.spans, key=lambda span: span.name == "invoke_agent helper")
    batches = [as_request(spans[n : n + 50]) for n in range(0, len(spans), 50)]
    sizes = []
    tracemalloc.start()
    for now, batch in enumerate(batches):
        checker.add(batch, now * 10)
        assert kinds(checker.step(now * 10)) == []
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    checker.detector.finish(end := len(batches) * 10)
    assert kinds(checker.step(end)) == []
    assert sizes[-1] - sizes[len(sizes) // 4] < 2**19


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
def test_a_forked_child_judges_only_its_own_spans(make):
    app = make()
    start_early(app, "in the parent")
    with app.run() as run:
        if not (child := os.fork()):
            status = 1
            try:
                run.bind(str, tool="under the parent's run")()
                token = trace.context_api.attach(Context())
                start_early(app, "in the child")
                trace.context_api.detach(token)
                app.processor.shutdown()
                status = [finding.tool for finding in app.found] != ["in the child"]
            finally:
                os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    app.processor.shutdown()
    assert [finding.tool for finding in app.found] == ["in the parent"]


def test_a_wrong_setting_is_named():
    with pytest.raises(ValueError, match="max_queue_size"):
        SpanguardProcessor(max_queue_size=0)
