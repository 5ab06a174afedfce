"""An agent span that opens before its tools and closes after them, or says that it could not."""

import math
import threading
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Final, ParamSpec, Self, TypeVar

from opentelemetry import context, trace
from opentelemetry.context import Context
from opentelemetry.trace import Span, Tracer, TracerProvider

from spanguard import __version__
from spanguard.checks.joins import is_unique
from spanguard.facts.model import Call
from spanguard.sdk import spans
from spanguard.sdk.calls import (
    SCOPE,
    as_messages,
    attributes_of,
    read_calls,
    stand_in,
    uncovered,
    with_ids_resolved,
)
from spanguard.sdk.errors import AgentSpanInvariantError
from spanguard.sdk.flights import Flight, Flights
from spanguard.sdk.spans import log
from spanguard.sdk.tools import AsyncBound, Bound, ToolCall, is_async, name_of

if TYPE_CHECKING:
    from spanguard.sdk.strict import Inspection

P = ParamSpec("P")
R = TypeVar("R")

# Per run, and for each list of calls that it keeps.
MAX_CALLS: Final = 4096
_OUTPUT: Final = "gen_ai.output.messages"
_RUN: Final = context.create_key("spanguard-run")


def agent_run(
    name: str,
    drain_timeout: float = 30.0,
    strict: bool = False,
    tracer_provider: TracerProvider | None = None,
    attributes: Mapping[str, Any] | None = None,
) -> "AgentRun":
    """Guard one run of an agent, in a `with` or `async with` block.

    Leaving the block waits up to `drain_timeout` seconds for tools in flight. If any remain, the
    span ends with `gen_ai.agent.truncated=true`. With `strict`, a broken run raises.
    """
    if not isinstance(drain_timeout, int | float) or not 0 <= drain_timeout < math.inf:
        raise ValueError(f"drain_timeout must be a finite number of seconds, not {drain_timeout!r}")
    return AgentRun(name, drain_timeout, strict, tracer_provider, attributes or {})


