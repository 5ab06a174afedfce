"""The flags of `check --from`. Every command loads this, so it imports little."""

import argparse

DEFAULT_SINCE = "24h"
DEFAULT_LIMIT = 5000
DEFAULT_MIN_AGE = "1m"


def has_fetch_flags(arguments: argparse.Namespace) -> bool:
    add_fetch_flags(parser := argparse.ArgumentParser())
    return not all(item in vars(arguments).items() for item in vars(parser.parse_args([])).items())


def add_fetch_flags(parser: argparse.ArgumentParser) -> None:
    """`arguments.source` is `[kind, url]`, or None."""
    add = parser.add_argument_group(
        "reading from a backend",
        "Credentials come from the backend's usual variables, or from SPANGUARD_FROM_TOKEN "
        "(a bearer token) or SPANGUARD_FROM_HEADERS (name=value,name=value).",
    ).add_argument
    add(
        "--from",
        dest="source",
        nargs=2,
        metavar=("BACKEND", "URL"),
        help="jaeger, tempo, phoenix, langfuse, mlflow or zipkin, and the URL of its query API.",
    )
    add(
        "--since",
        metavar="TIME",
        help="How long ago, such as 90m or 7d, or a time such as 2026-05-01T09:00Z. "
        f"Default: {DEFAULT_SINCE} before --until.",
    )
    add("--until", metavar="TIME", help="Written as --since is. Default: now.")
    add(
        "--service",
        dest="services",
        action="append",
        default=[],
        metavar="NAME",
        help="Only traces of this service: a project in Phoenix, an experiment in MLflow, an "
        "environment in Langfuse. Repeatable.",
    )
    add(
        "--limit",
        type=int,
        default=DEFAULT_LIMIT,
        metavar="TRACES",
        help=f"Judge at most this many, the newest. Default: {DEFAULT_LIMIT}.",
    )
    add(
        "--trace",
        dest="trace_ids",
        action="append",
        default=[],
        metavar="ID",
        help="Judge this trace, whatever the period. Repeatable.",
    )
    add(
        "--min-age",
        default=DEFAULT_MIN_AGE,
        metavar="DURATION",
        help="Leave out traces that were active this recently, as more spans may come. "
        f"Default: {DEFAULT_MIN_AGE}.",
    )
    add("--ca", metavar="FILE", help="PEM file to trust for an https:// URL.")
