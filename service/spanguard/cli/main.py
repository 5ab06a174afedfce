"""Parses the command line and runs one command."""

import argparse
import importlib
import os
import sys
import traceback
from contextlib import suppress
from typing import NoReturn

from spanguard import __version__
from spanguard.cli.fetch_flags import add_fetch_flags
from spanguard.settings.catalogue import CheckSettings, Settings
from spanguard.settings.load import SettingError, add_flags, variable_warnings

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


def _share(written: str) -> float:
    with suppress(ValueError):
        share = float(written.removesuffix("%")) / (100 if written.endswith("%") else 1)
        if 0 <= share <= 1:
            return share
    raise argparse.ArgumentTypeError("must be a share such as 0.01 or 1%")


def _add_gate_flags(check: argparse.ArgumentParser) -> None:
    gate = check.add_argument_group("the gate")
    gate.add_argument(
        "--fail-on",
        choices=("error", "warning", "inconclusive"),
        default="error",
        help="The mildest result that exits 1. Default: error.",
    )
    gate.add_argument("--min-runs", type=int, metavar="N", help="Exit 3 below this. Default: 1.")
    gate.add_argument(
        "--max-loss-rate",
        type=_share,
        metavar="SHARE",
        help="Let lost and detached calls pass up to this share of all calls, as 0.01 or 1%%.",
    )
    gate.add_argument(
        "--baseline",
        metavar="FILE",
        help="An earlier --format json report. Only what is new or worse than it fails.",
    )


def make_parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="spanguard", description="Finds the tool spans that AI agents lose."
    )
    top.add_argument("--version", action="version", version=f"spanguard {__version__}")
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    add_flags(command("serve", "Receive OTLP, check agent runs, and forward it all."), Settings)

    check = command(
        "check",
        "Judge traces in files or a backend. Exits 1 on errors, 2 if unusable, 3 on no run.",
    )
    check.add_argument(
        "files",
        nargs="*",
        metavar="FILE",
        help="OTLP, a backend's export or a folder of them, compressed or not; - is stdin.",
    )
    formats = "text", "json", "html", "junit", "github"
    check.add_argument("--format", choices=formats, default="text", help="Default: text.")
    check.add_argument("--all", action="store_true", help="Draw every broken trace.")
    _add_gate_flags(check)
    check.add_argument(
        "--explain",
        action="store_true",
        help="For every run, list its invariants and the rule that decided each call.",
    )
    add_fetch_flags(check)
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
    return top


def _unexpected(error: BaseException) -> str:
    """Name the error and its place. Its text may quote a span."""
    places = [
        f"{frame.f_globals['__name__']}, line {line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").startswith("spanguard.")
    ]
    return f"stopped by an unexpected {type(error).__name__} in {places[-1]}"


def main() -> NoReturn:
    parser = make_parser()
    arguments, unknown = parser.parse_known_args()
    if unknown:
        # The value of a misspelt flag may be a secret.
        flags = [word.partition("=")[0] for word in unknown if word.startswith("--")]
        parser.error(f"unrecognized arguments: {' '.join(flags or unknown)}")
    listening = arguments.command in ("serve", "demo")
    status, failure = UNUSABLE, ""
    try:
        for warning in variable_warnings(os.environ, listening=listening):
            print(f"spanguard {arguments.command}: warning: {warning}", file=sys.stderr)
        status = importlib.import_module(f"spanguard.cli.{arguments.command}").run(arguments)
        sys.stdout.flush()
    except (CommandError, SettingError) as error:
        failure = str(error)
    except BrokenPipeError:
        # Python flushes standard output once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 141
    except KeyboardInterrupt:
        status = 130
    except MemoryError:
        failure = "out of memory; allow the process more, or split the input into smaller parts"
    # Python's own exit status would be 1, which means findings. A panic in Rust is no `Exception`.
    except BaseException as error:
        if listening:
            raise
        failure = _unexpected(error)
    if failure:
        print(f"spanguard {arguments.command}: {failure}", file=sys.stderr)
        status = UNUSABLE
    sys.exit(status)
