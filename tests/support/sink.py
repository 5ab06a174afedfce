"""An OTLP destination for traces, logs and metrics, over gRPC and HTTP/protobuf.

`Sink` runs in the test's own process and keeps what it accepts. `CountingSink` is a process of
its own that only counts, so that it does not compete with a load generator for one interpreter.
"""

import asyncio
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Self

import grpc
from aiohttp import web
from google.protobuf.message import Message
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from tests.support.processes import LOOPBACK, REPOSITORY, OtlpPorts, Process, http, is_listening

PROTOBUF = "application/x-protobuf"
GRPC_SERVICES = {
    "traces": "opentelemetry.proto.collector.trace.v1.TraceService",
    "logs": "opentelemetry.proto.collector.logs.v1.LogsService",
    "metrics": "opentelemetry.proto.collector.metrics.v1.MetricsService",
}
_MESSAGES = {
    "traces": ExportTraceServiceRequest,
    "logs": ExportLogsServiceRequest,
    "metrics": ExportMetricsServiceRequest,
}
_GRPC_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    403: grpc.StatusCode.PERMISSION_DENIED,
    404: grpc.StatusCode.UNIMPLEMENTED,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    500: grpc.StatusCode.INTERNAL,
    502: grpc.StatusCode.UNAVAILABLE,
    503: grpc.StatusCode.UNAVAILABLE,
    504: grpc.StatusCode.DEADLINE_EXCEEDED,
}


def spans_of(request: ExportTraceServiceRequest) -> Iterator[Span]:
    for resource in request.resource_spans:
        for scope in resource.scope_spans:
            yield from scope.spans


@dataclass(frozen=True)
class Received:
    """One request. `body` is decompressed, and header names are in lower case."""

    signal: str
    protocol: str
    headers: Mapping[str, str]
    body: bytes

    def message(self) -> Message:
        return _MESSAGES[self.signal].FromString(self.body)


@dataclass(frozen=True)
class _Refusal:
    http_status: int
    retry_after: int | None

    def status(self) -> Status:
        status = Status(code=_GRPC_CODES[self.http_status].value[0], message="the sink refuses")
        if self.retry_after is not None:
            status.details.add().Pack(RetryInfo(retry_delay={"seconds": self.retry_after}))
        return status


