"""Starts the hop's parts in order, and stops them in the reverse."""

import asyncio
import gc
import logging
import os
import signal as signals
import socket
import sqlite3
import ssl
import traceback
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack, suppress

from spanguard import __version__
from spanguard.export import tls
from spanguard.export.endpoint import endpoints_for, passed_headers
from spanguard.metrics.exposition import held
from spanguard.otlp.signals import SIGNALS, TRACES
from spanguard.receive.http_server import HttpServer, bind
from spanguard.receive.over_grpc import grpc_server
from spanguard.receive.over_http import HttpIntake
from spanguard.server.admin.app import admin_app
from spanguard.server.engine import Engine
from spanguard.server.intake import HopIntake
from spanguard.server.limiter import ResourceLimiter, tune_allocator
from spanguard.server.rules import RuleWatcher
from spanguard.server.startup import open_pipeline, open_senders
from spanguard.server.store_writer import StoreWriter
from spanguard.server.sync_loop import SyncLoop
from spanguard.settings.catalogue import Settings
from spanguard.settings.load import SettingError
from spanguard.settings.units import Address
from spanguard.spool.database import is_damage
from spanguard.spool.folder import Folder, FolderError

_WATCH_EVERY = 0.25
_log = logging.getLogger(__name__)


def _bind(address: Address, flag: str) -> socket.socket:
    try:
        return bind(address)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise SettingError(
            f"cannot listen on {address}: {cause}; choose another with {flag}"
        ) from None


def _tls(settings: Settings, client_ca: str) -> ssl.SSLContext | None:
    if not (settings.tls_cert or settings.tls_key or client_ca):
        return None
    if not settings.tls_cert and not settings.tls_key:
        raise SettingError("--tls-client-ca needs --tls-cert and --tls-key")
    return tls.context(
        server=True, ca=client_ca, cert=settings.tls_cert, key=settings.tls_key, settings="--tls"
    )


class Server:
    def __init__(
        self,
        settings: Settings,
        environment: Mapping[str, str],
        config: tuple[str, Callable[[], Settings]] | None = None,
    ) -> None:
        """`config` is the settings file, and how to read the settings again when it changes."""
        self.settings = settings
        self.on_ready: Callable[[], None] | None = None
        self._config = config
        self._endpoints = endpoints_for(settings, environment)
        self._passed_headers = passed_headers(settings, self._endpoints[TRACES])
        self._stop = asyncio.Event()

    def stop(self) -> None:
        self._stop.set()

    def _fail(self, error: BaseException) -> None:
        """Stop without a checkpoint. The next start resumes from the last good one."""
        with suppress(OSError):
            if is_damage(error):
                _log.critical(
                    "the spool is damaged (%s); the hop stops, and its next start rescues what "
                    "can be read",
                    error,
                )
                self._folder.found_damage.touch()
            elif isinstance(error, sqlite3.Error | OSError):
                _log.critical("the hop stops (%s); acknowledged spans stay in the spool", error)
            else:
                # The exception's text is left out: it may quote a prompt.
                _log.critical(
                    "the hop stops on a %s; acknowledged spans stay in the spool\n%s",
                    *(type(error).__name__, "".join(traceback.format_tb(error.__traceback__))),
                )
                self._folder.failed.touch()
        os._exit(1)

    async def run(self) -> None:
        settings, loop = self.settings, asyncio.get_running_loop()
        for number in (signals.SIGTERM, signals.SIGINT):
            loop.add_signal_handler(number, self.stop)
        tune_allocator()
        intake_tls, admin_tls = _tls(settings, settings.tls_client_ca), _tls(settings, "")
        async with AsyncExitStack() as stack:
            # gRPC binds its own socket, but says less about why it cannot.
            probe = _bind(settings.grpc_listen, "--grpc-listen")
            with probe:
                http_socket = stack.enter_context(_bind(settings.http_listen, "--http-listen"))
                admin_socket = stack.enter_context(_bind(settings.admin_listen, "--admin-listen"))
            engine = self._open(stack)
            writer = StoreWriter(engine, settings, self._folder.findings)
            fleet = (
                SyncLoop(engine, settings, writer.replica, self._fail) if settings.store else None
            )
            intake = HopIntake(engine, settings, self._passed_headers)
            timeout = float(settings.client_timeout)
            admin = HttpServer(
                admin_app(engine, writer, settings), admin_socket, admin_tls, timeout
            )
            http = HttpServer(HttpIntake(intake), http_socket, intake_tls, timeout)
            grpc = grpc_server(intake, settings)
            engine.start()
            await asyncio.gather(grpc.start(), http.start())
            await admin.start()
            stack.push_async_callback(admin.stop)
            writer.start()
            if fleet is not None:
                fleet.start()
            self._announce()
            # What exists now stays for good, and the hot path makes no cycles.
            gc.freeze()
            gc.set_threshold(20_000, 20, 100)
            if self.on_ready is not None:
                self.on_ready()
            await self._stop.wait()
            _log.info("stopping")
            engine.close_intake()
            await asyncio.gather(grpc.stop(3), http.stop())
            try:
                await engine.drain(settings.drain_timeout)
            except Exception as error:
                self._fail(error)
            if fleet is not None:
                await fleet.stop()
            await writer.stop()
            if not self._folder.spool.exists():
                raise FolderError(f"{self._folder.spool} was deleted while the hop ran")
            spans, *relayed = (held(engine.pipeline.counts, name) for name in SIGNALS)
            others = f", and {sum(relayed)} log records and metrics" if any(relayed) else ""
            _log.info("stopped; %d spans stay in the spool%s", spans, others)

    def _open(self, stack: AsyncExitStack) -> Engine:
        settings = self.settings
        self._folder = folder = Folder(settings.data_dir)
        stack.callback(folder.close)
        pipeline = open_pipeline(settings, folder)
        stack.callback(pipeline.spool.close)
        limiter = ResourceLimiter(pipeline, folder, settings.max_tenants)
        senders = open_senders(self._endpoints, limiter, settings)
        engine = Engine(pipeline, limiter, senders, self._fail)
        loop, rules = asyncio.get_running_loop(), None
        if self._config is None:
            loop.add_signal_handler(signals.SIGHUP, _log.info, "there is no --config to reload")
        else:
            rules = RuleWatcher(*self._config, pipeline)
            loop.add_signal_handler(signals.SIGHUP, rules.reload)
        stack.callback(loop.create_task(self._watch(rules)).cancel)
        return engine

    async def _watch(self, rules: RuleWatcher | None) -> None:
        # A deleted spool can still be read and written, but would not outlive the process.
        while self._folder.spool.exists():
            if rules is not None:
                rules.poll()
            await asyncio.sleep(_WATCH_EVERY)
        _log.critical("%s is gone; the hop delivers what it can, and stops", self._folder.spool)
        self.stop()

    def _announce(self) -> None:
        settings = self.settings
        if settings.mode == "observe":
            _log.info("observe mode: spans are judged, and neither spooled nor forwarded")
        _log.info(
            "spanguard %s is ready: OTLP/gRPC on %s, OTLP/HTTP on %s, metrics and findings at "
            "%s://%s/, data in %s",
            *(__version__, settings.grpc_listen, settings.http_listen),
            *("https" if settings.tls_cert else "http", settings.admin_listen, self._folder.path),
        )
