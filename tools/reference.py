"""Writes docs/reference from the source."""

from collections.abc import Iterator
from pathlib import Path

from spanguard.checks.causes import CAUSE_RULES
from spanguard.checks.invariants import INVARIANTS
from spanguard.checks.rules import LOSS_RULES, ORPHAN_RULES, TURN_RULES
from spanguard.detector import GAP_CAUSES
from spanguard.metrics import catalogue as metrics
from spanguard.model.causes import CAUSES
from spanguard.model.kinds import KINDS
from spanguard.model.reasons import REASONS
from spanguard.settings.catalogue import CheckSettings
from spanguard.settings.load import PREFIX, Setting, entries
from tools import interfaces
from tools.limits import limits
from tools.markdown import codes, table

FOLDER = Path(__file__).resolve().parents[1] / "docs" / "reference"


def _setting(entry: Setting) -> tuple[str, ...]:
    kind = getattr(entry.type, "__name__", "").lower()
    value = codes(entry.choices) or {"str": "text", "int": "number", "tuple": "list"}.get(
        kind, kind
    )
    default = f"`{entry.default}`" if entry.default else ""
    return f"`{entry.name}`", value, default, entry.description


def _settings() -> Iterator[str]:
    yield "# Settings"
    yield (
        f"A flag (`--max-hold 90s`) overrides a variable (`{PREFIX}MAX_HOLD=90s`), which overrides "
        f"a key in the YAML file (`max_hold: 90s`) that `--config` or `{PREFIX}CONFIG` names.\n"
        "A wrong value, or an unknown flag or key, stops the start with its name.\n"
        f"An unknown `{PREFIX}` variable gets a warning, but stops `serve` and `demo` if it looks "
        "like a setting for a token, TLS, tenants or the YAML file."
    )
    yield (
        "A duration is written like `500ms`, `30s`, `1h30m` or `7d`, and a size like `512MiB` or "
        "`2GB`.\nAn address is `host:port`, and `:port` means every interface.\n"
        "Give a secret as a variable or in the file, because other users can read a command line."
    )
    header = ("Setting", "Value", "Default", "Meaning")
    shared = CheckSettings.__struct_fields__
    yield "## The hop"
    yield "For `serve` and `demo`."
    yield table(header, (_setting(entry) for entry in entries() if entry.name not in shared))
    yield "## The checks"
    yield "For `check` too."
    yield table(header, map(_setting, entries(CheckSettings)))
    yield "## The downstream's variables"
    yield (
        "The `forward*` settings come first, then `OTEL_EXPORTER_OTLP_TRACES_*` (or `LOGS_`, "
        "`METRICS_`), then `OTEL_EXPORTER_OTLP_*`: `ENDPOINT`, `PROTOCOL`, `INSECURE`, `HEADERS`, "
        "`COMPRESSION`, `TIMEOUT` (milliseconds), `CERTIFICATE`, `CLIENT_CERTIFICATE` and "
        "`CLIENT_KEY`.\nThe protocol defaults to `grpc` for port 4317, and else `http/protobuf`. "
        "Proxy variables are ignored."
    )
    yield "## Rules"
    yield (
        "A rule applies where its `service`, `agent`, `environment`, `namespace`, `tenant`, `tool` "
        "and `kind` all match.\nEach is a shell-style pattern, `*` by default. "
        "`until` is a date, through whose end in UTC it applies, or a time."
    )
    yield table(
        ("With", "It"),
        (
            ("only a `reason`", "Mutes: what it hides counts as accepted, and is not marked."),
            ("`exempt_tools`", "Accepts that calls to these tools have no span in their run."),
            (
                "`severity`",
                'Makes a [kind](checks.md) `error`, `warning`, `info` or `"off"`. The last rule '
                "wins, and an error that is off counts as accepted.",
            ),
        ),
    )
    yield (
        "```yaml\n"
        "rules:\n"
        "  - agent: triage\n"
        "    environment: staging\n"
        "    tool: lookup_order\n"
        "    kind: tool_span_lost\n"
        "    reason: Fixed in the next release\n"
        "    until: 2030-03-31\n"
        "  - service: support-*\n"
        "    exempt_tools: [cached_*]\n"
        '    severity: {usage_mismatch: "off", agent_truncated: warning}\n'
        "```"
    )


