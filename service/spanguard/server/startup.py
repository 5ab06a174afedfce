"""Opens the data folder's contents and the downstreams."""

import logging
import sqlite3
import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack

import msgspec

from spanguard.export.dispatcher import sender_for
from spanguard.export.endpoint import Endpoint
from spanguard.export.outcome import Answer, Outcome, Sender
from spanguard.export.to_files import FileSender
from spanguard.otlp.signals import Signal
from spanguard.otlp.tenants import Tenant
from spanguard.server.budget import Budget
from spanguard.server.limiter import ResourceLimiter
from spanguard.server.pipeline import Pipeline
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
        pipeline = Pipeline(settings, spool, folder.seen_traces(settings.disk_limit), time.time)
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
        try:
            pipeline.resume(judge=not failed, lost_state=damaged or failed)
        except (sqlite3.Error, OSError):
            raise
        except Exception:
            if failed:
                raise
            folder.failed.touch()
            undo.close()
            return _resume(settings, folder, rescued=rescued)
        if damaged or failed:
            # The record of the gap goes to disk before the signs of it are removed.
            pipeline.checkpoint()
            folder.acknowledged = 0
            folder.failed.unlink(missing_ok=True)
        undo.pop_all()
    return pipeline


class _Discard(Sender):
    """For a signal that `--forward-signals` leaves out. Its items count as dropped."""

    async def send(self, signal: Signal, tenant: Tenant, body: bytes) -> Outcome:
        return Outcome(Answer.DELIVERED, refused_items=len(body))


def open_senders(
    endpoints: Mapping[Signal, Endpoint | None], limiter: ResourceLimiter, settings: Settings
) -> dict[Signal, Sender]:
    senders: dict[Signal, Sender] = dict.fromkeys(endpoints, _Discard())
    sharing: defaultdict[Endpoint | None, list[Signal]] = defaultdict(list)
    for signal, endpoint in endpoints.items():
        if settings.forwards(signal.name):
            sharing[endpoint].append(signal)
    output = limiter.folder.output
    for endpoint, signals in sharing.items():
        sender = sender_for(endpoint) if endpoint else FileSender(output, limiter.take_output)
        senders |= dict.fromkeys(signals, sender)
    for endpoint, signals in sharing.items() if settings.mode == "forward" else ():
        names = ", ".join(signal.name for signal in signals)
        if endpoint:
            _log.info("forwarding %s to %s", names, endpoint)
        else:
            _log.info("no downstream (--forward): %s go to JSON lines in %s", names, output)
    return senders