class AgentRun:
    """Made by `agent_run`. Its methods may be called from any thread or task."""

    def __init__(
        self,
        name: str,
        drain_timeout: float,
        strict: bool,
        provider: TracerProvider | None,
        attributes: Mapping[str, Any],
    ) -> None:
        self.name = name
        self.span: Span = trace.INVALID_SPAN
        self._drain_timeout = drain_timeout
        self._strict = strict
        self._provider = provider
        self._attributes = attributes
        self._lock = threading.RLock()
        self._dropped = _Calls()
        self._flights = Flights(self._dropped.add)
        self._context: Context | None = None
        self._entered = False
        self._outer: tuple[AgentRun, Flight] | None = None
        self._inspection: Inspection | None = None
        self._declared: _Calls | None = None
        self._declared_ids: set[str] = set()
        self._started = _Calls()
        self._agents = _Calls()
        self._skipped = _Calls()

    @property
    def truncated(self) -> bool:
        """Whether the run has closed over something in flight."""
        return bool(self._flights.left)

    # ---- Calls ----

    def tool(self, name: object, call_id: str | None = None) -> ToolCall:
        """Make a tool's span around a block. `name` may also be a provider's tool call."""
        return ToolCall(self, self._one_call(name, call_id), context.get_current())

    def bind(
        self, fn: Callable[P, R], tool: object = None, call_id: str | None = None
    ) -> Bound[P, R]:
        """Return `fn` with a tool span under this run around each call, wherever that happens.

        The run waits for the first call, unless the result is dropped or released before it.
        """
        call = self._one_call(name_of(fn) if tool is None else tool, call_id)
        kind = AsyncBound if is_async(fn) else Bound
        return kind(self, fn, call, context.get_current())

    def declare(self, *calls: object, call_id: str | None = None) -> None:
        """Record the calls that the model asked for: their names and ids, never their arguments.

        Takes a name with `call_id`, or ids, providers' tool calls, lists of them, or messages.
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
        """The checks take an event that names a call for its record, and expect no span."""
        if self.span.is_recording():
            attributes = attributes_of(call) | {"spanguard.reason": reason}
            self.span.add_event("spanguard.tool.excused", attributes)

    def _release(self, promise: Flight) -> None:
        # Under the lock that the close takes, so that it finds the excuse.
        with self._lock:
            if self._flights.remove(promise):
                self.skip(promise.call.name, promise.call.id, reason="released")

    def _start_tool(self, flight: Flight, base: Context) -> tuple[Span, Context]:
        call = flight.call
        if not self._entered:
            self._complain(f"tool {call.name!r} starts before run {self.name!r} is entered")
        own = self._context or self._open()
        # The caller's context has the latest baggage, unless it was lost on the way here.
        parent = base if base.get(_RUN) is self else own
        if parent is not own:
            parent = trace.set_span_in_context(self.span, parent)
        if not self._flights.add(flight) and not self.truncated:
            self._complain(f"tool {call.name!r} starts after run {self.name!r} has closed")
        self._started.add(call)
        attributes = attributes_of(call)
        attributes["gen_ai.operation.name"] = "execute_tool"
        return spans.start(self._tracer, f"execute_tool {call.name}", parent, attributes), parent

    def _complain(self, message: str) -> None:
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
                from spanguard.sdk.strict import Inspection

                self._inspection = Inspection(provider)
            around = context.get_current()
            self._join(around)
            attributes = {
                **self._attributes,
                "gen_ai.operation.name": "invoke_agent",
                "gen_ai.agent.name": self.name,
            }
            self.span = spans.start(self._tracer, f"invoke_agent {self.name}", around, attributes)
            if self._inspection is not None:
                self._inspection.focus(self.span)
            inside = trace.set_span_in_context(self.span, around)
            self._context = context.set_value(_RUN, self, inside)
            return self._context

    def _join(self, around: Context) -> None:
        """A run inside another is a live child of it."""
        outer = around.get(_RUN)
        trace_id = trace.get_current_span(around).get_span_context().trace_id
        if isinstance(outer, AgentRun) and outer.span.get_span_context().trace_id == trace_id:
            flight = Flight(Call("", self.name))
            outer._flights.add(flight)
            outer._agents.add(flight.call)
            self._outer = outer, flight
            self._flights.outer = outer._flights

    def __enter__(self) -> Self:
        if self._entered:
            raise RuntimeError(f"run {self.name!r} was entered before; call agent_run for each run")
        self._token = context.attach(self._open())
        self._entered = True
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if _may_wait(error):
                self._flights.drain(self._drain_timeout)
        except BaseException as interruption:
            error = interruption
            raise
        finally:
            self._close(error)

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if _may_wait(error):
                await self._flights.drain_async(self._drain_timeout)
        except BaseException as interruption:
            error = interruption
            raise
        finally:
            self._close(error)

    def _close(self, error: BaseException | None) -> None:
        missing: list[Call] = []
        try:
            context.detach(self._token)
            self._flights.close()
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
                self._outer[0]._flights.remove(self._outer[1])
            if self._inspection is not None:
                self._inspection.stop()
        if error is None and self.truncated:
            names = ", ".join(sorted({repr(flight.call.name) for flight in self._flights.left})[:8])
            self._complain(f"run {self.name!r} closed with {names} in flight")
        elif error is None and self._inspection is not None:
            self._inspection.conclude(self.name, missing)

    def _account(self, *, failed: bool) -> list[Call]:
        """Excuse what rightly has no span yet. Return the calls with neither span nor skip."""
        declared = self._declared
        for call in self._dropped:
            self._excuse(call, "never_called")
        for flight in self._flights.left[:MAX_CALLS]:
            self._excuse(flight.call, "in_flight")
        if declared is None or self._overflowed:
            return []
        waiting = [flight.call for flight in self._flights.left]
        known = self._started + self._skipped + self._dropped + waiting
        declared[:] = with_ids_resolved(declared, known)
        missing = uncovered(declared, stand_in(self._started, self._agents, self._skipped))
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


# The SDK's `get_tracer` resets the process's memory of which warnings it has shown.
@lru_cache(maxsize=16)
def _tracer_of(provider: TracerProvider) -> Tracer:
    return provider.get_tracer(SCOPE, __version__)


def _may_wait(error: BaseException | None) -> bool:
    """Cancellation, an interrupt and an exit are not to be held up."""
    return error is None or isinstance(error, Exception)


class _Calls(list[Call]):
    """Past its limit it stops growing, and proves no absence."""

    full = False

    def add(self, call: Call) -> bool:
        if len(self) < MAX_CALLS:
            self.append(call)
        else:
            self.full = True
        return not self.full
