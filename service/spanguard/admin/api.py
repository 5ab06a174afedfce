"""The findings API. Queries and their encoding run on the store's threads."""

import csv
import io
from collections.abc import AsyncIterator, Callable
from typing import TYPE_CHECKING, Annotated, Any, Final

import msgspec
from fastapi import APIRouter, Depends, FastAPI, HTTPException, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, StreamingResponse
from msgspec import structs

from spanguard.admin import schemas
from spanguard.admin.schemas import rfc3339
from spanguard.backfill.filler import Conflict, Filler
from spanguard.backfill.rows import Row
from spanguard.checks.catalogue import KINDS, OUTCOMES
from spanguard.hop.engine import Engine
from spanguard.otlp.errors import Unavailable
from spanguard.settings.catalogue import Settings
from spanguard.store.journal import Bone, decode_skeleton
from spanguard.store.keeper import Keeper
from spanguard.store.records import LABELS, SECOND, Filters, Group, Position, Stored, StoreError

if TYPE_CHECKING:
    from spanguard.store.findings import Store

CSV_COLUMNS: Final = (
    *("call_id", "tool", "kind", "service", "agent", "service_version", "tenant", "trace_id"),
    *("run_span_id", "gap_start", "gap_end", "first_seen", "finding_id"),
)
_CSV_PAGE: Final = 2000
# How long a query waits for findings that are on their way to the store.
_CATCH_UP: Final = 0.1
_ERRORS: Final[dict[int | str, dict[str, Any]]] = {
    422: {"model": schemas.Problem, "description": "A parameter is unknown or malformed."},
    503: {"model": schemas.Problem, "description": "The store cannot be used."},
}


def _finding(stored: Stored) -> dict[str, Any]:
    return structs.asdict(stored.finding) | {
        "status": "resolved" if stored.resolved_by else "open",
        "first_seen": rfc3339(stored.position.seen),
        "resolved_at": None if stored.resolved_at is None else rfc3339(stored.resolved_at),
        "resolved_by": stored.resolved_by,
    }


def _span(bone: Bone) -> dict[str, Any]:
    return {
        "span_id": bone.id.hex(),
        "parent_span_id": bone.parent.hex() or None,
        "name": bone.name,
        "role": bone.role,
        "start_unix_nano": str(bone.start),
        "end_unix_nano": str(bone.end),
        "label": bone.label or None,
        "call_id": bone.call_id or None,
    }


def _group(group: Group) -> dict[str, Any]:
    service, agent, version, tool, kind, severity = group.labels
    return {
        "service": service,
        "agent": agent or None,
        "service_version": version or None,
        "tool": tool or None,
        "kind": kind,
        "severity": severity,
        "open": group.open,
        "resolved": group.resolved,
        "first_seen": rfc3339(group.first_seen),
        "last_seen": rfc3339(group.last_seen),
    }


def _agent(
    labels: tuple[str, str], total: dict[str, float], hours: dict[int, dict[str, float]]
) -> dict[str, Any]:
    def count(counts: dict[str, float], *names: str) -> int:
        return round(sum([counts.get(name, 0) for name in names]))

    prefix = "runs/inconclusive/"
    reasons = {k.removeprefix(prefix): round(n) for k, n in total.items() if k.startswith(prefix)}
    return {
        "service": labels[0],
        "agent": labels[1] or None,
        "runs": {
            "ok": count(total, "runs/ok/"),
            "violated": count(total, "runs/violated/"),
            "inconclusive": sum(reasons.values()),
        },
        "inconclusive_reasons": reasons,
        "calls": {outcome: count(total, outcome) for outcome in OUTCOMES},
        "turns": {name: count(total, f"{name}_turns") for name in ("covered", "uncovered")},
        "resolved_calls": count(total, "resolved"),
        "unaccounted_seconds": round(total.get("unaccounted", 0.0), 3),
        "last_run": rfc3339(total["last_run"] * SECOND) if total.get("last_run") else None,
        "hours": [
            {
                "start": rfc3339(start),
                "calls": count(counts, "matched", "lost", "detached", "unconfirmed"),
                "missing": count(counts, "lost", "detached"),
            }
            for start, counts in sorted(hours.items())
        ],
    }


