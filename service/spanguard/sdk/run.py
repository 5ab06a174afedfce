"""An agent span that opens before its tools and closes after them, or says that it could not."""

import math
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Final, ParamSpec, Self, TypeVar

from opentelemetry import context, trace
from opentelemetry.context import Context
from opentelemetry.trace import Span, Tracer, TracerProvider

from spanguard import __version__
from spanguard.dialects.parsing.calls import is_unique
from spanguard.model.spans import Call
from spanguard.sdk import spans
from spanguard.sdk.calls import SCOPE, as_messages, attributes_of, read_calls, with_ids_resolved
from spanguard.sdk.errors import AgentSpanInvariantError
from spanguard.sdk.in_flight import InFlightCall, InFlightCalls
from spanguard.sdk.spans import log
from spanguard.sdk.tools import AsyncBound, Bound, ToolCall, is_async, name_of

if TYPE_CHECKING:
    from spanguard.sdk.capture import Capture

P = ParamSpec("P")
R = TypeVar("R")

# Per run, and for each list of calls that it keeps.
MAX_CALLS: Final = 4096
_OUTPUT: Final = "gen_ai.output.messages"
_RUN: Final = context.create_key("spanguard-run")


class AgentRun:
    """Guards one run of an agent, in a `with` or `async with` block.

    Leaving the block waits up to `drain_timeout` seconds for tools in flight. If any remain, the
    span ends with `gen_ai.agent.truncated=true`. Cancellation, an interrupt or an exit ends it at
    once, and a plain `with` does not wait for tools that need the thread or loop that it blocks.

    It waits for `tool` blocks, nested runs, bound callables and the futures that they return, but
    not for generators or for other instrumentation's spans. Methods may be called from any thread
    or task. Arguments and results are never recorded; an exception is, and propagates.

    With `strict`, a broken run raises once its span has ended, unless an exception is leaving.
    """

    def __init__(
        self,
        name: str,
        drain_timeout: float = 30.0,
        strict: bool = False,
        tracer_provider: TracerProvider | None = None,
        attributes: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(drain_timeout, int | float) or not 0 <= drain_timeout < math.inf:
            raise ValueError(
                f"drain_timeout must be a finite number of seconds, not {drain_timeout!r}"
            )
        self.name = name
        self.span: Span = trace.INVALID_SPAN
        self._drain_timeout = drain_timeout
        self._strict = strict
        self._provider = tracer_provider
        self._attributes = attributes or {}
        self._lock = threading.RLock()
        self._dropped = _Calls()
        self._in_flight = InFlightCalls(self._dropped.add)
        self._context: Context | None = None
        self._entered = False
        self._outer: tuple[AgentRun, InFlightCall] | None = None
        self._capture: Capture | None = None
        self._declared: _Calls | None = None
        self._declared_ids: set[str] = set()
        self._started = _Calls()
        self._agents = _Calls()
        self._skipped = _Calls()

    @property
    def truncated(self) -> bool:
        """Whether a call was still in flight when the run closed."""
        return bool(self._in_flight.left)

    # ---- Calls ----

    def tool(self, name: object, call_id: str | None = None) -> ToolCall:
        """Make a tool's span around a block. `name` may also be a provider's tool call."""
        return ToolCall(self, self._one_call(name, call_id), context.get_current())

    def bind(
        self, fn: Callable[P, R], tool: object = None, call_id: str | None = None
    ) -> Bound[P, R]:
        """Return `fn` with a tool span under this run around each call, wherever that happens.

        The run waits for the first call, unless the result is dropped or released before it.
        Each further call is a retry with its own span. `tool` defaults to the function's name.
        """
        call = self._one_call(name_of(fn) if tool is None else tool, call_id)
        kind = AsyncBound if is_async(fn) else Bound
        return kind(self, fn, call, context.get_current())

    def declare(self, *calls: object, call_id: str | None = None) -> None:
        """Record the calls that the model asked for: their names and ids, never their arguments.

        Takes a name with `call_id`, or ids, providers' tool calls, lists of them, or messages.
        Where model spans record no messages, the baseline decides whether a call without a span
        is lost, so declare every answer. Past 4,096 calls, the run declares nothing.
        """
        read = [call for source in calls for call in self._read(source, call_id)]
        # What the provider runs itself has no span here.
        found = [call for call in read if not call.excuse]
        with self._lock:
            if self._declared is None:
                self._declared = _Calls()
            for call in found:
                # A stream repeats its calls, while an id such as `call_1` may be used again.
                if call.id not in self._declared_ids and self._declared.add(call):
                    if is_unique(call.id):
                        self._declared_ids.add(call.id)

    def skip(self, name: object, call_id: str | None = None, *, reason: str = "refused") -> None:
        """Say that a call rightly has no span: it was `refused`, `cached`, or as you put it."""
        for call in self._read(name, call_id):
            self._skipped.add(call)
            self._excuse(call, reason)

    def _read(self, source: object, call_id: str | None) -> list[Call]:
        try:
            return read_calls(source, call_id)
        except Exception as error:
            if self._strict:
                raise
            log.warning("run %r cannot read a tool call: %s", self.name, type(error).__name__)
            return []

    def _one_call(self, source: object, call_id: str | None) -> Call:
        calls = self._read(source, call_id)
        return calls[0] if calls else Call(call_id or "", "unknown")

    def _excuse(self, call: Call, reason: str) -> None:
        """The checks expect no span for a call that this event names."""
        if self.span.is_recording():
            attributes = attributes_of(call) | {"spanguard.reason": reason}
            self.span.add_event("spanguard.tool.excused", attributes)

    def _release(self, pending: InFlightCall) -> None:
        # `_close` takes this lock too, so it cannot come between the removal and the event.
        with self._lock:
            if self._in_flight.remove(pending):
                self.skip(pending.call.name, pending.call.id, reason="released")

    def _start_tool(self, running: InFlightCall, base: Context) -> tuple[Span, Context]:
        call = running.call
        if not self._entered:
            self._report(f"tool {call.name!r} starts before run {self.name!r} is entered")
        own = self._context or self._open()
        # The caller's context has the latest baggage, unless it was lost on the way here.
        parent = base if base.get(_RUN) is self else own
        if parent is not own:
            parent = trace.set_span_in_context(self.span, parent)
        if not self._in_flight.add(running) and not self.truncated:
            self._report(f"tool {call.name!r} starts after run {self.name!r} has closed")
        self._started.add(call)
        attributes = attributes_of(call)
        attributes["gen_ai.operation.name"] = "execute_tool"
        return spans.start(self._tracer, f"execute_tool {call.name}", parent, attributes), parent

    def _report(self, message: str) -> None:
        if self._strict:
            raise AgentSpanInvariantError(message)
        log.warning("%s", message)

    # ---- The span ----

    def _open(self) -> Context:
        with self._lock:
            if self._context is not None:
                return self._context
            provider = self._provider or trace.get_tracer_provider()
            self._tracer = _tracer_of(provider)
            if self._strict:
                # Imported on demand, as in `_close`: the detector is slow to load.
                from spanguard.sdk.capture import Capture

                self._capture = Capture()
                self._capture.attach(provider)
            around = context.get_current()
            self._join(around)
            attributes = {
                **self._attributes,
                "gen_ai.operation.name": "invoke_agent",
                "gen_ai.agent.name": self.name,
            }
            self.span = spans.start(self._tracer, f"invoke_agent {self.name}", around, attributes)
            if self._capture is not None:
                self._capture.only_trace = self.span.get_span_context().trace_id
            inside = trace.set_span_in_context(self.span, around)
            self._context = context.set_value(_RUN, self, inside)
            return self._context

    def _join(self, around: Context) -> None:
        """Make the run around this one, if there is one, wait for it as for a tool."""
        outer = around.get(_RUN)
        trace_id = trace.get_current_span(around).get_span_context().trace_id
        if isinstance(outer, AgentRun) and outer.span.get_span_context().trace_id == trace_id:
            in_flight = InFlightCall(Call("", self.name))
            outer._in_flight.add(in_flight)
            outer._agents.add(in_flight.call)
            self._outer = outer, in_flight
            self._in_flight.outer = outer._in_flight

    def __enter__(self) -> Self:
        if self._entered:
            raise RuntimeError(f"run {self.name!r} was entered before; call agent_run for each run")
        self._token = context.attach(self._open())
        self._entered = True
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._closing(error) as may_wait:
            if may_wait:
                self._in_flight.drain(self._drain_timeout)

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._closing(error) as may_wait:
            if may_wait:
                await self._in_flight.drain_async(self._drain_timeout)

    @contextmanager
    def _closing(self, error: BaseException | None) -> Iterator[bool]:
        """Yield whether to wait for tools: cancellation, an interrupt and an exit do not."""
        try:
            yield error is None or isinstance(error, Exception)
        except BaseException as interruption:
            error = interruption
            raise
        finally:
            self._close(error)

    def _close(self, error: BaseException | None) -> None:
        missing: list[Call] = []
        try:
            context.detach(self._token)
            self._in_flight.close()
            with self._lock:
                missing = self._account(failed=error is not None)
                # After the excuses, since the SDK drops the oldest events.
                spans.record(self.span, error)
                self._write_calls()
        except Exception as fault:
            log.error("run %r cannot record its calls: %s", self.name, type(fault).__name__)
        finally:
            if self.truncated:
                self.span.set_attribute("gen_ai.agent.truncated", True)
            spans.end(self.span)
            if self._outer is not None:
                self._outer[0]._in_flight.remove(self._outer[1])
            if self._capture is not None:
                self._capture.detach()
        if error is None and self.truncated:
            names = ", ".join(sorted({repr(left.call.name) for left in self._in_flight.left})[:8])
            self._report(f"run {self.name!r} closed with {names} in flight")
        elif error is None and self._capture is not None and not self._capture.full:
            from spanguard.sdk.strict import check_run

            span_id = self.span.get_span_context().span_id.to_bytes(8)
            check_run(self._capture, span_id, self.name, missing)

    def _account(self, *, failed: bool) -> list[Call]:
        """Excuse calls that rightly have no span. Return those with neither span nor skip."""
        declared = self._declared
        for call in self._dropped:
            self._excuse(call, "never_called")
        for in_flight in self._in_flight.left[:MAX_CALLS]:
            self._excuse(in_flight.call, "in_flight")
        if declared is None or self._overflowed:
            return []
        waiting = [in_flight.call for in_flight in self._in_flight.left]
        known = self._started + self._skipped + self._dropped + waiting
        declared[:] = with_ids_resolved(declared, known)
        if not (failed or self._strict):
            # Nothing would use the result, so the detector need not be loaded.
            return []
        from spanguard.detector import uncovered_calls

        missing = uncovered_calls(declared, self._started, self._agents, self._skipped)
        if failed:
            for call in missing:
                self._excuse(call, "run_failed")
        return missing

    @property
    def _overflowed(self) -> bool:
        return self._started.full or self._agents.full or self._skipped.full

    def _write_calls(self) -> None:
        span = self.span
        # A call whose excuse is missing, or was dropped by the SDK, would look lost.
        if self._declared is None or self._overflowed or getattr(span, "dropped_events", False):
            return
        if span.is_recording() and _OUTPUT not in (getattr(span, "attributes", None) or ()):
            span.set_attribute(_OUTPUT, as_messages(self._declared))


agent_run = AgentRun


# The SDK's `get_tracer` resets the process's memory of which warnings it has shown.
@lru_cache(maxsize=16)
def _tracer_of(provider: TracerProvider) -> Tracer:
    return provider.get_tracer(SCOPE, __version__)


class _Calls(list[Call]):
    """A bounded list. Once it is full, a call that it lacks may still have been made."""

    full = False

    def add(self, call: Call) -> bool:
        if len(self) < MAX_CALLS:
            self.append(call)
        else:
            self.full = True
        return not self.full
