"""`spanguard serve`."""

import argparse
import logging
import os
import sqlite3
from functools import partial

# gRPC's own log repeats every failed handshake and connection, which the hop reports once.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

import uvloop

from spanguard.cli.main import CommandError
from spanguard.server.server import Server
from spanguard.settings.load import config_path, load
from spanguard.spool.database import FormatError
from spanguard.spool.folder import FolderError


def make_server(flags: dict[str, object], environment: dict[str, str]) -> Server:
    read = partial(load, flags, environment)
    settings, path = read(), config_path(flags, environment)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.ERROR)
    logging.getLogger("spanguard").setLevel(settings.log_level.upper())
    return Server(settings, environment, (path, read) if path else None)


def run_server(server: Server) -> int:
    os.umask(0o077)
    try:
        uvloop.run(server.run())
    except (FolderError, FormatError) as error:
        raise CommandError(str(error)) from None
    except (sqlite3.OperationalError, OSError) as error:
        raise CommandError(f"cannot use the data folder: {error}") from None
    return 0


def run(arguments: argparse.Namespace) -> int:
    return run_server(make_server(vars(arguments), dict(os.environ)))
