"""Reference pages for the commands, the alerts, the API and the SDK."""

import argparse
import inspect
import re
from collections.abc import Iterator
from pathlib import Path

import yaml
from fastapi import FastAPI

import spanguard.sdk
from spanguard.cli.main import make_parser
from spanguard.sdk.tools import Bound
from spanguard.server.admin.api import add_api
from spanguard.settings.load import entries, load
from tools.markdown import codes, table

RULES = Path(__file__).resolve().parents[1] / "deploy" / "prometheus" / "rules.yaml"


def commands() -> Iterator[str]:
    yield "# Commands"
    yield "`serve`, `demo` and `check` also take [settings](settings.md) as flags."
    settings = {"help", "config", *(entry.name for entry in entries())}
    (choice,) = (a for a in make_parser()._actions if isinstance(a, argparse._SubParsersAction))
    for name, command in choice.choices.items():
        yield f"## {name}"
        notes = [group.description for group in command._action_groups]
        yield " ".join(filter(None, (command.description, command.epilog, *notes)))
        flags = [action for action in command._actions if action.dest not in settings]
        if flags:
            yield table(("Argument", "Meaning"), map(_flag, flags))


def _flag(action: argparse.Action) -> tuple[str, str]:
    value = action.metavar if isinstance(action.metavar, tuple) else [action.metavar or ""]
    written = " ".join((*action.option_strings, *value)).strip()
    meaning = (action.help or "").replace("%%", "%")
    return f"`{written}`", f"{codes(action.choices)}. {meaning}" if action.choices else meaning


def alerts() -> Iterator[str]:
    text = RULES.read_text(encoding="utf-8")
    comments = re.findall(r"# Fires when (.*?)\n *- alert: (\w+)", text, re.DOTALL)
    conditions = {name: re.sub(r"\n *#", "", comment) for comment, name in comments}
    rules = (rule for group in yaml.safe_load(text)["groups"] for rule in group["rules"])
    rows = [
        (
            f"[{name}](../runbooks.md#{name.lower()})",
            rule["labels"]["severity"],
            conditions[name],
            rule.get("for", ""),
        )
        for rule in rules
        if (name := rule.get("alert"))
    ]
    yield "# Alerts"
    yield (
        "The burn rate is the share of an agent's calls that are missing, divided by the share "
        "that the objective allows.\nThe rules add up every replica that one Prometheus scrapes, "
        "and rely on the hop's clock agreeing with its own."
    )
    yield table(("Alert", "Severity", "Fires when", "For"), sorted(rows, key=lambda row: row[1]))


def api() -> Iterator[str]:
    add_api(app := FastAPI(), None, None, load({}, {}))
    rows, by_text = [], {}
    for path, methods in app.openapi()["paths"].items():
        for method, operation in methods.items():
            given = [one for one in operation.get("parameters", ()) if one["in"] == "query"]
            for one in given:
                schema = one["schema"].get("anyOf", [one["schema"]])[0]
                if text := one.get("description") or schema.get("description"):
                    by_text.setdefault(text, {})[one["name"]] = None
            names = codes(one["name"] for one in given)
            rows.append((f"`{method.upper()} {path}`", operation["description"], names))
    yield "# API"
    yield (
        "Give the `--admin-token` as a bearer token. Times are RFC 3339 in UTC, but for those "
        'named `*_unix_nano`. An error is `{"detail": "..."}`.'
    )
    yield table(("Request", "Returns", "Parameters"), rows)
    yield table(("Parameter", "Meaning"), ((codes(names), text) for text, names in by_text.items()))


def _signature(function: object) -> str:
    given = [one for one in inspect.signature(function).parameters.values() if one.name != "self"]
    shown = [one.replace(annotation=one.empty) for one in given if one.name != "clock"]
    return str(inspect.Signature(shown))


def sdk() -> Iterator[str]:
    yield "# SDK"
    yield (
        "These are in `spanguard.sdk`. `Finding` has the API's fields, and `Policy` and `Rule` "
        "those of [the checks' settings](settings.md#the-checks), with times in nanoseconds."
    )
    names = "agent_run", "SpanguardProcessor", "ManifestProcessor", "Recording"
    errors = "AgentSpanInvariantError", "ToolSpanLossError"
    classes = {name: getattr(spanguard.sdk, name) for name in (*names, *errors)}
    for name, kind in (classes | {"Bound": Bound}).items():
        yield f"## {name}"
        if name in names[:3]:
            yield f"`{name}{_signature(kind)}`"
        yield inspect.getdoc(kind)
        for member, value in vars(kind).items():
            if value.__doc__ and not member.startswith("_"):
                called = _signature(value) if callable(value) else ""
                yield f"**`{member}{called}`** {inspect.getdoc(value)}"
