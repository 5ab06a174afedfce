import asyncio
import functools
import inspect
import json
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from opentelemetry import baggage, context, trace
from opentelemetry.sdk.trace import SpanLimits, TracerProvider
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF
from opentelemetry.trace import StatusCode

from spanguard.sdk import AgentSpanInvariantError, ToolSpanLossError, agent_run
from spanguard.sdk import run as run_module
from tests.support.guarded import FOREVER, Traced

TRUNCATED = "gen_ai.agent.truncated"


@pytest.fixture
def app():
    return Traced()


def fail():
    raise KeyError("no such order")


async def fetch(order: int = 1) -> str:
    """Fetch an order."""
    await asyncio.sleep(0)
    return trace.get_current_span().name


class Fetcher:
    async def __call__(self):
        return await fetch()


class Blocked:
    """A bound tool that runs on a thread until it is let go."""

    def __init__(self, run):
        self.go, started = threading.Event(), threading.Event()
        bound = run.bind(lambda: (started.set(), self.go.wait()), tool="slow", call_id="c1")
        self.thread = threading.Thread(target=bound, daemon=True)
        self.thread.start()
        started.wait()

    def finish(self):
        self.go.set()
        self.thread.join()


class TestSpans:
    def test_a_tool_on_another_thread_is_under_the_run_with_its_baggage(self, app):
        token = context.attach(baggage.set_baggage("user", "7"))
        with app.run(attributes={"team": "a"}) as run, ThreadPoolExecutor() as pool:
            seen = pool.submit(run.bind(baggage.get_all, tool="search", call_id="c1")).result()
        context.detach(token)
        tool, agent = app.spans
        assert (dict(seen), tool.parent) == ({"user": "7"}, agent.context)
        assert dict(tool.attributes) == {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": "search",
            "gen_ai.tool.call.id": "c1",
        }
        assert dict(agent.attributes) == {
            "gen_ai.operation.name": "invoke_agent",
            "gen_ai.agent.name": "helper",
            "team": "a",
        }
        assert not trace.get_current_span().get_span_context().is_valid

    @pytest.mark.parametrize(
        ("function", "is_async"),
        [
            (fetch, True),
            (functools.partial(fetch, 2), True),
            (Fetcher(), True),
            (functools.partial(Fetcher()), True),
            (lambda: fetch(), False),
            (lambda: asyncio.ensure_future(fetch()), False),
        ],
    )
    def test_the_span_lasts_as_long_as_the_awaited_work(self, app, function, is_async):
        async def agent():
            async with app.run() as run:
                bound = run.bind(function, tool="fetch")
                assert inspect.iscoroutinefunction(bound) == is_async
                pending = bound()
                assert not app.spans
                return await pending

        assert asyncio.run(agent()) == "execute_tool fetch"
        assert app.names == ["execute_tool fetch", "invoke_agent helper"]

    def test_a_returned_future_is_kept_and_followed(self, app):
        future = Future()
        with app.run() as run:
            assert run.bind(lambda: future, tool="remote")() is future
            assert not app.spans
            future.set_exception(KeyError())
        assert app.spans[0].attributes["error.type"] == "KeyError"

    def test_bind_keeps_metadata_and_names_the_tool(self, app):
        with app.run() as run:
            bound = run.bind(fetch)
            assert (bound.__name__, bound.__doc__) == ("fetch", "Fetch an order.")
            assert inspect.signature(bound) == inspect.signature(fetch)
            assert asyncio.run(bound()) == "execute_tool fetch"

    def test_exceptions_are_recorded_and_a_retry_is_one_call(self, app):
        attempts = iter([fail, str, fail])

        def agent():
            with app.run(strict=True) as run:
                run.declare("lookup", call_id="c1")
                bound = run.bind(lambda: next(attempts)(), tool="lookup", call_id="c1")
                with pytest.raises(KeyError):
                    bound()
                bound()
                fail()

        with pytest.raises(KeyError):
            agent()
        assert [(s.status.status_code, [e.name for e in s.events]) for s in app.spans] == [
            (StatusCode.ERROR, ["exception"]),
            (StatusCode.UNSET, []),
            (StatusCode.ERROR, ["exception"]),
        ]
        assert app.kinds() == []

    @pytest.mark.parametrize(
        "provider",
        [trace.ProxyTracerProvider(), trace.NoOpTracerProvider(), TracerProvider(ALWAYS_OFF)],
    )
    def test_strict_mode_works_with_nothing_recorded(self, provider):
        def agent():
            with agent_run("a", strict=True, tracer_provider=provider) as run:
                run.declare([{"name": "a", "id": "c1"}, {"name": "b", "id": "c2"}])
                assert run.bind(lambda: 5, tool="a", call_id="c1")() == 5

        with pytest.raises(ToolSpanLossError) as raised:
            agent()
        assert raised.value.call_ids == ["c2"]

    def test_a_fault_in_telemetry_does_not_reach_the_application(self, caplog):
        broken = SimpleNamespace(start_span=lambda *args, **kwargs: fail())

        class Provider(trace.NoOpTracerProvider):
            def get_tracer(self, *args):
                return broken

        with agent_run("a", tracer_provider=Provider()) as run:
            run.declare(object())
            assert run.bind(lambda: 5)() == 5
        assert "could not start" in caplog.text
        assert "cannot read a tool call" in caplog.text

    @pytest.mark.parametrize("timeout", [-1, float("inf"), float("nan"), None, "5s"])
    def test_a_wrong_timeout_is_named(self, timeout):
        with pytest.raises(ValueError, match="drain_timeout"):
            agent_run("a", drain_timeout=timeout)


