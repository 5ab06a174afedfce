"""Opens the data folder's contents and the downstreams."""

import logging
import sqlite3
import time
from collections.abc import Mapping
from contextlib import ExitStack

import msgspec

from spanguard.forward.dispatcher import sender_for
from spanguard.forward.endpoint import Endpoint
from spanguard.forward.outcome import Answer, Outcome, Sender
from spanguard.forward.to_files import FileSender
from spanguard.hop.budget import Budget
from spanguard.hop.pipeline import Pipeline
from spanguard.hop.room import Room
from spanguard.otlp.signals import Signal
from spanguard.otlp.tenants import Tenant
from spanguard.settings.catalogue import Settings
from spanguard.spool.damage import known_damage, rescue
from spanguard.spool.database import Spool, is_damage
from spanguard.spool.folder import Folder

_log = logging.getLogger(__name__)


def open_pipeline(settings: Settings, folder: Folder) -> Pipeline:
    """Resume from the spool, or from what can be rescued of it."""
    cause, decodable = known_damage(folder), True
    if not cause:
        try:
            return _resume(settings, folder, rescued=False)
        except sqlite3.DatabaseError as error:
            if not is_damage(error):
                raise
            cause = str(error)
        except msgspec.DecodeError as error:
            cause, decodable = str(error), False
    with rescue(folder, cause, keep_state=decodable):
        return _resume(settings, folder, rescued=True)


def _resume(settings: Settings, folder: Folder, *, rescued: bool) -> Pipeline:
    """After an internal error the inbox leaves unjudged, or it could stop every start again."""
    failed = folder.failed.exists()
    with ExitStack() as undo:
        spool = Spool(folder.spool, Budget(settings.memory_limit, settings.disk_limit).log)
        undo.callback(spool.close)
        if failed:
            _log.error(
                "the hop stopped on an internal error; the spans that it held leave unjudged"
            )
            spool.forget_pages()
        pipeline = Pipeline(settings, spool, folder.footprints(settings.disk_limit), time.time)
        missing = folder.acknowledged - pipeline.inbox.last_row
        if missing > 0 and not rescued:
            _log.error(
                "%s lacks its last %d requests, because its log was damaged or deleted; "
                "any of their spans that had not been delivered are gone",
                *(folder.spool, missing),
            )
        damaged = rescued or missing > 0
        pipeline.counts["spool_damaged"] += damaged
        pipeline.counts["check_failures"] += failed
        pipeline.note_downtime(lost_state=damaged or failed)
        try:
            pipeline.replay(judge=not failed)
        except (sqlite3.Error, OSError):
            raise
        except Exception:
            if failed:
                raise
            folder.failed.touch()
            undo.close()
            return _resume(settings, folder, rescued=rescued)
        if damaged or failed:
            # The record of the trouble goes to disk before the signs of it are removed.
            pipeline.checkpoint()
            folder.acknowledged = 0
            folder.failed.unlink(missing_ok=True)
        undo.pop_all()
    return pipeline


class _WithinLimit:
    """Keeps the files that stand in for a downstream within `--disk-limit`."""

    def __init__(self, room: Room) -> None:
        self._room = room
        self._files = FileSender(room.folder.output)

    async def send(self, signal: Signal, tenant: Tenant, body: bytes) -> Outcome:
        output = self._room.folder.output
        # With no file to move away, nothing else could ever make room.
        if not self._room.take_output(len(body)) and any(output.glob("*")):
            return Outcome(Answer.LATER, f"{output} has reached --disk-limit; move its files away")
        return await self._files.send(signal, tenant, body)

    async def close(self) -> None:
        await self._files.close()


class _Discard:
    """For a signal that `--forward-signals` leaves out. Its items count as dropped."""

    async def send(self, signal: Signal, tenant: Tenant, body: bytes) -> Outcome:
        return Outcome(Answer.DELIVERED, refused_items=len(body))

    async def close(self) -> None:
        """Nothing is open."""


def open_senders(
    endpoints: Mapping[Signal, Endpoint | None], room: Room, settings: Settings
) -> dict[Signal, Sender]:
    senders: dict[Signal, Sender] = dict.fromkeys(endpoints, _Discard())
    endpoints = {signal: e for signal, e in endpoints.items() if settings.forwards(signal.name)}
    made: dict[Endpoint | None, Sender] = {None: _WithinLimit(room)}
    for endpoint in endpoints.values():
        if endpoint is not None and endpoint not in made:
            made[endpoint] = sender_for(endpoint)
    if settings.mode == "forward":
        for endpoint in dict.fromkeys(endpoints.values()):
            names = ", ".join(signal.name for signal, e in endpoints.items() if e == endpoint)
            if endpoint is None:
                _log.info(
                    "no downstream (--forward): %s go to JSON lines in %s",
                    names,
                    room.folder.output,
                )
            else:
                _log.info("forwarding %s to %s", names, endpoint)
    return senders | {signal: made[endpoint] for signal, endpoint in endpoints.items()}
