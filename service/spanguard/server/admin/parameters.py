"""The API's parameters."""

import re
import time
from collections.abc import Collection
from datetime import datetime
from typing import Annotated, Any, Final, Literal

from msgspec import structs
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from spanguard.model.causes import CAUSES
from spanguard.model.kinds import KINDS, Severity
from spanguard.model.owners import NONE
from spanguard.model.spans import MAX_NAME
from spanguard.settings.units import Duration
from spanguard.store.records import END_OF_TIME, LABELS, SECOND, Filters, Position

MAX_PAGE: Final = 1000
_YEAR_10000: Final = 253_402_300_800


def microseconds(written: str) -> int:
    """Read a time, or a duration as that long ago."""
    # An unescaped + in a URL arrives as a space.
    text = re.sub(r"(:\d\d(?:\.\d+)?) (\d\d:?\d\d)$", r"\1+\2", written.strip())
    try:
        if re.fullmatch(r"\d+(\.\d+)?", text):
            seconds = float(text)
        elif re.match(r"\d{4}-", text):
            moment = datetime.fromisoformat(text.upper())
            seconds = moment.timestamp() if moment.tzinfo else _YEAR_10000
        else:
            seconds = time.time() - Duration.parse(text)
    except ValueError:
        seconds = _YEAR_10000
    if seconds >= _YEAR_10000:
        raise ValueError(
            "must be an RFC 3339 time with its zone, seconds since 1970, or a duration such as 1h"
        )
    return round(max(0.0, seconds) * SECOND)


def _is_time(written: str) -> str:
    microseconds(written)
    return written


def one_of(names: Collection[str]) -> AfterValidator:
    return _matches("|".join(names), f"one of {', '.join(names)}")


def _matches(pattern: str, what: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text.lower()):
            raise ValueError(f"must be {what}")
        return text.lower()

    return AfterValidator(check)


When = Annotated[
    str,
    AfterValidator(_is_time),
    Field(
        description="RFC 3339, seconds since 1970, or a duration such as `1h` for that long ago."
    ),
]
FindingId = Annotated[str, _matches("[0-9a-f]{24}", "24 hexadecimal digits")]
TraceId = Annotated[str, _matches("[0-9a-f]{32}", "32 hexadecimal digits")]
Labels = Annotated[
    list[str],
    Field(max_length=100, description=f"Repeat it to match any. `{NONE}` matches no value."),
]


class _Parameters(BaseModel):
    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _without_blanks(cls, given: dict[str, Any]) -> dict[str, Any]:
        """A form sends the fields that were left empty, and a pasted value may end in a space."""
        values = {
            name: [*filter(None, map(str.strip, value))] if isinstance(value, list) else value
            for name, value in given.items()
        }
        values |= {name: value.strip() for name, value in given.items() if isinstance(value, str)}
        return {k: v for k, v in values.items() if v != "" or k not in cls.model_fields}


class TenantQuery(_Parameters):
    tenant: str | None = Field(None, max_length=1024)


class AgentQuery(_Parameters):
    since: When | None = None
    service: Labels = []
    agent: Labels = []
    environment: Labels = []
    namespace: Labels = []
    tenant: Labels = []
    owner: list[str] = Field(
        [], max_length=100, description=f"As `team=payments`, or `{NONE}`. Each name must match."
    )

    def filters(self) -> Filters:
        labels = {name: values for name in LABELS if (values := getattr(self, name, None))}
        return Filters(labels=labels, since=microseconds(self.since) if self.since else 0)


class FilterQuery(AgentQuery):
    until: When | None = None
    kind: list[Annotated[str, one_of(KINDS)]] = Field([], max_length=100)
    severity: list[Severity] = Field([], max_length=100)
    cause: list[Annotated[str, one_of(CAUSES)]] = Field([], max_length=100)
    tool: Labels = []
    service_version: Labels = []
    trace_id: TraceId | None = None
    call_id: str | None = None
    id: str | None = Field(None, description="A call's id, or either trace id of a finding.")
    status: Literal["open", "resolved"] | None = None

    def filters(self) -> Filters:
        return structs.replace(
            super().filters(),
            trace_id=self.trace_id,
            # Longer ids are stored cut.
            call_id=self.call_id and self.call_id[:MAX_NAME],
            any_id=self.id and self.id[:MAX_NAME],
            status=self.status,
            until=microseconds(self.until) if self.until else END_OF_TIME,
        )


class PageQuery(FilterQuery):
    limit: int = Field(100, ge=1, le=MAX_PAGE)
    cursor: Annotated[str, _matches("[0-9]{1,18}-[0-9]{1,18}", "a `next_cursor`")] | None = None

    def before(self) -> Position | None:
        first_seen, _, number = (self.cursor or "").partition("-")
        return (int(first_seen), int(number)) if self.cursor else None
