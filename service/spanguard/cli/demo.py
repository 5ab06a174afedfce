"""`spanguard demo`."""

import argparse
import asyncio
import os
import signal
import tempfile
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, Final
from urllib.parse import urlsplit

from spanguard.cli.main import DEMO_GRACE, CommandError
from spanguard.cli.serve import make_server, run_server
from spanguard.demo.feed import feed
from spanguard.otlp.signals import TRACES
from spanguard.server.server import Server
from spanguard.settings.catalogue import Settings
from spanguard.settings.load import entries, load
from spanguard.settings.units import Address

_EXPORTER_VARIABLES: Final = "OTEL_EXPORTER_OTLP_"


def run(arguments: argparse.Namespace) -> int:
    flags = vars(arguments)
    if arguments.agents_only is not None:
        return _agents_only(flags)
    with tempfile.TemporaryDirectory(prefix="spanguard-demo-") as folder:
        return _with_hop(flags, folder)


def _forget_otel_variables(*, but: tuple[str, ...] = ()) -> None:
    """They are meant for the user's own programs, and would redirect, cut or silence the agents."""
    for name in list(os.environ):
        if name.startswith("OTEL_") and not name.startswith(but):
            del os.environ[name]


def _agents_only(flags: dict[str, Any]) -> int:
    names = {entry.name: entry.flag for entry in entries()} | {"config": "--config"}
    if given := [flag for name, flag in names.items() if flags.get(name) is not None]:
        raise CommandError(f"--agents-only starts no hop, so {given[0]} does not apply")
    url = _traces_url(flags["agents_only"])
    _forget_otel_variables(but=(_EXPORTER_VARIABLES,))
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    print(f"Simulated agents are sending to {url}. Ctrl-C stops them.", flush=True)
    feed(url, {}, stop)
    return 0


def _traces_url(written: str) -> str:
    try:
        url = urlsplit(written)
        usable = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        usable = False
    if not usable or url.username is not None:
        raise CommandError(
            "--agents-only takes an OTLP/HTTP URL without credentials, such as "
            "http://collector:4318"
        )
    return url._replace(path=url.path.rstrip("/").removesuffix(TRACES.path) + TRACES.path).geturl()


def _reachable(address: Address) -> Address:
    host = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}.get(address.host)
    return Address.parse(f"{host}:{address.port}") if host else address


def _with_hop(flags: dict[str, Any], folder: str) -> int:
    inherited = dict(os.environ)
    _forget_otel_variables()
    # Made-up spans reach a real downstream, data folder or store only by a flag, never because a
    # variable or a file names one.
    environment = inherited if flags["forward"] else dict(os.environ)
    for name, default in {"forward": "", "store": "", "data_dir": folder}.items():
        flags[name] = flags[name] or default
    if load(flags, environment).grace is Settings().grace:
        flags["grace"] = DEMO_GRACE
    server = make_server(flags, environment)
    settings = server.settings
    if settings.tls_cert or not settings.http_listen.port:
        raise CommandError(
            "the demo needs a fixed --http-listen port without TLS; for TLS, start "
            "`spanguard serve` and send to it with --agents-only"
        )
    intake = _reachable(settings.http_listen)
    # A proxy cannot reach this hop, and is no place for its token.
    unproxied = os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")
    os.environ["no_proxy"] = unproxied if unproxied == "*" else f"{intake.host},{unproxied}"
    headers = {"authorization": f"Bearer {settings.intake_token}"} if settings.intake_token else {}
    return _serve_and_feed(server, f"http://{intake}{TRACES.path}", headers)


def _serve_and_feed(server: Server, url: str, headers: dict[str, str]) -> int:
    """Whichever of the two ends first ends the other."""
    stop = threading.Event()
    feeding: Future[None] | None = None

    def agents(loop: asyncio.AbstractEventLoop) -> None:
        try:
            print(_directions(server.settings), flush=True)
            feed(url, headers, stop)
        finally:
            # The loop is closed if the hop ended first.
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(server.stop)

    def begin() -> None:
        nonlocal feeding
        feeding = thread.submit(agents, asyncio.get_running_loop())

    server.on_ready = begin
    with ThreadPoolExecutor(1) as thread:
        try:
            status = run_server(server)
        finally:
            stop.set()
    if feeding is not None:
        feeding.result()
    return status


def _directions(settings: Settings) -> str:
    admin = f"http://{_reachable(settings.admin_listen)}"
    lines = [f"  Page:     {admin}/", f"  Metrics:  {admin}/metrics"]
    if settings.mode == "forward" and not settings.forward:
        lines.append(
            f"  Trees:    spanguard check {Path(settings.data_dir, 'output/traces.jsonl')}"
        )
    heading = "Simulated agents are running, and some of their runs are broken. Ctrl-C stops them."
    return "\n".join(("", heading, *lines, ""))
