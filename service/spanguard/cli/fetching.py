"""Reads the backend that `check --from` names."""

import argparse
import os
import sys
import time
from contextlib import suppress
from datetime import datetime

from tqdm import tqdm

from spanguard.cli.fetch_flags import DEFAULT_SINCE
from spanguard.cli.main import CommandError
from spanguard.fetch.api import FetchError
from spanguard.fetch.backend import Period, iso, nanoseconds
from spanguard.fetch.connection import connect
from spanguard.fetch.download import OPEN_TRACE_FACTOR, Download
from spanguard.model.text import printable
from spanguard.offline.checker import BatchChecker
from spanguard.report.report import Extent
from spanguard.settings.units import Duration


def fetch_traces(arguments: argparse.Namespace, checker: BatchChecker) -> Extent:
    try:
        return _fetch(arguments, checker)
    except FetchError as error:
        raise CommandError(printable(str(error))) from None


def _fetch(arguments: argparse.Namespace, checker: BatchChecker) -> Extent:
    now = time.time_ns()
    period, services = _period(arguments, now), arguments.services
    if arguments.limit < 1:
        raise FetchError("--limit must be 1 or more")
    try:
        min_age = Duration.parse(arguments.min_age)
    except ValueError as error:
        raise FetchError(f"--min-age: {error}") from None
    kind, url = arguments.source
    backend = connect(kind, url, arguments.ca or "", services, os.environ)
    with tqdm(desc=kind, unit=" traces", leave=False, disable=None) as bar:
        download = Download(
            backend, checker, limit=arguments.limit, now=now, min_age=min_age.nanoseconds, bar=bar
        )
        if not arguments.trace_ids:
            download.period(services, period)
        elif absent := download.traces(services, arguments.trace_ids):
            raise FetchError(f"{backend.api.url} has no whole trace {', '.join(absent)}")
    notes = _notes(download, arguments)
    if not download.judged:
        whose = f" of the {backend.unit} {' or '.join(services)}" if services else ""
        when = f"from {_shown(period.start)} to {_shown(period.end)}"
        notes = notes or [f"{backend.api.url} has no trace{whose} {when}; try an earlier --since"]
    elif services:
        notes.append(
            f"a tool span that began its own trace in another {backend.unit} counts as lost, "
            "unless --service names that one too"
        )
    for note in notes:
        print(f"spanguard check: {printable(note)}", file=sys.stderr)
    return Extent(sum(download.judged.values()), len(download.judged), notes)


def _notes(download: Download, arguments: argparse.Namespace) -> list[str]:
    notes = []
    if download.cut_at is not None and arguments.trace_ids:
        notes.append(
            f"over {arguments.limit} other traces began meanwhile and may hold tool spans, so "
            "some calls cannot be judged; raise --limit or choose a --service"
        )
    elif download.cut_at is not None:
        notes.append(
            f"--limit {arguments.limit} cut the period short: traces from before "
            f"{_shown(download.cut_at)} were not read"
        )
    if download.unfinished:
        notes.append(
            f"left out {download.unfinished} trace(s) that may get more spans, being younger than "
            f"--min-age {arguments.min_age}, or than {OPEN_TRACE_FACTOR} times that with a parent "
            "span missing"
        )
    if download.unreadable > 0:
        notes.append(f"left out {download.unreadable} trace(s) that were not returned whole")
    if download.failure:
        notes.append(str(download.failure))
    return notes


def _period(arguments: argparse.Namespace, now: int) -> Period:
    end = min(_time("--until", arguments.until or "0", now), now)
    start = _time("--since", arguments.since or DEFAULT_SINCE, now if arguments.since else end)
    if start >= end:
        raise FetchError("--since must be earlier than --until, and than now")
    return Period(start, end)


def _time(flag: str, written: str, now: int) -> int:
    """A time without a zone is local."""
    with suppress(ValueError, OverflowError):
        return max(now - Duration.parse(written).nanoseconds, 0)
    with suppress(ValueError, OverflowError):
        return max(nanoseconds(datetime.fromisoformat(written)), 0)
    raise FetchError(f"{flag} takes a duration such as 90m or 7d, or a time: 2026-05-01T09:00Z")


def _shown(time: int) -> str:
    return f"{iso(time)[:19]}Z"
