"""The reference page of limits, with each figure taken from the source."""

from collections.abc import Iterator

from spanguard.backfill import logs
from spanguard.detector import evaluator, history
from spanguard.export import batch_size
from spanguard.formats import documents, inputs
from spanguard.otlp import item_limit, json_codec, tenants
from spanguard.receive import admission, http_server
from spanguard.server import routes
from spanguard.server.budget import MIB, Budget
from spanguard.settings.load import load
from spanguard.store import journal
from tools.markdown import table

HEADER = "Limit", "Value", "Past it"


def _size(size: int) -> str:
    return f"{size / MIB:,.0f} MiB" if size >= MIB else f"{size // 1024} KiB"


def _table(*rows: tuple[str, int | str, str]) -> str:
    return table(HEADER, ((a, b if isinstance(b, str) else f"{b:,}", c) for a, b, c in rows))


def limits() -> Iterator[str]:
    settings = load({}, {})
    budget = Budget(settings.memory_limit, settings.disk_limit)
    yield "# Limits"
    yield "Each value is the default's. Where a [setting](settings.md) is named, it follows that."
    yield "## Intake"
    yield (
        "Over gRPC, 400 is `INVALID_ARGUMENT`, 413 `RESOURCE_EXHAUSTED` and 503 `UNAVAILABLE`. "
        "With `--mode observe`, a 503 is answered as a success.\n"
        "`spanguard_requests_refused_total` counts each refusal."
    )
    yield _table(
        ("A request, unpacked too: `max_request_size`", _size(settings.max_request_size), "413"),
        ("Items or scopes in a request", item_limit.MAX_ITEMS, "413"),
        ("Objects and arrays in a JSON request", json_codec.MAX_CONTAINERS, "413"),
        ("Nesting", "protobuf's 100 messages", "The span is rejected"),
        ("A request's wait for its turn", f"{admission.MAX_WAIT} s", "503"),
        ("Time for a body: `client_timeout`", f"{settings.client_timeout:g} s", "503"),
        ("HTTP headers", _size(http_server.MAX_HEADERS), "400"),
        ("HTTP connections", http_server.MAX_CONNECTIONS, "503"),
        ("Characters in a tenant header", tenants.MAX_VALUE, "400"),
        ("Characters in another passed header", tenants.MAX_PASSED_VALUE, "400"),
        ("Tenants: `max_tenants`", settings.max_tenants, "503"),
    )
    yield "## Memory"
    yield f"These share a `memory_limit` of {_size(budget.memory)}."
    yield _table(
        ("Spans that are held", _size(budget.window), "The oldest traces leave early"),
        ("One trace's: `max_trace_size`", _size(settings.max_trace_size), "They leave early"),
        ("One trace's undecided spans", evaluator.MAX_SPANS, "Its runs are inconclusive"),
        ("Remembered traces", _size(budget.remembered_memory), "The oldest are forgotten"),
        ("Requests being read", _size(budget.incoming), "Senders wait, and then get 503"),
        ("Batches", _size(budget.outgoing), "They wait on disk"),
        ("One batch", _size(batch_size.MAX_BATCH), "It is divided"),
        ("Agents: `max_agents`", settings.max_agents, "The largest service's share `_other`"),
        ("Tools and agents with a history", history.MAX_SUBJECTS, "The oldest are forgotten"),
        ("Services whose headers backfill knows", routes.MAX_ROUTES, "The oldest are forgotten"),
    )
    yield "## Disk"
    yield (
        f"These share a `disk_limit` of {_size(budget.disk)}. Spans get the rest, less a reserve "
        f"of {_size(budget.disk_reserve)}, and one stuck tenant leaves a quarter of it to others."
    )
    yield _table(
        ("Remembered traces", _size(budget.remembered_disk), "The oldest are forgotten"),
        ("Set-aside items that were rejected", _size(budget.rejected), "The oldest go"),
        ("Logs and metrics without an endpoint", _size(budget.rejected), "The oldest go"),
    )
    yield "## The findings store"
    yield _table(
        ("Age: `retention`", f"{settings.retention / 86400:g} days", "They expire"),
        ("Findings: `max_findings`", settings.max_findings, "The oldest go, open or not"),
        ("SQLite's share of `disk_limit`", _size(budget.findings), "The oldest go, open or not"),
        ("Findings that wait for the store", _size(budget.journal), "Counted, and not stored"),
        (
            "Info findings",
            f"{journal.INFO_RATE} a second, after {journal.INFO_BURST:,}",
            "Counted, and not stored",
        ),
    )
    yield "## Files"
    yield _table(
        ("One protobuf request, for `check`", _size(inputs.MAX_REQUEST), "Exit 2"),
        ("One trace or other JSON value, for `check`", _size(documents.MAX_VALUE), "Exit 2"),
        ("A JSON array, for `backfill`", _size(logs.MAX_DOCUMENT), "Exit 2"),
    )
