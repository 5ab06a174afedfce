"""The admin application, and its endpoints for operating the hop."""

import asyncio

from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse

from spanguard import __version__
from spanguard.hop.engine import Engine
from spanguard.hop.snapshot import take_snapshot
from spanguard.metrics.exposition import expose
from spanguard.settings.catalogue import Settings


def admin_app(engine: Engine, settings: Settings) -> FastAPI:
    app = FastAPI(title="spanguard", version=__version__, docs_url=None, redoc_url=None)

    @app.get("/metrics", include_in_schema=False)
    async def metrics(request: Request) -> Response:
        snapshot = take_snapshot(engine, store_up=True)
        body, content_type = await asyncio.to_thread(
            expose, snapshot, request.headers.get("accept", "")
        )
        return Response(body, headers={"content-type": content_type})

    @app.get("/healthz", include_in_schema=False)
    async def healthz() -> Response:
        return PlainTextResponse("ok\n")

    @app.get("/readyz", include_in_schema=False)
    async def readyz() -> Response:
        if not engine.accepting:
            return PlainTextResponse("starting or stopping\n", 503)
        if not engine.writable:
            return PlainTextResponse("the spool cannot be written\n", 503)
        return PlainTextResponse("ready\n")

    return app