def _cell(text: str | None) -> str:
    """A spreadsheet runs a cell that starts like a formula; an apostrophe keeps it text."""
    text = text or ""
    risky = text.startswith(("\t", "\r", "\n")) or text.lstrip().startswith(tuple("=+-@"))
    return f"'{text}" if risky else text


def _csv_page(
    store: "Store", filters: Filters, before: Position | None
) -> tuple[str, Position | None, bool]:
    """Return some lines, where to go on, and whether the store has sampled."""
    page = store.page(filters, _CSV_PAGE, before)
    text = io.StringIO()
    # Quotes keep a cell whole in a spreadsheet that splits at semicolons too.
    writer = csv.writer(text, quoting=csv.QUOTE_ALL)
    for f, position, *_ in page.findings:
        if f.call_id:
            gap = (f.evidence.get(f"gap_{end}_unix_nano") for end in ("start", "end"))
            times = [*(at and int(at) // 1000 for at in gap), position.seen]
            named = (f.call_id, f.tool, f.kind, f.service, f.agent, f.service_version, f.tenant)
            written = (at and rfc3339(at).isoformat().replace("+00:00", "Z") for at in times)
            writer.writerow([*map(_cell, named), f.trace_id, f.run_span_id, *written, f.id])
    return text.getvalue(), page.findings[-1].position if page.more else None, page.sampled


async def _once_each(request: Request) -> None:
    given = request.query_params
    for name in given:
        if name not in LABELS and len(given.getlist(name)) > 1:
            raise HTTPException(422, f"{name}: given more than once")


async def _invalid(request: Request, error: Exception) -> Response:
    assert isinstance(error, RequestValidationError)
    causes = []
    for found in error.errors()[:10]:
        where, *path = found["loc"]
        name = ".".join(map(str, path if where == "body" else path[:1])) or where
        said = "unknown parameter" if found["type"] == "extra_forbidden" else found["msg"]
        if found["type"] == "json_invalid":
            name = where
        causes.append(f"{name}: {said.removeprefix('Value error, ')}")
    return JSONResponse({"detail": "; ".join(causes)}, 422)


async def _unavailable(request: Request, error: Exception) -> Response:
    detail = f"the findings store cannot be used: {error}"
    return JSONResponse({"detail": detail}, 503, {"retry-after": "5"})


async def _no_parameters(request: Request) -> None:
    for name in request.query_params:
        raise HTTPException(422, f"{name}: unknown parameter")


def add_api(app: FastAPI, engine: Engine, keeper: Keeper, settings: Settings) -> None:
    router = APIRouter(prefix="/api", responses=_ERRORS, dependencies=[Depends(_once_each)])
    filler = Filler(engine, keeper, settings)

    async def answer(question: Callable[["Store"], object]) -> Response:
        await keeper.catch_up(_CATCH_UP)
        body = await keeper.ask(lambda store: msgspec.json.encode(question(store)))
        return Response(body, media_type="application/json")

    @router.get("/findings", response_model=schemas.Findings)
    async def list_findings(query: Annotated[schemas.PageQuery, Query()]) -> Response:
        """Findings, newest first."""

        def question(store: "Store") -> object:
            found, more, sampled = store.page(query.filters(), query.limit, query.before())
            return {
                "findings": list(map(_finding, found)),
                "next_cursor": schemas.cursor(found[-1].position) if more else None,
                "sampled": sampled,
            }

        return await answer(question)

    @router.get(
        "/findings/{id}",
        response_model=schemas.FindingDetail,
        responses={404: {"model": schemas.Problem}},
        dependencies=[Depends(_no_parameters)],
    )
    async def get_finding(id: schemas.FindingId) -> Response:
        """A finding with the skeleton of its trace, and what to do about it."""

        def question(store: "Store") -> object:
            if (detail := store.detail(id)) is None:
                raise HTTPException(404, f"no finding {id} is stored; it may have expired")
            finding = detail.stored.finding
            kind = KINDS[finding.kind]
            bones = sorted(decode_skeleton(detail.skeleton), key=lambda b: (b.start, -b.end))
            return {
                "finding": _finding(detail.stored),
                "skeleton": list(map(_span, bones)),
                "spans": detail.spans,
                "related": list(map(_finding, detail.related)),
                "kind": {"meaning": kind.meaning, "causes": kind.causes, "fix": kind.fix},
                "trace_url": settings.trace_url.replace("{trace_id}", finding.trace_id) or None,
            }

        return await answer(question)

    @router.get("/summary", response_model=schemas.Summary)
    async def get_summary(query: Annotated[schemas.FilterQuery, Query()]) -> Response:
        """Findings counted by agent, version, tool and kind; the most open ones first."""

        def question(store: "Store") -> object:
            groups, more, sampled = store.summary(query.filters(), schemas.MAX_GROUPS)
            return {"groups": list(map(_group, groups)), "sampled": sampled, "truncated": more}

        return await answer(question)

    @router.get("/overview", response_model=schemas.Overview)
    async def get_overview(query: Annotated[schemas.OverviewQuery, Query()]) -> Response:
        """Each agent's runs and calls over all replicas, in whole hours."""
        own = keeper.totals(), keeper.recorded

        def question(store: "Store") -> object:
            agents = store.overview(schemas.microseconds(query.since or "0"), *own)
            return {
                "agents": [_agent(labels, *agents[labels]) for labels in sorted(agents)],
                "mode": settings.mode,
                "retention_seconds": float(settings.retention),
            }

        return await answer(question)

    @router.get(
        "/call-ids.csv", response_class=Response, responses={200: {"content": {"text/csv": {}}}}
    )
    async def export_call_ids(query: Annotated[schemas.FilterQuery, Query()]) -> Response:
        """The findings that have a call id; the open ones, unless `status` says otherwise."""
        filters = structs.replace(query.filters(), status=query.status or "open")

        async def fetch(before: Position | None) -> tuple[str, Position | None, bool]:
            return await keeper.ask(lambda store: _csv_page(store, filters, before))

        async def lines(text: str, before: Position | None) -> AsyncIterator[str]:
            yield ",".join(CSV_COLUMNS) + "\r\n" + text
            while before is not None:
                text, before, _ = await fetch(before)
                yield text

        await keeper.catch_up(_CATCH_UP)
        text, before, sampled = await fetch(None)
        headers = {
            "content-disposition": 'attachment; filename="call-ids.csv"',
            "spanguard-sampled": str(sampled).lower(),
        }
        return StreamingResponse(lines(text, before), media_type="text/csv", headers=headers)

    @router.post(
        "/backfill",
        response_model=schemas.Backfilled,
        responses={409: {"model": schemas.Problem}},
        dependencies=[Depends(_no_parameters)],
    )
    async def backfill(body: schemas.Backfill) -> object:
        """Forward a span for each row that matches an open lost call, and resolve its finding."""
        try:
            matches = await filler.fill([Row(**dict(r)) for r in body.rows], dry_run=body.dry_run)
        except (Conflict, Unavailable) as error:
            raise HTTPException(409 if isinstance(error, Conflict) else 503, str(error)) from None
        results = [
            {
                "outcome": outcome,
                "finding_id": stored and stored.finding.id,
                "tool": stored and stored.finding.tool,
                "outside_gap": outside,
                "reason": reason,
                "offset_seconds": offset,
            }
            for outcome, stored, outside, reason, offset in matches
        ]
        return {"results": results}

    app.include_router(router)
    app.add_exception_handler(RequestValidationError, _invalid)
    app.add_exception_handler(StoreError, _unavailable)