def _metrics() -> Iterator[str]:
    yield "# Metrics"
    yield (
        "The admin listener serves these at `/metrics`, beside the standard `process_*` metrics.\n"
        "A scraper that accepts OpenMetrics also gets trace ids as exemplars."
    )
    groups = {"Integrity": metrics.INTEGRITY, "Flow": metrics.FLOW, "Health": metrics.HEALTH}
    groups["Fleet, with `--store` only"] = metrics.FLEET
    for title, group in groups.items():
        yield f"## {title}"
        yield table(
            ("Metric", "Type", "Labels", "Meaning"),
            ((f"`{metrics.PREFIX}{m.name}`", m.type, codes(m.labels), m.help) for m in group),
        )


def _checks() -> Iterator[str]:
    yield "# Checks"
    yield (
        "A run's verdict is `ok`, `violated` (it has an error) or "
        "[`inconclusive`](#inconclusive-runs).\n"
        "Errors and warnings mark spans, and info findings do not.\n"
        "[Rules](settings.md#rules) mute faults, exempt tools and change severities."
    )
    yield table(
        ("Kind", "Severity"),
        ((f"[`{kind.name}`](#{kind.name})", kind.severity) for kind in KINDS.values()),
    )
    for kind in KINDS.values():
        yield f"## {kind.name}"
        yield kind.meaning
        yield f"- **Severity:** {kind.severity}\n- **Causes:** {kind.causes}\n- **Fix:** {kind.fix}"
    yield "## Causes"
    yield table(("Cause", "Fixed by", "Fix"), ((f"`{n}`", *rest) for n, *rest in CAUSES.values()))
    yield "## Inconclusive runs"
    yield "The reason is the `reason` label of `spanguard_runs_total`."
    yield table(("Reason", "What to do"), ((f"`{name}`", fix) for name, fix in REASONS.items()))
    yield "## Ingest gaps"
    yield "Why the hop may have missed spans: the `cause` label of `spanguard_held_back_total`."
    yield table(("Cause", "Meaning"), ((f"`{name}`", says) for name, says in GAP_CAUSES.items()))


def _rules() -> Iterator[str]:
    yield "# Invariants and rules"
    yield (
        "Each invariant of a run holds, fails, is unseen or does not apply. "
        "Only a failure is diagnosed.\n"
        "`spanguard check --explain` shows them, with the rule that decided each call."
    )
    yield table(("Invariant", "Says"), ((f"`{i.id}`", i.statement) for i in INVARIANTS))
    for title, start, rules in (
        ("A call", "Because", LOSS_RULES),
        ("A stretch that may hide a model call", "Because", TURN_RULES),
        ("A tool span without a run", "The span", ORPHAN_RULES),
    ):
        yield f"## {title}"
        yield "The first row that applies decides, and is the finding's `evidence.rule`."
        rows = ((f"`{rule.id}`", rule.outcome, rule.explanation) for rule in rules)
        yield table(("Rule", "Outcome", start), rows)
    yield "## Why a span is missing"
    yield "The first row that applies gives the finding's `cause`."
    yield table(("Cause", "Because"), ((f"`{r.outcome}`", r.explanation) for r in CAUSE_RULES))


def pages() -> dict[Path, str]:
    made = {}
    for name, blocks in {
        "settings": _settings,
        "metrics": _metrics,
        "checks": _checks,
        "rules": _rules,
        "commands": interfaces.commands,
        "alerts": interfaces.alerts,
        "api": interfaces.api,
        "sdk": interfaces.sdk,
        "limits": limits,
    }.items():
        notice = "<!-- Made by `make generate`; see tools/reference.py. -->"
        made[FOLDER / f"{name}.md"] = "\n\n".join((notice, *blocks())) + "\n"
    return made


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