class TestDrain:
    def test_work_that_is_still_queued_is_waited_for(self, app):
        go = threading.Event()
        with ThreadPoolExecutor(1) as pool, app.run() as run:
            pool.submit(go.wait)
            pool.submit(run.bind(str, tool="queued"))
            threading.Timer(0.01, go.set).start()
        assert app.names == ["execute_tool queued", "invoke_agent helper"]
        assert TRUNCATED not in app.spans[1].attributes

    def test_the_async_drain_lets_the_loop_run_tasks_and_nested_runs(self, app):
        async def inner(started):
            async with app.run("inner") as run, run.tool("deep"):
                started.set()
                for _ in range(20):
                    await asyncio.sleep(0)

        async def agent():
            async with app.run() as run:
                started = asyncio.Event()
                tasks = [asyncio.create_task(inner(started))]
                await started.wait()
                bound = run.bind(fetch)
                await bound()
                tasks.append(asyncio.create_task(bound()))

        asyncio.run(agent())
        assert app.names[2:] == ["execute_tool deep", "invoke_agent inner", "invoke_agent helper"]
        assert not any(TRUNCATED in span.attributes for span in app.spans)

    def test_a_timeout_marks_the_run_and_its_late_tools_are_no_error(self, app):
        app.teach_baseline()
        with app.run(drain_timeout=0) as run:
            run.declare([{"name": "slow", "id": "c1"}, {"name": "queued", "id": "c2"}])
            slow, queued = Blocked(run), run.bind(str, tool="queued", call_id="c2")
        assert run.truncated
        assert app.spans[-1].attributes[TRUNCATED] is True
        assert app.kinds() == []
        slow.finish()
        queued()
        assert app.kinds(late_tolerance="0ms", severity="info") == ["agent_truncated"] * 2
        assert app.kinds(late_tolerance="0ms") == []

    def test_a_tool_after_a_complete_run_is_logged_and_stays_its_child(self, app, caplog):
        with app.run() as run:
            pass
        with run.tool("late"):
            pass
        assert "starts after run 'helper' has closed" in caplog.text
        assert app.kinds(late_tolerance="0ms") == ["agent_truncated"]

    @pytest.mark.parametrize("during_drain", [False, True])
    def test_cancellation_marks_the_run_and_propagates(self, app, during_drain):
        async def agent(tools, ready):
            async with app.run(strict=True) as run:
                tools.append(Blocked(run))
                ready.set()
                if not during_drain:
                    await asyncio.Event().wait()

        async def cancel():
            tools, ready = [], asyncio.Event()
            task = asyncio.create_task(agent(tools, ready))
            await ready.wait()
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            tools[0].finish()

        asyncio.run(cancel())
        assert app.spans[0].attributes[TRUNCATED] is True
        assert app.spans[0].attributes["error.type"] == "CancelledError"

    def test_an_interrupt_during_the_drain_marks_the_run_and_propagates(self, app, monkeypatch):
        def interrupt(event, timeout):
            raise KeyboardInterrupt

        run = app.run(strict=True)
        waiting = run.bind(str)
        monkeypatch.setattr(threading.Event, "wait", interrupt)
        with pytest.raises(KeyboardInterrupt), run:
            pass
        monkeypatch.undo()
        assert app.spans[0].attributes[TRUNCATED] is True
        assert waiting() == ""

    def test_calls_that_can_never_start_are_not_waited_for(self, app):
        async def agent():
            async with app.run() as run:
                run.declare([{"name": name} for name in ("dropped", "future", "task", "lazy")])
                run.bind(str, tool="dropped")
                kept, future = run.bind(str, tool="future"), Future()
                future.add_done_callback(kept.release)
                future.cancel()
                tasks = [
                    asyncio.create_task(run.bind(fetch, tool="task")()),
                    asyncio.create_task(run.bind(lambda: fetch(), tool="lazy")()),
                ]
                for task in tasks:
                    task.cancel()
            return run

        app.teach_baseline()
        assert not asyncio.run(asyncio.wait_for(agent(), FOREVER / 2)).truncated
        reasons = {
            event.attributes["gen_ai.tool.name"]: event.attributes["spanguard.reason"]
            for event in app.spans[-1].events
        }
        assert reasons == {"dropped": "never_called", "future": "released", "task": "never_called"}
        assert app.kinds() == []

    def test_an_awaitable_that_is_dropped_after_the_close_still_ends_its_span(self, app):
        with app.run(drain_timeout=0) as run:
            pending = run.bind(lambda: fetch(), tool="lazy")()
        pending.close()
        del pending
        assert app.names == ["invoke_agent helper", "execute_tool lazy"]

    def test_a_plain_with_does_not_wait_for_the_loop_that_it_blocks(self, app):
        async def agent():
            with app.run() as run:
                tasks = [asyncio.create_task(run.bind(fetch)())]
                await asyncio.sleep(0)
                tasks.append(asyncio.create_task(run.bind(fetch)()))
            await asyncio.gather(*tasks)
            return run

        assert asyncio.run(agent()).truncated


