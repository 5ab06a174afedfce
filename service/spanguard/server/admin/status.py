"""What the hop knows first hand: its own state, and what became of a trace."""

import time
from collections.abc import Iterator
from typing import Any, Final

from spanguard.model.text import duration
from spanguard.server.engine import Engine
from spanguard.server.store_writer import StoreWriter
from spanguard.store.records import StoredFinding

_RECENT: Final = 300
_MAX_SCOPES: Final = 20
_REFUSALS: Final = {
    "unauthenticated": "they lack the --intake-token",
    "disk": "the disk is full",
    "memory": "memory is short",
}


def _problems(engine: Engine, writer: StoreWriter) -> Iterator[tuple[str, str]]:
    pipeline = engine.pipeline
    queues = (q for q in pipeline.outbox.queues.values() if q.failures and not q.unsupported)
    if (since := min((queue.failing_since for queue in queues), default=None)) is not None:
        took = duration((engine.clock() - since) * 1e9)
        yield "downstream", f"The downstream has been failing for {took}. Spans wait on disk."
    for reason, when in pipeline.refused_at.items():
        if when > time.time() - _RECENT:
            why = _REFUSALS.get(reason, f"the reason is `{reason}`")
            yield "refusing", f"Senders were refused in the last 5 minutes: {why}. See the log."
    if not engine.writable:
        yield "spool", "The spool cannot be written, so nothing is accepted."
    if writer.failure:
        yield "store", "The findings store cannot be written, so new findings wait."
    if not pipeline.rules_loaded:
        yield (
            "rules",
            "The changed settings file was rejected, so the old rules apply. See the log.",
        )


def hop_status(engine: Engine, writer: StoreWriter) -> dict[str, object]:
    tally = engine.pipeline.tally
    return {
        "problems": [{"name": name, "message": said} for name, said in _problems(engine, writer)],
        "spans_received": tally.counts["traces/received"],
        "unrecognised": [
            {"service": service, "scope": scope, "spans": spans}
            for (service, scope), spans in tally.unrecognised.most_common(_MAX_SCOPES)
        ],
    }


def trace_status(engine: Engine, trace_id: str, tenant: str | None) -> dict[str, object]:
    """Without a tenant, try each that has had a run or has spans in the window."""
    pipeline, wanted = engine.pipeline, bytes.fromhex(trace_id)
    others = {who.tenant for who in pipeline.tally.agents} | pipeline.detector.tenants_waiting()
    for name in sorted({"", *others}) if tenant is None else [tenant]:
        if (known := pipeline.detector.look_up(wanted, name)) is not None:
            return {"tenant": name, **known._asdict()}
    return {"tenant": tenant, "status": "not_remembered", "runs": []}


def with_findings(known: dict[str, Any], found: list[StoredFinding]) -> dict[str, Any]:
    """The store outlasts the hop's memory, and has what other replicas found."""
    verdicts = {run.verdict for run in known["runs"]}
    if any(finding.status == "open" and finding.severity == "error" for finding in found):
        verdicts.add("violated")
    worst = next((name for name in ("violated", "inconclusive", "ok") if name in verdicts), None)
    status = "judged" if worst and known["status"] != "waiting" else known["status"]
    return known | {"status": status, "verdict": worst, "findings": found}
