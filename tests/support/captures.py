"""Traces captured from real agent frameworks, with what is known to be true of each."""

import json
import tarfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

FOLDER = Path(__file__).resolve().parents[1] / "captures"


@dataclass(frozen=True)
class Capture:
    stack: str
    scenario: str
    truth: dict
    # OTLP/JSON requests in order of arrival: those with spans, then those with log records.
    requests: list[dict]

    def __str__(self) -> str:
        return f"{self.stack}/{self.scenario}"


@cache
def captures(archive: str = "corpus") -> list[Capture]:
    """The captures are shared between callers, so copy one before changing it."""
    with tarfile.open(FOLDER / f"{archive}.tar.xz") as tar:
        files = {m.name: tar.extractfile(m).read() for m in tar if m.isfile()}
    found = []
    for name in sorted(files):
        if (stem := name.removesuffix(".truth.json")) != name:
            lines = files[f"{stem}.jsonl"] + b"\n" + files.get(f"{stem}.logs.jsonl", b"")
            requests = [json.loads(line) for line in lines.splitlines() if line.strip()]
            if requests:
                found.append(Capture(*stem.split("/"), json.loads(files[name]), requests))
    return found
