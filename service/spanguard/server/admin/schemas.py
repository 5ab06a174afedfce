"""The API's parameters, and its answers, which read their fields from the store's records."""

import re
import time
from collections.abc import Collection
from datetime import UTC, datetime
from typing import Annotated, Any, Final, Literal, Self, get_type_hints

from pydantic import (
    AfterValidator,
    AliasPath,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    computed_field,
    create_model,
    model_validator,
)

from spanguard.backfill.rows import EARLIEST, LATEST, MAX_ROWS, Outcome, Reason
from spanguard.model.causes import CAUSES, advice
from spanguard.model.kinds import KINDS, Severity
from spanguard.model.spans import MAX_NAME
from spanguard.settings.units import Duration
from spanguard.store.records import (
    END_OF_TIME,
    LABELS,
    SECOND,
    Counts,
    Filters,
    FindingRecord,
    Position,
)

MAX_PAGE: Final = 1000
MAX_GROUPS: Final = 5000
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


def rfc3339(microsecond: float) -> datetime:
    return datetime.fromtimestamp(microsecond / SECOND, UTC)


def _is_time(written: str) -> str:
    microseconds(written)
    return written


def _one_of(names: Collection[str]) -> AfterValidator:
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
Labels = Annotated[list[str], Field(max_length=100, description="Repeat it to match any of them.")]


class _Parameters(BaseModel):
    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _without_blanks(cls, given: dict[str, Any]) -> dict[str, Any]:
        """A form sends the fields that were left empty."""
        return {
            name: [*filter(None, value)] if isinstance(value, list) else value
            for name, value in given.items()
            if value != "" or name not in cls.model_fields
        }


class OverviewQuery(_Parameters):
    since: When | None = None


class FilterQuery(OverviewQuery):
    until: When | None = None
    kind: list[Annotated[str, _one_of(KINDS)]] = Field([], max_length=100)
    severity: list[Severity] = Field([], max_length=100)
    service: Labels = []
    agent: Labels = []
    tool: Labels = []
    service_version: Labels = []
    cause: list[Annotated[str, _one_of(CAUSES)]] = Field([], max_length=100)
    tenant: Labels = []
    namespace: Labels = []
    environment: Labels = []
    trace_id: Annotated[str, _matches("[0-9a-f]{32}", "32 hexadecimal digits")] | None = None
    call_id: str | None = None
    status: Literal["open", "resolved"] | None = None

    def filters(self) -> Filters:
        return Filters(
            labels={name: values for name in LABELS if (values := getattr(self, name))},
            trace_id=self.trace_id,
            call_id=self.call_id,
            status=self.status,
            since=microseconds(self.since) if self.since else 0,
            until=microseconds(self.until) if self.until else END_OF_TIME,
        )


class PageQuery(FilterQuery):
    limit: int = Field(100, ge=1, le=MAX_PAGE)
    cursor: Annotated[str, _matches("[0-9]{1,18}-[0-9]{1,18}", "a `next_cursor`")] | None = None

    def before(self) -> Position | None:
        first_seen, _, number = (self.cursor or "").partition("-")
        return (int(first_seen), int(number)) if self.cursor else None


Time = Annotated[datetime, BeforeValidator(rfc3339)]
Digits = Annotated[str, BeforeValidator(str)]
NullIfEmpty = Annotated[str | None, BeforeValidator(lambda text: text or None)]
Hex = BeforeValidator(lambda raw: raw.hex() or None)


class _Answer(BaseModel):
    # Building these takes time at the start.
    model_config = ConfigDict(
        extra="forbid",
        defer_build=True,
        from_attributes=True,
        json_schema_serialization_defaults_required=True,
    )


class Problem(_Answer):
    detail: str


_judged: dict[str, Any] = {name: (t, ...) for name, t in get_type_hints(FindingRecord).items()}
_Judged: Any = create_model("_Judged", __base__=_Answer, **_judged)
Sampled = Annotated[
    bool, Field(description="Whether matching findings may have gone unstored, or been evicted.")
]


class _Advised(_Answer):
    kind: str
    cause: NullIfEmpty

    @computed_field(description="`application` or `pipeline`, where the cause shows which.")  # type: ignore[prop-decorator]
    @property
    def fixed_by(self) -> str | None:
        return advice(self.kind, self.cause).fixed_by or None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def fix(self) -> str:
        return advice(self.kind, self.cause).fix


class Finding(_Judged, _Advised):  # type: ignore[misc]
    status: Literal["open", "resolved"]
    first_seen: Time
    resolved_at: Time | None
    resolved_by: str | None


class Findings(_Answer):
    findings: list[Finding]
    next_cursor: Annotated[str, BeforeValidator(lambda at: f"{at[0]}-{at[1]}")] | None
    sampled: Sampled


