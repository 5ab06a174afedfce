"""`spanguard backfill`."""

import argparse
import io
import os
import sys
from collections import Counter
from collections.abc import Iterator
from datetime import datetime, timedelta, tzinfo
from typing import Any, cast

from dateutil import tz

from spanguard.backfill.logs import LogError, read_log
from spanguard.backfill.rows import MAX_ROWS, Row
from spanguard.backfill.times import TimeFormat
from spanguard.cli.client import AdminClient
from spanguard.cli.main import CommandError

# How many rows are named for each kind of problem.
_SHOWN = 100
_AMBIGUOUS = "its time and tool do not tie it to exactly one lost call"
_OUTSIDE = "matched; its times are within the run, but outside the gap that the call left"


def _utc_offset(seconds: int) -> str:
    return f"{'-' if seconds < 0 else '+'}{abs(seconds) // 3600:02}:{abs(seconds) // 60 % 60:02}"


def _why_held_back(row: Row, result: dict[str, Any], zone: tzinfo | None) -> str:
    if result["reason"] == "other_tool":
        return f"it names the tool {row.tool!a}, but the lost call was to {result['tool']!a}"
    if (offset := result["offset_seconds"]) is None:
        return "its times are not those of the lost call's run; check the date and the log's clock"
    said = f"its times are {abs(offset) / 3600:g} h too {'late' if offset > 0 else 'early'}"
    if zone is not None:
        used = datetime.fromtimestamp(row.start_unix_nano // 10**9, zone).utcoffset() or timedelta()
        fitting = round(used.total_seconds()) + offset
        if -12 * 3600 <= fitting <= 14 * 3600:
            return f"{said}; times without a zone would fit with --timezone={_utc_offset(fitting)}"
    return f"{said}; the log's offset from UTC seems to be wrong by that much"


class _Job:
    def __init__(self, client: AdminClient, zone: tzinfo | None, *, dry_run: bool) -> None:
        self.counts: Counter[str] = Counter()
        self._client = client
        self._zone = zone
        self._dry_run = dry_run
        self._waiting: list[tuple[str, Row]] = []
        # A dry run resolves nothing, so the hop would match a finding again in a later request.
        self._matched: set[str] = set()

    def add(self, place: str, row: Row | str) -> None:
        if isinstance(row, str):
            self._count("invalid", f"{place}: invalid: {row}")
            return
        self._waiting.append((place, row))
        if len(self._waiting) == MAX_ROWS:
            self.send()

    def send(self) -> None:
        waiting, self._waiting = self._waiting, []
        body = {"rows": [row._asdict() for _, row in waiting], "dry_run": self._dry_run}
        answer = self._client.call("POST", "/api/backfill", json=body)
        for (place, row), result in zip(waiting, answer["results"], strict=True):
            outcome, remark = result["outcome"], ""
            if outcome == "matched" and result["finding_id"] in self._matched:
                outcome = "already_done"
            elif outcome == "matched":
                self._matched.add(result["finding_id"])
                if result["outside_gap"]:
                    self._count("outside", f"{place}: {_OUTSIDE}")
            elif outcome == "ambiguous":
                remark = f"{place}: ambiguous: {_AMBIGUOUS}"
            elif outcome == "held_back":
                remark = f"{place}: held back: {_why_held_back(row, result, self._zone)}"
            self._count(outcome, remark)

    def _count(self, what: str, remark: str) -> None:
        self.counts[what] += 1
        if remark and self.counts[what] <= _SHOWN:
            print(remark)
        elif remark and self.counts[what] == _SHOWN + 1:
            print(f"further {what.replace('_', ' ')} rows are not listed")

    def __str__(self) -> str:
        outcomes = ("matched", "already_done", "unmatched", "ambiguous", "held_back", "invalid")
        counts = ", ".join(f"{self.counts[name]} {name.replace('_', ' ')}" for name in outcomes)
        return f"{counts} (dry run: nothing was changed)" if self._dry_run else counts


def _zone(name: str | None) -> tzinfo | None:
    if not name:
        return None
    try:
        return datetime.strptime(name.upper().removeprefix("UTC").removeprefix("GMT"), "%z").tzinfo
    except ValueError:
        # A POSIX zone such as UTC+2 means the opposite of what most people intend.
        zone = None if "+" in name or name[-1].isdigit() else tz.gettz(name)
    if zone is None:
        raise CommandError(
            f"--timezone {name!a} is not a zone such as UTC, Europe/Berlin or +02:00"
        )
    return zone


def _rows(name: str, time_format: TimeFormat) -> Iterator[tuple[int, Row | str]]:
    try:
        with cast(io.BufferedReader, sys.stdin.buffer) if name == "-" else open(name, "rb") as file:
            yield from read_log(file, time_format)
    except OSError as error:
        raise CommandError(f"{name}: {error.strerror}") from None
    except LogError as error:
        raise CommandError(f"{name}: {error}") from None


def run(arguments: argparse.Namespace) -> int:
    time_format = TimeFormat(_zone(arguments.timezone), arguments.day_first)
    job = _Job(AdminClient(arguments, os.environ), time_format.zone, dry_run=arguments.dry_run)
    unusable = []
    try:
        for name in arguments.files:
            valid = set()
            for line, row in _rows(name, time_format):
                job.add(f"{name}: line {line}", row)
                valid.add(isinstance(row, Row))
            if valid == {False}:
                unusable.append(name)
        if len(unusable) < len(arguments.files):
            job.send()
    except CommandError:
        if job.counts["matched"]:
            print(f"before the error: {job}")
        raise
    print(job)
    if unusable:
        raise CommandError(f"no valid row in {', '.join(unusable)}")
    return 0
