"""The real OpenTelemetry Collector. `python -m tests.support.collector` prints its path."""

import hashlib
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import platformdirs
import yaml
from filelock import FileLock

from tests.support.processes import Process
from tests.support.tools import conda_tool

NAME = "otelcol-contrib"
MANIFEST = Path(__file__).with_name("collector-manifest.yaml")
BUILDER = "go.opentelemetry.io/collector/cmd/builder@v0.165.0"


def cached_path() -> Path:
    key = hashlib.sha256(BUILDER.encode() + MANIFEST.read_bytes()).hexdigest()[:16]
    return platformdirs.user_cache_path("spanguard-tests") / f"collector-{key}" / NAME


def collector_binary() -> Path:
    """The Collector on PATH, or else one built from the manifest on first use."""
    if found := shutil.which(NAME):
        return Path(found)
    binary = cached_path()
    binary.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(binary.with_suffix(".lock")):
        if not binary.exists():
            _build(binary)
    return binary


def _build(binary: Path) -> None:
    print(f"Building {binary}. This takes a few minutes, once.", file=sys.stderr)
    # The rename is atomic, so an interrupted build leaves no binary behind.
    with tempfile.TemporaryDirectory(dir=binary.parent) as scratch:
        command = [conda_tool("go"), "run", BUILDER, "--config", str(MANIFEST.resolve())]
        subprocess.run(command, cwd=scratch, stdout=subprocess.DEVNULL, check=True)
        Path(scratch, "build", NAME).rename(binary)


class Collector(Process):
    """A Collector with its log under `directory`. Later configurations override earlier ones.

    Its own metrics are off, because their fixed port would let only one Collector run.
    Readiness is read from its log, which must stay at level `info` or `debug`.
    `wrapper` is a command that ends by becoming the Collector.
    """

    def __init__(
        self,
        directory: Path,
        *configs: Mapping[str, Any] | Path,
        env: Mapping[str, str] | None = None,
        wrapper: Sequence[str | Path] = (),
    ) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        command = [*wrapper, collector_binary(), "--set=service.telemetry.metrics.level=none"]
        for number, config in enumerate(configs):
            path = config if isinstance(config, Path) else directory / f"collector-{number}.yaml"
            if path is not config:
                path.write_text(yaml.safe_dump(dict(config)))
            command.append(f"--config=file:{path}")
        super().__init__(
            command,
            directory / "collector.log",
            ready=lambda: "Everything is ready" in self.output(),
            env=env,
        )


if __name__ == "__main__":
    print(collector_binary())
