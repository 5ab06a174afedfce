"""The span of one tool call, around a block or a callable."""

import asyncio
import concurrent.futures
import inspect
import threading
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import ExitStack
from functools import partial, update_wrapper
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar, cast
from weakref import finalize, ref

from opentelemetry import context, trace
from opentelemetry.context import Context
from opentelemetry.trace import Span

from spanguard.model.spans import Call
from spanguard.sdk import spans
from spanguard.sdk.in_flight import InFlightCall

if TYPE_CHECKING:
    from spanguard.sdk.run import AgentRun

P = ParamSpec("P")
R = TypeVar("R")

_Future = asyncio.Future[Any] | concurrent.futures.Future[Any]


class ToolCall:
    """What `run.tool` returns. Entering it gives the span."""

    __slots__ = ("_base", "_call", "_context", "_finaliser", "_run", "_running", "_span", "_token")

    def __init__(self, run: "AgentRun", call: Call, base: Context) -> None:
        self._run = run
        self._call = call
        self._base = base

    def __enter__(self) -> Span:
        self._running = InFlightCall(self._call)
        self._span, parent = self._run._start_tool(self._running, self._base)
        self._context = trace.set_span_in_context(self._span, parent)
        self._token = context.attach(self._context)
        return self._span

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        context.detach(self._token)
        self._end(error)

    async def __aenter__(self) -> Span:
        return self.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.__exit__(kind, error, traceback)

    def _end(self, error: BaseException | None) -> None:
        try:
            spans.record(self._span, error)
            spans.end(self._span)
        finally:
            self._run._in_flight.remove(self._running)

    def _follow(self, result: Any) -> Any:
        """Keep the span open until a future or an awaitable that the tool returned is done."""
        context.detach(self._token)
        running = self._running
        running.thread = None
        running.needs_loop = not isinstance(result, concurrent.futures.Future)
        if not running.needs_loop or asyncio.isfuture(result):
            result.add_done_callback(self._end_with)
            return result
        resumed = self._resume(result)
        # If it is never awaited, an open run notices by polling, and a closed one by the finaliser.
        running.on_abandoned = self._finaliser = finalize(resumed, self._abandon, result)
        running.owner = ref(resumed)
        return resumed

    def _end_with(self, future: _Future) -> None:
        if future.cancelled():
            self._end(asyncio.CancelledError())
        elif isinstance(future, concurrent.futures.Future):
            self._end(future.exception())
        else:
            # `exception()` would stop asyncio from logging one that the application never takes.
            self._end(getattr(future, "_exception", None))

    async def _resume(self, awaitable: Awaitable[R]) -> R:
        running = self._running
        running.owner, running.on_abandoned = None, None
        self._finaliser.detach()
        running.thread, running.needs_loop = threading.get_ident(), False
        self._token = context.attach(self._context)
        with ExitStack() as stack:
            stack.push(self)
            return await awaitable

    def _abandon(self, awaitable: object) -> None:
        self._end(asyncio.CancelledError())
        if isinstance(awaitable, Coroutine):
            awaitable.close()


class Bound(Generic[P, R]):
    """What `run.bind` returns. Each call makes a span."""

    __slots__ = ("__dict__", "__weakref__", "_base", "_call", "_function", "_pending", "_run")
    _is_async = False

    def __init__(
        self, run: "AgentRun", function: Callable[P, R], call: Call, base: Context
    ) -> None:
        self._run = run
        self._function = function
        self._call = call
        self._base = base
        # A callable object's attributes are its state, which a copy would not follow.
        update_wrapper(self, function, updated=("__dict__",) * inspect.isfunction(function))
        self.__dict__.setdefault("__name__", name_of(function))
        self._pending = InFlightCall(call, self, needs_loop=self._is_async)
        run._in_flight.add(self._pending)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        tool = ToolCall(self._run, self._call, self._base)
        tool.__enter__()
        try:
            self._run._in_flight.remove(self._pending)
            result = self._function(*args, **kwargs)
        except BaseException as error:
            tool.__exit__(None, error, None)
            raise
        if inspect.isawaitable(result) or isinstance(result, concurrent.futures.Future):
            return cast(R, tool._follow(result))
        tool.__exit__(None, None, None)
        return result

    def release(self, _future: object = None) -> None:
        """Stop waiting for a first call that will not come. It suits `add_done_callback`."""
        self._run._release(self._pending)


class AsyncBound(Bound[P, R]):
    """`__call__` is not `async`, so that the run waits for a task that has yet to start."""

    __slots__ = ()
    _is_async = True

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        pending = InFlightCall(self._call, self, needs_loop=True)
        coroutine = self._await(pending, args, kwargs)
        pending.owner = ref(coroutine)
        self._run._in_flight.add(pending)
        self._run._in_flight.remove(self._pending)
        return cast(R, coroutine)

    async def _await(self, pending: InFlightCall, args: Any, kwargs: Any) -> Any:
        with ToolCall(self._run, self._call, self._base):
            self._run._in_flight.remove(pending)
            return await cast(Awaitable[Any], self._function(*args, **kwargs))

    # With these, `inspect.iscoroutinefunction` takes an instance for the `async def` that it wraps.
    __code__ = _await.__code__
    __defaults__ = None
    __kwdefaults__ = None


def _unwrapped(function: Any) -> Any:
    while isinstance(function, partial):
        function = function.func
    return function


def name_of(function: object) -> str:
    inner = _unwrapped(function)
    return getattr(inner, "__name__", None) or type(inner).__name__


def is_async(function: object) -> bool:
    inner = _unwrapped(function)
    return inspect.iscoroutinefunction(inner) or (
        not inspect.isroutine(inner) and inspect.iscoroutinefunction(type(inner).__call__)
    )
