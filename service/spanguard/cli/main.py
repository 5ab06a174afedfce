"""Parses the command line and runs one command."""

import argparse
import importlib
import os
import sys
from typing import NoReturn

from spanguard import __version__
from spanguard.settings.catalogue import CheckSettings, Settings
from spanguard.settings.load import SettingError, add_flags

UNUSABLE = 2
DEMO_GRACE = "4s"


class CommandError(Exception):
    """Stops a command with a message and no traceback."""


def add_client_flags(parser: argparse.ArgumentParser) -> None:
    """For a command that calls a running hop."""
    parser.epilog = "If the hop has an --admin-token, put it in SPANGUARD_ADMIN_TOKEN."
    parser.add_argument(
        "--url",
        help="The hop's admin listener. Default: SPANGUARD_ADMIN_LISTEN or http://127.0.0.1:9464.",
    )
    parser.add_argument("--ca", metavar="FILE", help="PEM file to trust for an https:// URL.")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="spanguard", description="Finds the tool spans that AI agents lose."
    )
    parser.add_argument("--version", action="version", version=f"spanguard {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    add_flags(command("serve", "Receive OTLP, check agent runs, and forward it all."), Settings)

    check = command("check", "Judge captured traces. Exits 0 if clean, 1 on errors, 2 if unusable.")
    check.add_argument(
        "files",
        nargs="+",
        metavar="FILE",
        help="OTLP/JSON or protobuf, gzipped or not; - is stdin.",
    )
    check.add_argument("--format", choices=("text", "json"), default="text")
    add_flags(check, CheckSettings)

    demo = command("demo", "Run the hop with simulated agents, some of them broken.")
    demo.epilog = (
        f"The demo's own defaults: --grace is {DEMO_GRACE}, the data folder is temporary, and "
        "--forward, --store and --data-dir are taken from the command line alone."
    )
    demo.add_argument(
        "--agents-only",
        metavar="URL",
        help="Start no hop, and send the simulated traffic to this OTLP/HTTP endpoint.",
    )
    add_flags(demo, Settings)

    backfill = command("backfill", "Have a running hop restore lost tool spans from tool logs.")
    backfill.add_argument(
        "files",
        nargs="+",
        metavar="FILE",
        help="CSV or JSON with call_id, start, end, and optionally tool and error; - is stdin.",
    )
    backfill.add_argument("--dry-run", action="store_true", help="Report, and change nothing.")
    backfill.add_argument(
        "--timezone", metavar="ZONE", help="For times that have none: UTC, Europe/Berlin, +02:00."
    )
    order = backfill.add_mutually_exclusive_group()
    for flag, day_first, date in (
        ("--day-first", True, "1 February"),
        ("--month-first", False, "2 January"),
    ):
        order.add_argument(
            flag, dest="day_first", action="store_const", const=day_first, help=f"01/02 is {date}."
        )
    add_client_flags(backfill)

    add_client_flags(command("resend", "Have a running hop send again what it has set aside."))
    return parser


def main() -> NoReturn:
    parser = _parser()
    arguments, unknown = parser.parse_known_args()
    if unknown:
        # The value of a misspelt flag may be a secret.
        flags = [word.partition("=")[0] for word in unknown if word.startswith("--")]
        parser.error(f"unrecognized arguments: {' '.join(flags or unknown)}")
    try:
        status = importlib.import_module(f"spanguard.cli.{arguments.command}").run(arguments)
        sys.stdout.flush()
    except (CommandError, SettingError) as error:
        print(f"spanguard {arguments.command}: {error}", file=sys.stderr)
        status = UNUSABLE
    except BrokenPipeError:
        # Python flushes standard output once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 141
    except KeyboardInterrupt:
        status = 130
    sys.exit(status)
