"""Child processes on free loopback ports: start, wait until ready, measure, stop."""

import os
import random
import re
import shutil
import signal
import socket
import subprocess
import sysconfig
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self, TypeVar

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

T = TypeVar("T")

LOOPBACK = "127.0.0.1"
REPOSITORY = Path(__file__).resolve().parents[2]

# Below the ephemeral range, so that no outgoing connection takes a port while its owner restarts.
# Each of pytest-xdist's workers has every fourth.
_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_PORTS = range(15_000 + _WORKER % 4, 32_000, 4)
_handed_out: set[int] = set()

# A developer's own settings must not redirect a process under test.
_FOREIGN_SETTINGS = ("SPANGUARD_", "OTEL_", "ROTEL_")

http = httpx.Client(trust_env=False, timeout=10, limits=httpx.Limits(max_keepalive_connections=0))


def free_port() -> int:
    """Return a loopback port that is free and that this process has not returned before."""
    for port in random.SystemRandom().sample(_PORTS, 1000):
        if port not in _handed_out:
            with suppress(OSError), socket.socket() as probe:
                probe.bind((LOOPBACK, port))
                _handed_out.add(port)
                return port
    raise OSError(f"no free port from {_PORTS.start} to {_PORTS.stop}")


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


def wait_until(
    condition: Callable[[], T], timeout: float = 20, what: str = "", interval: float = 0.02
) -> T:
    """Poll `condition` and return its first true value, or raise `TimeoutError`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout:g} s for {what or condition}")
        time.sleep(interval)
    return value


class ProcessExited(RuntimeError):
    """A process ended while it was still needed."""


class Process:
    """A child process that logs to a file. As a context manager it runs for the block.

    An exception that leaves the block carries the end of the log as a note.
    """

    def __init__(
        self,
        command: Sequence[str | Path],
        log: Path,
        *,
        ready: Callable[[], object] = lambda: True,
        env: Mapping[str, str] | None = None,
    ) -> None:
        self.command = [str(part) for part in command]
        self.log = log
        self._ready = ready
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(_FOREIGN_SETTINGS)}
        self.env = {**inherited, **(env or {})}
        self._child: subprocess.Popen[bytes] | None = None
        self._log_start = 0

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and self.output():
            error.add_note(self._log_tail())
        self.terminate()

    @property
    def running(self) -> bool:
        return self._child is not None and self._child.poll() is None

    @property
    def pid(self) -> int:
        """The process that is measured and signalled."""
        return self._child.pid

    def start(self, timeout: float = 30) -> Self:
        if self.running:
            raise RuntimeError(f"{self.command[0]} is already running")
        self.log.parent.mkdir(parents=True, exist_ok=True)
        with self.log.open("ab") as log:
            self._log_start = log.tell()
            self._child = subprocess.Popen(
                self.command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=self.env
            )
        try:
            self.wait_until(self._ready, timeout, f"{self.command[0]} to be ready")
        except BaseException as error:
            error.add_note(self._log_tail())
            self.kill()
            raise
        return self

    def wait_until(self, condition: Callable[[], T], timeout: float = 20, what: str = "") -> T:
        """Like `wait_until`, but fail at once if this process ends."""

        def met() -> T:
            if not self.running:
                raise ProcessExited(f"{self.command[0]} exited with {self._child.returncode}")
            return condition()

        return wait_until(met, timeout, what or str(condition))

    def send_signal(self, number: int) -> None:
        if self.running:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self, timeout: float = 30) -> int:
        """Send SIGTERM, then SIGKILL after `timeout` seconds. Return the exit status."""
        self.send_signal(signal.SIGTERM)
        try:
            return self._child.wait(timeout)
        except subprocess.TimeoutExpired:
            return self.kill()

    def kill(self) -> int:
        """End the process and its descendants with SIGKILL, as a crash would."""
        if self.running:
            for process in _family(self._child.pid):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        return self._child.wait()

    def restart(self) -> Self:
        """Start again with the same command, after a clean stop if it still runs."""
        self.terminate()
        return self.start()

    def output(self) -> str:
        """What the process has written since it last started."""
        return self.log.read_bytes()[self._log_start :].decode(errors="replace")

    def cpu_seconds(self) -> float:
        """User and system time so far, of every thread and descendant."""
        times = [process.cpu_times() for process in _family(self.pid)]
        return sum(t.user + t.system + t.children_user + t.children_system for t in times)

    def peak_rss(self) -> int:
        """The kernel's high-water mark of resident bytes, summed over descendants. Linux only."""
        statuses = (Path(f"/proc/{p.pid}/status").read_text() for p in _family(self.pid))
        return sum(int(kib) * 1024 for s in statuses for kib in re.findall(r"VmHWM:\s+(\d+)", s))

    def _log_tail(self) -> str:
        return "\n".join([f"--- end of {self.log} ---", *self.output().splitlines()[-30:]])


def _family(pid: int) -> list[psutil.Process]:
    process = psutil.Process(pid)
    return [process, *process.children(recursive=True)]


class OtlpPorts:
    """Where something receives OTLP."""

    def __init__(self) -> None:
        self.grpc_port, self.http_port = free_port(), free_port()
        self.grpc_address = f"{LOOPBACK}:{self.grpc_port}"
        self.http_address = f"{LOOPBACK}:{self.http_port}"

    def url(self, protocol: str) -> str:
        """The base URL for `grpc`, `http/protobuf` or `http/json`."""
        return f"http://{self.grpc_address if protocol == 'grpc' else self.http_address}"


class Hop(Process, OtlpPorts):
    """`spanguard serve`, with its data folder and log under `directory`.

    Ports and data folder stay the same over restarts. `wrapper` is a command to run it under,
    such as a profiler; `pid`, signals and measurements still mean the hop itself.
    """

    def __init__(
        self,
        directory: Path,
        *flags: str | Path,
        env: Mapping[str, str] | None = None,
        wrapper: Sequence[str] = (),
    ) -> None:
        OtlpPorts.__init__(self)
        self.admin_port = free_port()
        self.admin_url = f"http://{LOOPBACK}:{self.admin_port}"
        self.data_dir = directory / "data"
        self._wrapped = bool(wrapper)
        command = [
            *wrapper,
            shutil.which("spanguard", path=sysconfig.get_path("scripts")) or "spanguard",
            "serve",
            *("--grpc-listen", self.grpc_address),
            *("--http-listen", self.http_address),
            *("--admin-listen", f"{LOOPBACK}:{self.admin_port}"),
            *("--data-dir", self.data_dir),
            *flags,
        ]
        Process.__init__(self, command, directory / "spanguard.log", ready=self.is_ready, env=env)

    @property
    def pid(self) -> int:
        if self._wrapped:
            for process in _family(super().pid):
                with suppress(psutil.Error):
                    if any(c.laddr.port == self.admin_port for c in process.net_connections()):
                        return process.pid
        return super().pid

    def get(self, path: str, **params: str | int) -> httpx.Response:
        return http.get(self.admin_url + path, params=params or None)

    def is_ready(self) -> bool:
        try:
            return self.get("/readyz").status_code == 200
        except httpx.TransportError:
            return False

    def metrics(self) -> list[Sample]:
        families = text_string_to_metric_families(self.get("/metrics").raise_for_status().text)
        return [sample for family in families for sample in family.samples]

    def metric(self, name: str, /, **labels: str) -> float:
        """The sum of the series of `name`, written in full, that have these labels."""
        return sum(
            sample.value
            for sample in self.metrics()
            if sample.name == name and labels.items() <= sample.labels.items()
        )
