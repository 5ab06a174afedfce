"""With no downstream: OTLP/JSON lines in the data folder, as `spanguard check` reads them."""

import asyncio
import os
import threading
from collections.abc import Callable
from pathlib import Path
from urllib.parse import quote

from google.protobuf.message import DecodeError

from spanguard.export.outcome import Answer, Outcome, Sender
from spanguard.otlp.json_codec import to_json
from spanguard.otlp.signals import Signal
from spanguard.otlp.tenants import Tenant


class FileSender(Sender):
    """Opens the file for each batch, so that it can be moved or deleted at any time."""

    def __init__(self, folder: Path, take_room: Callable[[int], bool]) -> None:
        """`take_room` claims a batch's share of `--disk-limit`, if that much is left."""
        self._folder = folder
        self._take_room = take_room
        self._lock = threading.Lock()

    async def send(self, signal: Signal, tenant: Tenant, body: bytes) -> Outcome:
        # With no file to move away, nothing else could ever make room.
        if not self._take_room(len(body)) and any(self._folder.glob("*")):
            status = f"{self._folder} has reached --disk-limit; move its files away"
            return Outcome(Answer.LATER, status)
        suffix = f".{quote(tenant.name, safe='')[:200]}" if tenant.name else ""
        try:
            await asyncio.to_thread(self._append, f"{signal.name}{suffix}.jsonl", signal, body)
        except OSError as error:
            return Outcome(Answer.LATER, error.strerror or "cannot write")
        except (DecodeError, RecursionError):
            return Outcome(Answer.REJECTED, "it cannot be written as JSON")
        return Outcome(Answer.DELIVERED)

    def _append(self, name: str, signal: Signal, body: bytes) -> None:
        with self._lock:
            line = to_json(body, signal) + b"\n"
            self._folder.mkdir(exist_ok=True)
            with (self._folder / name).open("a+b") as file:
                # A crash or a full disk can leave half a line, whose batch is sent again.
                file.truncate(_end_of_last_line(file.fileno()))
                file.write(line)
                file.flush()
                os.fsync(file.fileno())


def _end_of_last_line(descriptor: int) -> int:
    end = os.fstat(descriptor).st_size
    while end:
        start = max(0, end - 4096)
        if (found := os.pread(descriptor, end - start, start).rfind(b"\n")) >= 0:
            return start + found + 1
        end = start
    return 0
