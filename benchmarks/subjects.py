"""The programs that are compared. Each forwards over the transport that it receives."""

import importlib.metadata
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.rows import Row
from tests.support.collector import Collector, collector_binary
from tests.support.processes import Hop, OtlpPorts, Process, is_listening

HERE = Path(__file__).parent


@dataclass(frozen=True)
class Setup:
    """`wait` is the seconds for which a trace is held. `batch_spans` make about 2 MiB."""

    row: Row
    directory: Path
    forward: str
    wait: int
    batch_spans: int
    wrapper: Sequence[str]


@dataclass(frozen=True)
class Subject:
    name: str
    title: str
    prepare: Callable[[Setup], tuple[Process, OtlpPorts]]
    version: Callable[[], str]
    groups: bool = True
    caveat: str = ""


def _spanguard(setup: Setup) -> tuple[Process, OtlpPorts]:
    row, wait = setup.row, f"{setup.wait}s"
    flags = [
        *("--forward", setup.forward),
        *("--forward-protocol", row.forward_protocol),
        *("--forward-compression", row.onward),
    ]
    if row.holds or (row.faulty and not row.against):
        # A run that lacks a span waits as long as it does in the Collector.
        flags += ["--grace", wait]
    if row.holds:
        # No limit may make a span leave early.
        flags += ["--settle", wait, "--max-hold", f"{4 * setup.wait}s", "--memory-limit", "8GiB"]
    hop = Hop(setup.directory, *flags, wrapper=setup.wrapper)
    return hop, hop


def _collector(setup: Setup, *overlays: Path) -> tuple[Process, OtlpPorts]:
    ports = OtlpPorts()
    env = {
        "GRPC_LISTEN": ports.grpc_address,
        "HTTP_LISTEN": ports.http_address,
        "WAIT": f"{setup.wait}s",
        "BATCH_SPANS": str(setup.batch_spans),
        "BATCH_MAX_SPANS": str(setup.batch_spans * 5 // 4),
        "FORWARD": setup.forward,
        "COMPRESSION": setup.row.onward,
        "EXPORTER": "otlp_grpc" if setup.row.protocol == "grpc" else "otlp_http",
        "QUEUE_DIRECTORY": str(setup.directory / "queue"),
    }
    return Collector(setup.directory, HERE / "collector.yaml", *overlays, env=env), ports


def _collector_version() -> str:
    # A custom build has no version of its own, so ask for that of its OTLP receiver's module.
    listing = subprocess.check_output([collector_binary(), "components"], text=True)
    return listing.partition("/receiver/otlpreceiver ")[2].split()[0]


def _rotel(setup: Setup) -> tuple[Process, OtlpPorts]:
    ports = OtlpPorts()
    command = [
        Path(importlib.metadata.distribution("rotel").locate_file("rotel/rotel-agent")),
        "start",
        *("--otlp-grpc-endpoint", ports.grpc_address),
        *("--otlp-http-endpoint", ports.http_address),
        *("--otlp-exporter-endpoint", setup.forward),
        *("--otlp-exporter-protocol", "grpc" if setup.row.protocol == "grpc" else "http"),
        *("--otlp-exporter-compression", setup.row.onward),
        *("--batch-max-size", str(setup.batch_spans)),
    ]
    log = setup.directory / "rotel.log"
    return Process(command, log, ready=lambda: is_listening(ports.http_port)), ports


SUBJECTS = {
    subject.name: subject
    for subject in (
        Subject(
            "spanguard", "spanguard", _spanguard, lambda: importlib.metadata.version("spanguard")
        ),
        Subject("collector", "Collector", _collector, _collector_version),
        Subject(
            "collector-queue",
            "Collector + synced queue",
            lambda setup: _collector(setup, HERE / "collector-queue.yaml"),
            _collector_version,
        ),
        Subject(
            "rotel",
            "Rotel",
            _rotel,
            lambda: importlib.metadata.version("rotel"),
            groups=False,
            caveat="Rotel only forwards. Version 0.0.1a15 gzips its output even when told not to, "
            "so only the gzip rows compare it at equal compression",
        ),
    )
}
