"""The admin application, and its endpoints for operating the hop."""

import asyncio
from typing import Final

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import PlainTextResponse
from isal import igzip
from prometheus_client.exposition import gzip_accepted

from spanguard import __version__
from spanguard.metrics.exposition import expose
from spanguard.server.admin.access import Access
from spanguard.server.admin.api import add_api
from spanguard.server.admin.page import mount_page
from spanguard.server.engine import Engine
from spanguard.server.scrape import scrape_values
from spanguard.server.store_writer import StoreWriter
from spanguard.settings.catalogue import Settings

# What one call moves from the set-aside table to the outbox, which bounds how long intake waits.
_RESEND_STEP: Final = 2**20


def admin_app(engine: Engine, writer: StoreWriter, settings: Settings) -> FastAPI:
    app = FastAPI(
        title="spanguard",
        version=__version__,
        openapi_url="/api/openapi.json",
        docs_url=None,
        redoc_url=None,
    )
    app.add_middleware(Access, settings=settings)
    mount_page(app, settings)
    add_api(app, engine, writer, settings)

    @app.get("/metrics", include_in_schema=False)
    async def metrics(request: Request) -> Response:
        values = scrape_values(engine, store_up=not writer.failure)
        body, content_type = await asyncio.to_thread(
            expose, values, request.headers.get("accept", "")
        )
        headers = {"content-type": content_type}
        if gzip_accepted(request.headers.get("accept-encoding", "")):
            body, headers["content-encoding"] = (
                await asyncio.to_thread(igzip.compress, body, 1),
                "gzip",
            )
        return Response(body, headers=headers)

    @app.get("/healthz", include_in_schema=False)
    async def healthz() -> Response:
        return PlainTextResponse("ok\n")

    @app.get("/readyz", include_in_schema=False)
    async def readyz() -> Response:
        if not engine.accepting:
            return PlainTextResponse("starting or stopping\n", 503)
        if not engine.writable:
            return PlainTextResponse("the spool cannot be written\n", 503)
        if engine.limiter.exhausted:
            return PlainTextResponse(f"no room ({engine.limiter.exhausted})\n", 503)
        return PlainTextResponse("ready\n")

    @app.post("/api/rejected/resend")
    async def resend(through: int | None = None) -> dict[str, bool | int]:
        """Queue some of what was set aside. While `more` is true, call again with `through`."""
        outbox = engine.pipeline.outbox
        if not (engine.accepting and engine.writable):
            raise HTTPException(503, "the hop is stopping, or its spool cannot be written")
        queued = outbox.retry_unsupported() if through is None else 0
        through = outbox.dead_letters.last_row if through is None else through
        queued += outbox.resend(through, _RESEND_STEP)
        engine.checkpoint()
        engine.poke()
        return {"queued": queued, "through": through, "more": outbox.dead_letters.holds(through)}

    return app
