"""What the detector tells its driver."""

import math
from typing import Any

from msgspec import Struct

from spanguard.dialects.reader import SpanReader
from spanguard.model.findings import Finding, Verdict
from spanguard.model.spans import Origin, SpanSummary
from spanguard.otlp.tenants import Tenant


class SpanGroup(Struct, eq=False, gc=False):
    """What the spans of one scope of one request share."""

    reader: SpanReader
    tenant: Tenant
    # The driver's own reference to where it keeps them safe.
    ref: Any
    arrival: float


# Spans that may leave, as bytes with their marks. It is about one batch's worth.
Release = dict[SpanGroup, list[bytes]]


class Decisions(Struct, gc=False):
    """What is newly decided about one trace."""

    verdicts: list[Verdict]
    raised: list[Finding] = []
    # Each with what resolved it.
    resolved: list[tuple[Finding, str]] = []
    # Those that a rule hides.
    accepted: list[Finding] = []
    tenant: str = ""
    # The absences that are still waited on, and when the first wait ends.
    pending: list[Finding] = []
    next_due: float = math.inf
    # The trace's spans, if anything was raised or resolved.
    spans: dict[bytes, SpanSummary] = {}
    # The tenant, the service and the cause, for each run whose findings a gap holds back.
    held_back: tuple[tuple[str, str, str], ...] = ()


class Events(Struct):
    releases: list[Release] = []
    decisions: list[Decisions] = []
    # For each span that looks like an LLM's and matches no dialect, who emitted it.
    unrecognised: list[Origin] = []
    # Exceptions in a dialect or a check.
    failures: int = 0
