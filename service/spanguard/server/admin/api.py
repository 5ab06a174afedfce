"""The findings API. Queries and their encoding run on the store's threads."""

import csv
import io
import re
from collections.abc import AsyncIterator, Callable
from typing import TYPE_CHECKING, Annotated, Any, Final

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, StreamingResponse
from msgspec import structs
from pydantic import BaseModel

from spanguard.backfill.rows import Row
from spanguard.model.kinds import KINDS, LOST
from spanguard.model.owners import NONE
from spanguard.otlp.errors import Unavailable
from spanguard.server.admin import overview, schemas
from spanguard.server.admin.parameters import FilterQuery, FindingId, PageQuery, TenantQuery
from spanguard.server.admin.schemas import rfc3339
from spanguard.server.admin.status import hop_status, trace_status, with_findings
from spanguard.server.backfiller import Backfiller, Conflict
from spanguard.server.engine import Engine
from spanguard.server.store_writer import StoreWriter
from spanguard.settings.catalogue import Settings
from spanguard.store.records import LABELS, SECOND, Filters, Position, StoreError

if TYPE_CHECKING:
    from spanguard.store.findings import Store

CSV_COLUMNS: Final = (
    *("call_id", "tool", "kind", "service", "agent", "service_version", "tenant", "trace_id"),
    *("run_span_id", "gap_start", "gap_end", "first_seen", "finding_id"),
)
_CSV_PAGE: Final = 2000
_MAX_RELATED: Final = 200
# How long a query waits for findings that are on their way to the store.
_CATCH_UP: Final = 0.1
_ERRORS: Final[dict[int | str, dict[str, Any]]] = {
    422: {"model": schemas.Problem, "description": "A parameter is unknown or malformed."},
    503: {"model": schemas.Problem, "description": "The store cannot be used."},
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
    for f in page.findings:
        if f.call_id:
            times = [*(at // 1000 or None for at in f.gap), f.first_seen]
            named = (f.call_id, f.tool, f.kind, f.service, f.agent, f.service_version, f.tenant)
            written = (at and rfc3339(at).isoformat().replace("+00:00", "Z") for at in times)
            writer.writerow([*map(_cell, named), f.trace_id, f.run_span_id, *written, f.id])
    return text.getvalue(), page.next_cursor, page.sampled


async def _once_each(request: Request) -> None:
    given = request.query_params
    for name in given:
        if name not in (*LABELS, "standing") and len(given.getlist(name)) > 1:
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


def add_api(app: FastAPI, engine: Engine, writer: StoreWriter, settings: Settings) -> None:
    router = APIRouter(prefix="/api", responses=_ERRORS, dependencies=[Depends(_once_each)])
    backfiller = Backfiller(engine, writer, settings)

    async def answer(model: type[BaseModel], question: Callable[["Store"], object]) -> Response:
        await writer.catch_up(_CATCH_UP)
        body = await writer.ask(lambda s: model.model_validate(question(s)).model_dump_json())
        return Response(body, media_type="application/json")

    @router.get("/findings", response_model=schemas.Findings)
    async def list_findings(query: Annotated[PageQuery, Query()]) -> Response:
        """Findings, newest first."""
        filters, before = query.filters(), query.before()

        def question(store: "Store") -> object:
            return store.page(filters, query.limit, before)._asdict() | {
                "total": store.count(filters)
            }

        return await answer(schemas.Findings, question)

    @router.get(
        "/findings/{id}",
        response_model=schemas.FindingDetail,
        responses={404: {"model": schemas.Problem}},
        dependencies=[Depends(_no_parameters)],
    )
    async def get_finding(id: FindingId) -> Response:
        """A finding with the skeleton of its trace, and what to do about it."""

        def question(store: "Store") -> object:
            if (finding := store.finding(id)) is None:
                raise HTTPException(404, f"no finding {id} is stored; it may have expired")
            trace = Filters(labels={"tenant": [finding.tenant or NONE]}, trace_id=finding.trace_id)
            related = store.page(trace, _MAX_RELATED + 1).findings
            outlines = store.outlines(
                [finding, *(f for f in related if f.resolved_by == "backfill")]
            )
            outline, span_count = outlines[finding.number]
            added = (span for spans, _ in outlines.values() for span in spans if span.backfilled)
            shown = {span.id: span for span in (*outline, *added)}.values()
            span_count += len(shown) - len(outline)
            return {
                "finding": finding,
                "skeleton": [s.as_json() for s in sorted(shown, key=lambda s: (s.start, -s.end))],
                "spans": span_count,
                "related": [other for other in related if other.id != id][:_MAX_RELATED],
                "kind": KINDS[finding.kind],
                "trace_url": settings.trace_url.replace("{trace_id}", finding.trace_id) or None,
            }

        return await answer(schemas.FindingDetail, question)

    @router.get("/summary", response_model=schemas.Summary)
    async def get_summary(query: Annotated[FilterQuery, Query()]) -> Response:
        """Findings counted by agent, version, tool and kind; the most open ones first."""
        filters = query.filters()
        return await answer(schemas.Summary, lambda s: s.summary(filters, schemas.MAX_GROUPS))

    @router.get("/overview", response_model=overview.Overview)
    async def get_overview(query: Annotated[overview.OverviewQuery, Query()]) -> Response:
        """Each agent's runs, calls and faults over all replicas, in whole hours."""
        own = writer.totals(), writer.recorded

        def question(store: "Store") -> object:
            found = store.overview(query.choice(), *own)
            return {
                "agents": [*map(overview.agent_fields, found.agents)],
                "totals": overview.sums(found.figures),
                "standings": found.standings,
                "last_run": found.last_run * SECOND or None,
                "sampled": found.sampled,
                "mode": settings.mode,
                "retention_seconds": settings.retention,
            }

        return await answer(overview.Overview, question)

    @router.get("/status", response_model=schemas.HopStatus, dependencies=[Depends(_no_parameters)])
    async def get_status() -> object:
        """What is wrong with this replica itself, and what has arrived."""
        return hop_status(engine, writer)

    @router.get("/traces/{id}", response_model=schemas.TraceStatus)
    async def get_trace(id: str, query: Annotated[TenantQuery, Query()]) -> Response:
        """What this replica knows of a trace, and the findings of all replicas about it."""
        # Backends show an id in upper case, with dashes, or without its leading zeros.
        digits = re.fullmatch(
            r"(?:0x|tr)?([0-9a-f]{16}|[0-9a-f]{31,32})", id.strip().lower().replace("-", "")
        )
        if digits is None:
            detail = "id: malformed; a trace id is 32 hexadecimal digits"
            return JSONResponse({"status": "malformed", "detail": detail}, 422)
        trace_id, tenant = digits[1].rjust(32, "0"), query.tenant
        known = trace_status(engine, trace_id, tenant)
        filters = Filters(labels={"tenant": [tenant]} if tenant else {}, any_id=trace_id)

        def question(store: "Store") -> object:
            found = store.page(filters, _MAX_RELATED).findings
            return with_findings(known | {"trace_id": trace_id}, found)

        return await answer(schemas.TraceStatus, question)

    @router.get(
        "/call-ids.csv", response_class=Response, responses={200: {"content": {"text/csv": {}}}}
    )
    async def export_call_ids(query: Annotated[FilterQuery, Query()]) -> Response:
        """The findings that have a call id; the open ones that can be backfilled, by default."""
        labels = {"kind": [LOST.name], **query.filters().labels}
        filters = structs.replace(query.filters(), labels=labels, status=query.status or "open")

        async def fetch(before: Position | None) -> tuple[str, Position | None, bool]:
            return await writer.ask(lambda store: _csv_page(store, filters, before))

        async def lines(text: str, before: Position | None) -> AsyncIterator[str]:
            yield ",".join(CSV_COLUMNS) + "\r\n" + text
            while before is not None:
                text, before, _ = await fetch(before)
                yield text

        await writer.catch_up(_CATCH_UP)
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
        rows = [Row(**dict(row)) for row in body.rows]
        try:
            return {"results": await backfiller.fill(rows, dry_run=body.dry_run)}
        except (Conflict, Unavailable) as error:
            raise HTTPException(409 if isinstance(error, Conflict) else 503, str(error)) from None

    app.include_router(router)
    app.add_exception_handler(RequestValidationError, _invalid)
    app.add_exception_handler(StoreError, _unavailable)
