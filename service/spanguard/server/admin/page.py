"""The page: static files, and the few settings of this hop that its texts need."""

import shutil
import sysconfig
from pathlib import Path
from typing import Any, Final

from fastapi import FastAPI, HTTPException, Response

import spanguard
from spanguard.model.causes import CAUSES
from spanguard.model.kinds import KINDS
from spanguard.model.reasons import REASONS
from spanguard.settings.catalogue import Settings

# Browsers refuse a module of any other type, and the system's own table is not always right.
_TYPES: Final = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}


def _command() -> str:
    beside = shutil.which("spanguard", path=sysconfig.get_path("scripts"))
    return beside if beside and not shutil.which("spanguard") else "spanguard"


def mount_page(app: FastAPI, settings: Settings) -> None:
    # Held in memory, so that an upgrade on disk cannot pair a new page with a running API.
    files = {
        path.name: (path.read_bytes(), _TYPES[path.suffix])
        for path in (Path(spanguard.__file__).parent / "page").iterdir()
        if path.suffix in _TYPES
    }

    @app.api_route("/static/{name}", methods=["GET", "HEAD"], include_in_schema=False)
    async def static(name: str) -> Response:
        if name not in files:
            raise HTTPException(404)
        content, media_type = files[name]
        return Response(content, media_type=media_type, headers={"cache-control": "no-cache"})

    @app.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
    async def index() -> Response:
        return await static("index.html")

    @app.get("/page.json", include_in_schema=False)
    async def about() -> dict[str, Any]:
        return {
            "version": spanguard.__version__,
            "mode": settings.mode,
            "scheme": "https" if settings.tls_cert else "http",
            "grpc_listen": settings.grpc_listen,
            "http_listen": settings.http_listen,
            "needs_intake_token": bool(settings.intake_token),
            "needs_admin_token": bool(settings.admin_token),
            "kinds": list(KINDS),
            "causes": list(CAUSES),
            "reasons": REASONS,
            # In a clone, the command is in an environment that is not on the path.
            "command": _command(),
        }
