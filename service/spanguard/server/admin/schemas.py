"""The API's answers, which read their fields from the store's records."""

from datetime import UTC, datetime
from typing import Annotated, Any, Final, Literal, Self, get_type_hints

from pydantic import (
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
from spanguard.model.causes import advice
from spanguard.model.owners import owner_labels
from spanguard.model.spans import MAX_NAME
from spanguard.store.records import (
    SECOND,
    FindingRecord,
)

MAX_GROUPS: Final = 5000


def _as_labels(owner: str | dict[str, str]) -> dict[str, str]:
    return owner_labels(owner) if isinstance(owner, str) else owner


def rfc3339(microsecond: float) -> datetime:
    return datetime.fromtimestamp(microsecond / SECOND, UTC)


Time = Annotated[datetime, BeforeValidator(rfc3339)]
NullIfEmpty = Annotated[str | None, BeforeValidator(lambda text: text or None)]
Hex = BeforeValidator(lambda raw: raw.hex() or None)


class Answer(BaseModel):
    # Building these takes time at the start.
    model_config = ConfigDict(
        extra="forbid",
        defer_build=True,
        from_attributes=True,
        json_schema_serialization_defaults_required=True,
    )


class Problem(Answer):
    detail: str


_judged: dict[str, Any] = {name: (t, ...) for name, t in get_type_hints(FindingRecord).items()}
_Judged: Any = create_model("_Judged", __base__=Answer, **_judged)
Sampled = Annotated[
    bool, Field(description="Whether matching findings may have gone unstored, or been evicted.")
]


class _Advised(Answer):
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


class Findings(Answer):
    findings: list[Finding]
    total: int = Field(description="How many findings match, on any page.")
    next_cursor: Annotated[str, BeforeValidator(lambda at: f"{at[0]}-{at[1]}")] | None
    sampled: Sampled


class SkeletonSpan(Answer):
    span_id: str
    parent_span_id: str | None
    name: str
    role: str
    start_unix_nano: str
    end_unix_nano: str
    label: str | None
    call_id: str | None
    backfilled: bool


class Advice(Answer):
    meaning: str
    causes: str
    fix: str


class FindingDetail(Answer):
    finding: Finding
    skeleton: list[SkeletonSpan]
    spans: int = Field(description="How many spans the trace has; the skeleton may show fewer.")
    related: list[Finding]
    kind: Advice
    trace_url: str | None


class Owned(Answer):
    service: str
    agent: NullIfEmpty
    environment: NullIfEmpty
    namespace: NullIfEmpty
    tenant: NullIfEmpty
    owner: Annotated[dict[str, str], BeforeValidator(_as_labels)]


class Group(_Advised, Owned):
    service_version: NullIfEmpty
    tool: NullIfEmpty
    severity: str
    open: int
    resolved: int
    first_seen: Time
    last_seen: Time


class Summary(Answer):
    groups: list[Group]
    sampled: Sampled
    truncated: bool = Field(description=f"Whether there are more than these {MAX_GROUPS} groups.")


class HopProblem(Answer):
    name: Literal["downstream", "refusing", "spool", "store", "rules"]
    message: str


class UnrecognisedScope(Answer):
    service: str
    scope: str
    spans: int


class HopStatus(Answer):
    problems: list[HopProblem]
    spans_received: int
    unrecognised: list[UnrecognisedScope]


class RunVerdict(Answer):
    span_id: Annotated[str, Hex]
    service: str
    agent: NullIfEmpty
    verdict: Literal["ok", "violated", "inconclusive"]
    reason: NullIfEmpty


class TraceStatus(Answer):
    trace_id: str
    tenant: NullIfEmpty
    status: Literal["judged", "waiting", "no_run", "not_remembered"]
    verdict: Literal["ok", "violated", "inconclusive"] | None = Field(
        description="Its worst run's."
    )
    runs: list[RunVerdict]
    findings: list[Finding] = Field(description="The stored ones, from any replica.")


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


class BackfillResult(Answer):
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


class Backfilled(Answer):
    results: list[BackfillResult] = Field(description="One for each row, in order.")