class TestDeclare:
    @pytest.mark.parametrize(
        "source",
        [
            {"id": "c1", "type": "function", "function": {"name": "f", "arguments": "secret"}},
            [SimpleNamespace(id="c1", function=SimpleNamespace(name="f", arguments="secret"))],
            {"type": "function_call", "id": "fc_9", "call_id": "c1", "name": "f"},
            [{"type": "text", "text": "secret"}, {"type": "tool_use", "id": "c1", "name": "f"}],
            SimpleNamespace(tool_name="f", tool_call_id="c1", args="secret"),
            {"role": "assistant", "name": "bot", "tool_calls": [{"id": "c1", "name": "f"}]},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c1", "name": "f"}]},
        ],
    )
    def test_only_names_and_ids_are_recorded(self, app, source):
        with app.run() as run:
            run.declare(source)
            run.declare(None)
            run.declare({"role": "assistant", "content": "secret"})
        assert json.loads(app.spans[0].attributes["gen_ai.output.messages"]) == [
            {"role": "assistant", "parts": [{"type": "tool_call", "id": "c1", "name": "f"}]}
        ]

    def test_the_baseline_decides_for_the_hop(self, app):
        with app.run() as run:
            run.declare("search", call_id="c1")
        assert app.kinds(severity="info") == ["tool_span_unconfirmed"]
        app.teach_baseline()
        assert app.kinds() == ["tool_span_lost"]

    def test_skipped_calls_and_those_of_a_failed_run_are_not_lost(self, app):
        def agent():
            with app.run(strict=True) as run:
                run.declare([{"name": "a", "id": "c1"}, {"name": "b", "id": "c2"}])
                run.skip("a", call_id="c1", reason="cached")
                fail()

        app.teach_baseline()
        with pytest.raises(KeyError):
            agent()
        assert app.kinds() == []

    def test_a_live_call_does_not_use_up_the_excuse_of_its_namesake(self, app):
        app.teach_baseline()
        run = app.run(drain_timeout=0)
        run.declare([{"name": "slow", "id": "c1"}, {"name": "slow", "id": "c2"}])
        slow = Blocked(run)
        with pytest.raises(KeyError), run:
            fail()
        assert app.kinds() == []
        slow.finish()

    def test_limits_never_make_a_call_look_lost(self, monkeypatch):
        monkeypatch.setattr(run_module, "MAX_CALLS", 4)
        app = Traced(span_limits=SpanLimits(max_events=2))
        app.teach_baseline()
        for size in (3, 6):
            with app.run(strict=True) as run:
                for number in range(size):
                    run.declare(f"tool{number}")
                    run.skip(f"tool{number}")
        assert app.kinds() == []


class TestStrict:
    def test_a_tool_before_the_run(self, app):
        with pytest.raises(AgentSpanInvariantError, match="before run"):
            app.run(strict=True).bind(str)()
        run = app.run()
        run.bind(str)()
        with run:
            pass
        assert app.spans[1].start_time <= app.spans[0].start_time

    def test_a_close_over_a_live_tool_ends_the_span_and_raises(self, app):
        run = app.run(strict=True, drain_timeout=0)
        with pytest.raises(AgentSpanInvariantError, match="'slow' in flight"), run:
            slow = Blocked(run)
        slow.finish()
        assert app.spans[0].attributes[TRUNCATED] is True

    def test_the_applications_exception_wins(self, app):
        run = app.run(strict=True, drain_timeout=0)
        run.declare("lost")
        waiting = run.bind(str)
        with pytest.raises(KeyError), run:
            fail()
        assert (run.truncated, waiting()) == (True, "")

    def test_lost_calls_are_what_no_span_or_skip_covers(self, app):
        def agent():
            with app.run(strict=True) as run:
                run.declare([{"name": "search", "id": f"c{n}"} for n in range(5)], "researcher")
                run.bind(str, tool="search", call_id="c0")()
                run.skip("search", call_id="c1")
                app.tool_span("search", "c2").end()
                run.bind(str, tool="search", call_id="c3")
                with app.run("researcher"):
                    pass

        with pytest.raises(ToolSpanLossError) as raised:
            agent()
        assert raised.value.call_ids == ["c3", "c4"]

    @pytest.mark.parametrize(
        ("make", "words"),
        [
            (lambda app: app.tool_span("early", "c1", start_time=1).end(), "before its run"),
            (lambda app: app.tool_span("open", "c1"), "after its run"),
        ],
    )
    def test_other_instrumentations_tool_spans_are_held_to_the_run(self, app, make, words):
        with pytest.raises(AgentSpanInvariantError, match=words), app.run(strict=True):
            make(app)
