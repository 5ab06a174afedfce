"""The two ends of the pipe. Each records span ids, so that a loss is a set difference."""

import queue
import random
import threading
import time
from array import array
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from typing import Self

import grpc
import httpx
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from benchmarks.load import RETRYABLE_GRPC, RETRYABLE_HTTP, Refused
from tests.support.processes import OtlpPorts
from tests.support.sink import GRPC_SERVICES, PROTOBUF, Received, Sink, spans_of

# The defaults of the Collector's OTLP exporter, in seconds.
_TIMEOUT = 5
_FIRST_BACKOFF, _MAX_BACKOFF, _GIVE_UP = 5, 30, 300
_CONSUMERS_PER_CONNECTION = 10


def span_ids(body: bytes) -> array:
    spans = spans_of(ExportTraceServiceRequest.FromString(body))
    return array("Q", b"".join([span.span_id for span in spans]))


class Downstream(Sink):
    """Keeps only the ids of the spans that it accepts, repeats included."""

    def __init__(self) -> None:
        super().__init__()
        self.ids = array("Q")
        self.marks = 0

    def _keep(self, request: Received) -> None:
        self.ids += span_ids(request.body)
        self.marks += request.body.count(b"spanguard.findings")


class Sender:
    """A queue and its consumers, which retry as the Collector's do. `pace` scales their pauses.

    A full queue drops what comes if `lossy`, as the Collector's does, and otherwise blocks.
    """

    def __init__(
        self,
        target: OtlpPorts,
        rng: random.Random,
        pace: float,
        *,
        consumers: int = _CONSUMERS_PER_CONNECTION,
        queue_size: int = 1000,
        lossy: bool = False,
        protocol: str = "grpc",
    ) -> None:
        self.acknowledged = array("Q")
        self.runs = self.offered = self.given_up = 0
        # Failed attempts, by status.
        self.failures: Counter[str] = Counter()
        self._target, self._protocol, self._pace, self._lossy = target, protocol, pace, lossy
        self._rng = random.Random(rng.random())
        self._queue: queue.Queue[tuple[bytes, array]] = queue.Queue(queue_size)
        self._consumers = consumers
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        connect = self._grpc if self._protocol == "grpc" else self._http
        for number in range(self._consumers):
            if number % _CONSUMERS_PER_CONNECTION == 0:
                send = connect()
            thread = threading.Thread(target=self._consume, args=(send,), daemon=True)
            thread.start()
            self._stack.callback(thread.join)
        self._stack.callback(self._closed.set)
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    @property
    def idle(self) -> bool:
        return not self._queue.unfinished_tasks

    def offer(self, bodies: Iterable[bytes], rate: float) -> None:
        """Queue requests at `rate` spans a second, until there are no more."""
        start, spans = time.monotonic(), 0
        for body in bodies:
            ids = span_ids(body)
            spans += len(ids)
            self.offered += len(ids)
            if self._closed.wait(start + spans / rate - time.monotonic()):
                return
            if self._lossy and self._queue.full():
                self._give_up(ids)
                continue
            while not self._closed.is_set():
                with suppress(queue.Full):
                    self._queue.put((body, ids), timeout=0.5)
                    break

    def _give_up(self, ids: array) -> None:
        with self._lock:
            self.given_up += len(ids)

    def _consume(self, send) -> None:
        while not self._closed.is_set():
            try:
                body, ids = self._queue.get(timeout=0.5)
            except queue.Empty:
                continue
            if self._deliver(send, body):
                with self._lock:
                    self.acknowledged += ids
                    self.runs += body.count(b"invoke_agent ")
            else:
                self._give_up(ids)
            self._queue.task_done()

    def _deliver(self, send, body: bytes) -> bool:
        deadline, backoff = time.monotonic() + _GIVE_UP, _FIRST_BACKOFF
        while time.monotonic() < deadline:
            try:
                send(body)
            except Refused as refusal:
                with self._lock:
                    self.failures[str(refusal)] += 1
                pause = backoff * self._rng.uniform(0.5, 1.5) * self._pace
                if not refusal.retryable or self._closed.wait(pause):
                    break
                backoff = min(_MAX_BACKOFF, backoff * 1.5)
            else:
                return True
        return False

    def _grpc(self):
        options = {
            "grpc.use_local_subchannel_pool": 1,
            "grpc.enable_http_proxy": 0,
            "grpc.initial_reconnect_backoff_ms": int(1000 * self._pace),
            "grpc.max_reconnect_backoff_ms": int(120_000 * self._pace**2),
        }
        channel = grpc.insecure_channel(self._target.grpc_address, list(options.items()))
        export = self._stack.enter_context(channel).unary_unary(
            f"/{GRPC_SERVICES['traces']}/Export"
        )

        def send(body: bytes) -> None:
            try:
                export(body, timeout=_TIMEOUT)
            except grpc.RpcError as error:
                raise Refused(error.code().name, error.code() in RETRYABLE_GRPC) from None

        return send

    def _http(self):
        client = httpx.Client(trust_env=False, timeout=_TIMEOUT, headers={"Content-Type": PROTOBUF})
        self._stack.enter_context(client)

        def send(body: bytes) -> None:
            try:
                url = self._target.url(self._protocol) + "/v1/traces"
                status = client.post(url, content=body).status_code
            except httpx.TransportError as error:
                raise Refused(type(error).__name__, retryable=True) from None
            if status != 200:
                raise Refused(f"HTTP {status}", status in RETRYABLE_HTTP)

        return send
