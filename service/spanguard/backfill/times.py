"""Reads times as logs and spreadsheets write them, and guesses nothing."""

import re
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from decimal import Decimal
from typing import Final, NamedTuple

from dateutil import parser

from spanguard.backfill.rows import EARLIEST, LATEST

_NUMBER: Final = re.compile(r"\d{1,19}(?:[.,]\d{1,30})?(?:e\+?\d\d?)?", re.I | re.A)
_GROUPED: Final = re.compile(r"\d{1,3}([,.'\u2019\s])\d{3}(?:\1\d{3}){2,}(?=[.,]\d+$|$)")
# `datetime` stops at microseconds.
_FRACTION: Final = re.compile(r"(?:(?<=\d:\d\d:\d\d)|(?<=T\d{6}))[.,](\d+)")
# dateutil reads GMT+2 as POSIX does, as two hours behind; in logs it means ahead.
# It also stumbles over a zone's name after the offset, and over Kibana's and Apache's separators.
_NOISE: Final = re.compile(
    r"(?:GMT|UTC)(?=[+-]\d)|[(\[][^()\[\]]*[)\]]$|(?<=[+-]\d{4}) [A-Z]{3,5}$|@|(?<=/\d{4}):"
)
_YEAR_FIRST: Final = re.compile(r"(?<![\d:+-])\d{4}(?:[-/.]\s?\d|\d{4})")
_DEFAULTS: Final = (datetime(2004, 1, 1, 1, 1), datetime(2008, 3, 3, 3, 3))
_EPOCH: Final = datetime(1970, 1, 1, tzinfo=UTC)


class Unclear(Exception):
    """The time has several readings, and so will the rest of its file."""


class TimeFormat(NamedTuple):
    """What the user has said about how times are written."""

    zone: tzinfo | None = None
    day_first: bool | None = None


def nanoseconds(written: str, time_format: TimeFormat) -> int:
    """Raises `Unclear`, or `ValueError` if this is no time."""
    text = written.strip()
    if len(text) > 100:
        raise ValueError("is not a time")
    if grouped := _GROUPED.match(text):
        text = grouped[0].replace(grouped[1], "") + text[grouped.end() :]
    if _NUMBER.fullmatch(text) and not re.fullmatch(r"\d{14}", text):
        return _from_epoch(Decimal(text.replace(",", ".")))
    fraction = _FRACTION.search(text)
    try:
        moment = _moment(_FRACTION.sub("", text), time_format)
        found = (moment - _EPOCH) // timedelta(microseconds=1) * 1000
    except (parser.ParserError, ArithmeticError):
        raise ValueError("is not a time") from None
    found += int(fraction[1][:9].ljust(9, "0")) if fraction else 0
    if not EARLIEST <= found <= LATEST:
        raise ValueError("is not between the years 2001 and 2262")
    return found


def _from_epoch(number: Decimal) -> int:
    for power in (9, 6, 3, 0):
        if EARLIEST <= number.scaleb(power) <= LATEST:
            if int(number.as_tuple().exponent) + power > 9:
                raise ValueError("has lost its last digits; export the column as text")
            return int(number.scaleb(power))
    raise ValueError("is not seconds, milliseconds, microseconds or nanoseconds since 1970")


def _moment(text: str, time_format: TimeFormat) -> datetime:
    name = None
    if re.fullmatch(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(Z|[+-]\d\d:\d\d)?", text):
        try:
            moment = datetime.fromisoformat(text)
        except ValueError:
            raise parser.ParserError(text) from None
    else:
        moment, name = _spelled_out(_NOISE.sub(" ", text), time_format.day_first)
    if moment.tzinfo is not None:
        return moment
    if time_format.zone is None:
        lacks = f"has the zone {name}, which names no single offset" if name else "has no zone"
        raise Unclear(f"{lacks}; pass --timezone, such as UTC or Europe/Berlin")
    readings = [moment.replace(tzinfo=time_format.zone, fold=fold) for fold in (0, 1)]
    readings = [reading for reading in readings if name in (None, reading.tzname())]
    if not readings:
        raise Unclear(f"has the zone {name}, which --timezone does not use at that time")
    if readings[0].utcoffset() != readings[-1].utcoffset():
        raise ValueError("falls into a change of the clocks, so it needs its offset")
    return readings[0]


def _spelled_out(text: str, day_first: bool | None) -> tuple[datetime, str | None]:
    """Return the time, and the name of its zone if that is all there is of it."""
    names: list[str | None] = []

    def zone(name: str | None, offset: int | None) -> tzinfo | None:
        names.append(name)
        return None if offset is None else timezone(timedelta(seconds=offset))

    def read(default: datetime, *, day: bool, year: bool = False) -> datetime:
        return parser.parse(text, default=default, tzinfos=zone, dayfirst=day, yearfirst=year)

    # After a leading year comes the month, whatever the user has said.
    settled = False if _YEAR_FIRST.search(text) else day_first
    moment = read(_DEFAULTS[0], day=bool(settled))
    if moment != read(_DEFAULTS[1], day=bool(settled)):
        raise ValueError("lacks a part of its date or its time of day")
    if settled is None:
        others = read(_DEFAULTS[0], day=True), read(_DEFAULTS[0], day=False, year=True)
        if moment != others[0] or (moment != others[1] and not re.search("[a-z]{3}", text)):
            raise Unclear(
                "has its day and month in no clear order; pass --day-first or --month-first"
            )
    return moment, names[0] if names else None
