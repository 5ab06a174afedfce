"""Plays one scenario through the SDK and returns its spans.

Nothing sleeps: a scenario starts a few seconds ago, and its spans are given their times.
"""

import json
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Final

from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_ON
from opentelemetry.trace import Span, SpanKind, Tracer, set_span_in_context

from spanguard import __version__
from spanguard.demo.scenarios import Scenario, Service
from spanguard.model import kinds
from spanguard.model.policy import MS

# Longer than any scenario, so that its spans end in the past.
_HEAD_START: Final = 5000 * MS
_MODEL: Final = "demo-model"

Message = dict[str, Any]


@dataclass(frozen=True)
class Played:
    scenario: Scenario
    trace_id: str
    # In the order in which they ended. A detached tool span is among them.
    spans: tuple[ReadableSpan, ...]


class Agents:
    """Has one tracer provider for each simulated process, and leaves the global one alone."""

    def __init__(self, rng: random.Random) -> None:
        self._rng = rng
        self._ended = InMemorySpanExporter()
        self._tracers: dict[Service, Tracer] = {}

    def play(self, scenario: Scenario, not_before: int = 0) -> Played:
        start = max(not_before, time.time_ns() - _HEAD_START)
        play = _Play(self._tracer(scenario.service), scenario, self._rng, start)
        trace_id = play.request()
        spans = sorted(self._ended.get_finished_spans(), key=lambda span: span.end_time or 0)
        self._ended.clear()
        return Played(scenario, f"{trace_id:032x}", tuple(spans))

    def _tracer(self, service: Service) -> Tracer:
        if service not in self._tracers:
            attributes = {
                "service.name": service.name,
                "service.version": service.version,
                "service.namespace": "spanguard-demo",
                "service.instance.id": f"{service.name}-{self._rng.randbytes(4).hex()}",
                "deployment.environment.name": "demo",
            }
            provider = TracerProvider(ALWAYS_ON, Resource(attributes), shutdown_on_exit=False)
            provider.add_span_processor(SimpleSpanProcessor(self._ended))
            self._tracers[service] = provider.get_tracer("spanguard.demo", __version__)
        return self._tracers[service]


def _message(role: str, **part: object) -> Message:
    return {"role": role, "parts": [part]}


class _Play:
    def __init__(self, tracer: Tracer, scenario: Scenario, rng: random.Random, start: int) -> None:
        self._tracer, self._scenario, self._rng = tracer, scenario, rng
        self._now = start
        self._history = [_message("user", type="text", content="Where is order 1042?")]
        self._usage: list[tuple[int, int]] = []

    def _spend(self, least_ms: int, most_ms: int) -> None:
        self._now += self._rng.randint(least_ms * MS, most_ms * MS)

    @contextmanager
    def _span(
        self,
        name: str,
        parent: Span | None,
        attributes: dict[str, Any],
        kind: SpanKind = SpanKind.INTERNAL,
        *,
        late_start: int = 0,
        late_end: int = 0,
    ) -> Iterator[Span]:
        context = Context() if parent is None else set_span_in_context(parent, Context())
        start = self._now + late_start
        span = self._tracer.start_span(name, context, kind, attributes, start_time=start)
        self._spend(1, 2)
        yield span
        span.end(self._now + late_end)
        self._spend(1, 2)

    def request(self) -> int:
        """Serve one HTTP request, and return its trace id."""
        method, route = ("POST", "/chat") if self._scenario.service.agent else ("GET", "/orders")
        http = {"http.request.method": method, "http.route": route}
        with self._span(f"{method} {route}", None, http, SpanKind.SERVER) as root:
            query = {"db.system.name": "postgresql", "db.collection.name": "orders"}
            with self._span("SELECT orders", root, query, SpanKind.CLIENT):
                self._spend(2, 20)
            if self._scenario.service.agent:
                self._run(root)
            root.set_attribute("http.response.status_code", 200)
        return root.get_span_context().trace_id

    def _run(self, root: Span) -> None:
        service, tools, fault = self._scenario
        attributes = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": service.agent}
        lazily = 200 * MS if fault is kinds.BEFORE_PARENT else 0
        with self._span(
            f"invoke_agent {service.agent}", root, attributes, late_start=lazily
        ) as run:
            for tool in tools:
                call_id = f"call_{self._rng.randbytes(12).hex()}"
                self._chat(run, type="tool_call", id=call_id, name=tool, arguments={"order": 1042})
                self._tool(root, run, tool, call_id)
            self._chat(run, type="text", content="It ships tomorrow.")
            counted = self._usage[-1:] if fault is kinds.USAGE else self._usage
            run.set_attribute("gen_ai.usage.input_tokens", sum(used for used, _ in counted))
            run.set_attribute("gen_ai.usage.output_tokens", sum(made for _, made in counted))

    def _chat(self, run: Span, **part: object) -> None:
        finish = "tool_call" if part["type"] == "tool_call" else "stop"
        answer = _message("assistant", **part)
        usage = 200 * len(self._history) + self._rng.randint(0, 99), self._rng.randint(20, 120)
        attributes = {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": "demo",
            "gen_ai.request.model": _MODEL,
            "gen_ai.response.finish_reasons": [finish],
            "gen_ai.usage.input_tokens": usage[0],
            "gen_ai.usage.output_tokens": usage[1],
        }
        if self._scenario.service.records_content:
            attributes["gen_ai.input.messages"] = json.dumps(self._history)
            attributes["gen_ai.output.messages"] = json.dumps([answer | {"finish_reason": finish}])
        with self._span(f"chat {_MODEL}", run, attributes, SpanKind.CLIENT):
            self._spend(300, 700)
        self._history.append(answer)
        self._usage.append(usage)

    def _tool(self, root: Span, run: Span, tool: str, call_id: str) -> None:
        fault = self._scenario.fault if tool == self._scenario.tools[-1] else None
        if fault is kinds.LOST:
            self._spend(80, 400)
        else:
            parent = None if fault is kinds.DETACHED else root if fault is kinds.ORPHANED else run
            overrun = 1500 * MS if fault is kinds.TRUNCATED else 0
            attributes = {
                "gen_ai.operation.name": "execute_tool",
                "gen_ai.tool.name": tool,
                "gen_ai.tool.call.id": call_id,
            }
            with self._span(f"execute_tool {tool}", parent, attributes, late_end=overrun):
                self._spend(80, 400)
        result = "timed out" if fault is kinds.TRUNCATED else "done"
        self._history.append(
            _message("tool", type="tool_call_response", id=call_id, response=result)
        )