class Sink(OtlpPorts):
    """Keeps accepted requests in `requests` and refused ones in `refused`.

    `stop()` takes it down and `start()` brings it back on the same ports. `fail()` makes it
    refuse, and `delay` is the seconds that it takes over each request. The size limit is gRPC's
    default, which is what a Collector enforces.
    """

    def __init__(self, max_request_bytes: int = 4 << 20) -> None:
        super().__init__()
        self.requests: list[Received] = []
        self.refused: list[Received] = []
        self.delay = 0.0
        self._max_request_bytes = max_request_bytes
        self._lock = threading.Lock()
        self._refusal: _Refusal | None = None
        self._refusals_left = 0.0
        self._grpc: grpc.Server | None = None

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *error: object) -> None:
        self.stop()

    def spans(self) -> list[Span]:
        """Every accepted span in order of arrival, repeats included."""
        traces = [request for request in self.requests if request.signal == "traces"]
        return [span for request in traces for span in spans_of(request.message())]

    def fail(
        self,
        status: int = 503,
        *,
        times: float = float("inf"),
        retry_after: int | None = None,
        only: Callable[[Received], bool] = lambda request: True,
    ) -> None:
        """Refuse the next `times` requests with this HTTP status, or its gRPC counterpart."""
        if status not in _GRPC_CODES:
            raise ValueError(f"status must be one of {sorted(_GRPC_CODES)}")
        with self._lock:
            self._refusal, self._refusals_left = _Refusal(status, retry_after), times
            self._refuses = only

    def recover(self) -> None:
        self.fail(times=0)

    def start(self) -> Self:
        self._workers = ThreadPoolExecutor(32)
        self._grpc = grpc.server(
            self._workers,
            handlers=[self._grpc_service(signal) for signal in GRPC_SERVICES],
            options=[
                ("grpc.max_receive_message_length", self._max_request_bytes),
                ("grpc.so_reuseport", 0),
            ],
        )
        self._grpc.add_insecure_port(f"{LOOPBACK}:{self.grpc_port}")
        self._grpc.start()

        app = web.Application(client_max_size=self._max_request_bytes)
        app.add_routes(self._routes())
        self._http = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._run(self._http.setup)
        self._run(web.TCPSite(self._http, LOOPBACK, self.http_port).start)
        return self

    def stop(self) -> None:
        if self._grpc is None:
            return
        self._grpc.stop(grace=None).wait()
        self._grpc = None
        self._run(self._http.cleanup)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        self._workers.shutdown(wait=False, cancel_futures=True)

    def _run(self, step: Callable) -> None:
        asyncio.run_coroutine_threadsafe(step(), self._loop).result()

    def _keep(self, request: Received) -> None:
        self.requests.append(request)

    def _receive(self, request: Received) -> _Refusal | None:
        time.sleep(self.delay)
        with self._lock:
            if self._refusals_left > 0 and self._refuses(request):
                self._refusals_left -= 1
                self.refused.append(request)
                return self._refusal
            self._keep(request)
        return None

    def _grpc_service(self, signal: str) -> grpc.GenericRpcHandler:
        def export(body: bytes, context: grpc.ServicerContext) -> bytes:
            headers = dict(context.invocation_metadata())
            if refusal := self._receive(Received(signal, "grpc", headers, body)):
                status = refusal.status()
                details = ("grpc-status-details-bin", status.SerializeToString())
                context.set_trailing_metadata([details])
                context.abort(_GRPC_CODES[refusal.http_status], status.message)
            return b""

        methods = {"Export": grpc.unary_unary_rpc_method_handler(export)}
        return grpc.method_handlers_generic_handler(GRPC_SERVICES[signal], methods)

    def _routes(self) -> list[web.RouteDef]:
        return [web.post(f"/v1/{name}", partial(self._post, name)) for name in GRPC_SERVICES]

    async def _post(self, signal: str, request: web.Request) -> web.Response:
        if request.content_type != PROTOBUF:
            raise web.HTTPUnsupportedMediaType(text=f"the sink takes only {PROTOBUF}")
        headers = {name.lower(): value for name, value in request.headers.items()}
        received = Received(signal, "http/protobuf", headers, await request.read())
        refusal = await self._loop.run_in_executor(self._workers, self._receive, received)
        if refusal is None:
            return web.Response(body=b"", content_type=PROTOBUF)
        return web.Response(
            status=refusal.http_status,
            body=refusal.status().SerializeToString(),
            content_type=PROTOBUF,
            headers={}
            if refusal.retry_after is None
            else {"Retry-After": f"{refusal.retry_after}"},
        )


@dataclass
class Counts:
    """`spans` counts each span id once. `marked` counts spans with spanguard's findings."""

    spans: int = 0
    marked: int = 0
    requests: int = 0


class _Counter(Sink):
    def __init__(self, grpc_port: int, http_port: int) -> None:
        super().__init__()
        self.grpc_port, self.http_port = grpc_port, http_port
        self._counts = Counts()
        self._span_ids: set[bytes] = set()

    def _keep(self, request: Received) -> None:
        if request.signal == "traces":
            self._span_ids.update([span.span_id for span in spans_of(request.message())])
            self._counts.spans = len(self._span_ids)
            self._counts.marked += request.body.count(b"spanguard.findings")
            self._counts.requests += 1

    def _routes(self) -> list[web.RouteDef]:
        async def counts(request: web.Request) -> web.Response:
            return web.json_response(asdict(self._counts))

        return [*super()._routes(), web.get("/counts", counts)]


class CountingSink(Process, OtlpPorts):
    def __init__(self, directory: Path) -> None:
        OtlpPorts.__init__(self)
        Process.__init__(
            self,
            [sys.executable, "-m", "tests.support.sink", f"{self.grpc_port}", f"{self.http_port}"],
            directory / "sink.log",
            ready=lambda: is_listening(self.http_port),
            env={"PYTHONPATH": str(REPOSITORY)},
        )

    def counts(self) -> Counts:
        return Counts(**http.get(f"http://{self.http_address}/counts").json())


if __name__ == "__main__":
    with _Counter(*map(int, sys.argv[1:])):
        signal.pause()