class SkeletonSpan(_Answer):
    span_id: Annotated[str, Hex] = Field(validation_alias="id")
    parent_span_id: Annotated[str | None, Hex] = Field(validation_alias="parent")
    name: str
    role: str
    start_unix_nano: Digits = Field(validation_alias="start")
    end_unix_nano: Digits = Field(validation_alias="end")
    label: NullIfEmpty
    call_id: NullIfEmpty


class Advice(_Answer):
    meaning: str
    causes: str
    fix: str


class FindingDetail(_Answer):
    finding: Finding
    skeleton: list[SkeletonSpan]
    spans: int = Field(description="How many spans the trace has; the skeleton may show fewer.")
    related: list[Finding]
    kind: Advice
    trace_url: str | None


class Group(_Advised):
    service: str
    agent: NullIfEmpty
    service_version: NullIfEmpty
    tool: NullIfEmpty
    severity: str
    open: int
    resolved: int
    first_seen: Time
    last_seen: Time


class Summary(_Answer):
    groups: list[Group]
    sampled: Sampled
    truncated: bool = Field(description=f"Whether there are more than these {MAX_GROUPS} groups.")


class Runs(_Answer):
    ok: int
    violated: int
    inconclusive: int


class Calls(_Answer):
    matched: int
    lost: int
    detached: int
    unconfirmed: int
    exempt: int


class Turns(_Answer):
    covered: int
    uncovered: int


class Hour(_Answer):
    start: Time
    calls: int = Field(description="Calls that should have a span: all but the exempt.")
    missing: int = Field(description="Lost and detached calls, by their first outcome.")


class Agent(_Answer):
    service: str
    agent: NullIfEmpty
    runs: Runs
    inconclusive_reasons: dict[str, int]
    calls: Calls
    turns: Turns
    resolved_calls: int = Field(description="Lost and detached calls that were resolved.")
    unaccounted_seconds: float
    last_run: Time | None
    hours: list[Hour]

    @classmethod
    def of(cls, service: str, agent: str, total: Counts, hours: dict[int, Counts]) -> Self:
        def count(*names: str, counts: Counts = total) -> int:
            return round(sum([counts.get(name, 0) for name in names]))

        prefix, missing = "runs/inconclusive/", ("lost", "detached")
        reasons = {k.removeprefix(prefix): count(k) for k in total if k.startswith(prefix)}
        runs = {name: count(f"runs/{name}/") for name in ("ok", "violated")}
        by_hour = [
            {
                "start": start,
                "calls": count("matched", "unconfirmed", *missing, counts=counts),
                "missing": count(*missing, counts=counts),
            }
            for start, counts in sorted(hours.items())
        ]
        fields = {
            "service": service,
            "agent": agent,
            "runs": Runs(**runs, inconclusive=sum(reasons.values())),
            "inconclusive_reasons": reasons,
            "calls": {name: count(name) for name in Calls.model_fields},
            "turns": {name: count(f"{name}_turns") for name in Turns.model_fields},
            "resolved_calls": count("resolved"),
            "unaccounted_seconds": round(total.get("unaccounted", 0.0), 3),
            "last_run": total.get("last_run", 0) * SECOND or None,
            "hours": by_hour,
        }
        return cls.model_validate(fields)


class Overview(_Answer):
    agents: list[Agent]
    mode: Literal["forward", "observe"]
    retention_seconds: float


class BackfillRow(BaseModel, extra="forbid"):
    call_id: str = Field(min_length=1, max_length=MAX_NAME)
    start_unix_nano: int = Field(ge=EARLIEST, le=LATEST)
    end_unix_nano: int = Field(ge=EARLIEST, le=LATEST)
    tool: str = Field("", max_length=MAX_NAME)
    failed: bool = False

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.end_unix_nano < self.start_unix_nano:
            raise ValueError("end_unix_nano is before start_unix_nano")
        return self


class Backfill(BaseModel, extra="forbid"):
    rows: list[BackfillRow] = Field(max_length=MAX_ROWS)
    dry_run: bool = False


class BackfillResult(_Answer):
    outcome: Outcome
    finding_id: str | None = Field(None, validation_alias=AliasPath("finding", "id"))
    tool: str | None = Field(
        None, validation_alias=AliasPath("finding", "tool"), description="The tool of that finding."
    )
    outside_gap: bool = Field(
        description="Whether the times of a row that is matched or held back miss the run's gap."
    )
    reason: Reason | None = Field(description="Why the row is held back.")
    offset_seconds: int | None = Field(
        description="How far its times are ahead, if a wrong time zone would explain them."
    )


class Backfilled(_Answer):
    results: list[BackfillResult] = Field(description="One for each row, in order.")
