"""Opens the data folder's contents and the downstreams."""

import logging
import sqlite3
import time
from collections.abc import Mapping

import msgspec

from spanguard.forward.dispatcher import sender_for
from spanguard.forward.endpoint import Endpoint
from spanguard.forward.outcome import Sender
from spanguard.forward.to_files import FileSender
from spanguard.hop.budget import Budget
from spanguard.hop.pipeline import Pipeline
from spanguard.otlp.signals import Signal
from spanguard.settings.catalogue import Settings
from spanguard.spool.damage import marker, replace_damaged
from spanguard.spool.database import Spool, is_damage
from spanguard.spool.folder import Folder

_log = logging.getLogger(__name__)


def open_pipeline(settings: Settings, folder: Folder) -> Pipeline:
    """Resume from the spool, or from what can be rescued of it."""
    log_size = Budget(settings.memory_limit, settings.disk_limit).log
    cause = "found while the hop last ran" if marker(folder.spool).exists() else ""
    spool = None
    try:
        if not cause:
            spool = Spool(folder.spool, log_size)
            lost = spool.is_new and folder.used_before
            if lost:
                _log.error("%s was missing or empty; any spans that it held are gone", folder.spool)
            return _resume(settings, folder, spool, lost=lost)
    except (sqlite3.DatabaseError, msgspec.DecodeError, KeyError) as error:
        if isinstance(error, sqlite3.DatabaseError) and not is_damage(error):
            raise
        if spool is not None:
            spool.close()
        cause = str(error)
    return _resume(settings, folder, replace_damaged(folder.spool, log_size, cause), lost=True)


def _resume(settings: Settings, folder: Folder, spool: Spool, *, lost: bool) -> Pipeline:
    pipeline = Pipeline(settings, spool, folder.footprints(settings.disk_limit), time.time)
    pipeline.counts["spool_damaged"] += lost
    pipeline.note_downtime(lost_state=lost)
    pipeline.replay()
    return pipeline


def open_senders(
    endpoints: Mapping[Signal, Endpoint | None], folder: Folder, *, announce: bool
) -> dict[Signal, Sender]:
    made: dict[Endpoint | None, Sender] = {None: FileSender(folder.output)}
    for endpoint in endpoints.values():
        if endpoint is not None and endpoint not in made:
            made[endpoint] = sender_for(endpoint)
    if announce:
        for endpoint in dict.fromkeys(endpoints.values()):
            names = ", ".join(signal.name for signal, e in endpoints.items() if e == endpoint)
            if endpoint is None:
                _log.info(
                    "no downstream (--forward): %s go to JSON lines in %s", names, folder.output
                )
            else:
                _log.info("forwarding %s to %s", names, endpoint)
    return {signal: made[endpoint] for signal, endpoint in endpoints.items()}
