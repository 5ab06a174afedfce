"""Copies out what `/metrics` shows."""

import time

from msgspec import structs

from spanguard.checks.catalogue import KINDS
from spanguard.checks.policy import Policy
from spanguard.hop.engine import Engine
from spanguard.metrics.exposition import Snapshot

_A_YEAR = 365 * 86400.0


def _regraded(policy: Policy, service: str) -> dict[str, int]:
    """The series that the rules add, so that they start at zero too."""
    named = {kind for rule in policy.rules for kind in rule.severity}
    graded = ((kind, policy.severity(service, kind, KINDS[kind].severity)) for kind in named)
    return {f"{kind}/{severity}": 0 for kind, severity in graded if severity != "off"}


def take_snapshot(engine: Engine, *, store_up: bool) -> Snapshot:
    # Only committed counters are shown. One that fell back after a crash would read as a reset,
    # and Prometheus would count its whole value as new.
    now = engine.clock()
    pipeline, room = engine.pipeline, engine.room
    if pipeline.unsaved:
        engine.checkpoint()
    tally = pipeline.committed()
    window, examiner = pipeline.window, pipeline.examiner
    backlog, *ages = pipeline.outbox.backlog()
    if (arrival := window.oldest_arrival()) is not None:
        ages.append(now - arrival)
    # While nothing can be committed the refusals go uncounted, so this is what alerts see.
    free = room.disk_free if engine.writable else 0
    gauges = {
        "window_spans": window.held_spans,
        "window_traces": len(window.traces),
        "oldest_held_span_age_seconds": max(ages),
        "backlog_bytes": backlog,
        "set_aside_items": pipeline.outbox.set_aside_items,
        "disk_used_bytes": room.disk_used,
        "disk_free_bytes": free,
        "outage_capacity_seconds": min(_A_YEAR, free / max(room.rate, 1.0)),
        "memory_limit_bytes": pipeline.budget.memory,
        "remembered_traces": len(examiner.shelf.index),
        "remember_horizon_seconds": examiner.horizon(now),
        "spool_writable": engine.writable,
        "store_up": store_up,
        "store_backlog_bytes": pipeline.journal.size,
    }
    if examiner.peers is not None:
        gauges |= examiner.peers.metrics(now)
    agents = [
        structs.replace(
            counts,
            runs=dict(counts.runs),
            findings=_regraded(examiner.policy, counts.service) | counts.findings,
            resolved=dict(counts.resolved),
            exemplars=dict(counts.exemplars),
        )
        for counts in tally.agents.values()
    ]
    mode = "observe" if pipeline.observing else "forward"
    return Snapshot(mode, tally.counts.copy(), gauges, agents, tally.samples(time.time()))
