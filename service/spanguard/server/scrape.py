"""Copies out what `/metrics` shows."""

import time

import msgspec

from spanguard.metrics.counts import AgentCounts
from spanguard.metrics.exposition import Scrape
from spanguard.model.policy import ACCEPTED, Policy
from spanguard.server.engine import Engine

_A_YEAR = 365 * 86400.0


def _copy(counts: AgentCounts, policy: Policy, wall_time: float) -> AgentCounts:
    """Copy an agent for another thread, and start the series that rules add at zero."""
    counts.sample.refresh(wall_time)
    copied = msgspec.msgpack.decode(msgspec.msgpack.encode(counts), type=AgentCounts)
    for kind in {kind for rule in policy.rules for kind in rule.severity}:
        if (severity := policy.severity(counts.who, kind)) not in ("off", ACCEPTED):
            copied.findings.setdefault(f"{kind}/{severity}", 0)
    return copied


def scrape_values(engine: Engine, *, store_up: bool) -> Scrape:
    # Only committed counters are shown. One that fell back after a crash would read as a reset,
    # and Prometheus would count its whole value as new.
    now = engine.clock()
    pipeline, limiter = engine.pipeline, engine.limiter
    if pipeline.unsaved:
        engine.checkpoint()
    tally = pipeline.committed()
    backlog, age = pipeline.outbox.backlog()
    # While nothing can be committed the refusals go uncounted, so this is what alerts see.
    free = limiter.disk_free if engine.writable else 0
    gauges = pipeline.detector.gauges(now)
    gauges |= {
        "oldest_held_span_age_seconds": max(age, gauges["oldest_held_span_age_seconds"]),
        "backlog_bytes": backlog,
        "set_aside_items": pipeline.outbox.set_aside_items,
        "disk_used_bytes": limiter.disk_used,
        "disk_free_bytes": free,
        "outage_capacity_seconds": min(_A_YEAR, free / max(limiter.rate, 1.0)),
        "memory_limit_bytes": pipeline.budget.memory,
        "spool_writable": engine.writable,
        "rules_loaded": pipeline.rules_loaded,
        "store_up": store_up,
        "store_backlog_bytes": pipeline.journal.size,
    }
    wall_time, mode = time.time(), "observe" if pipeline.observing else "forward"
    agents = [
        _copy(counts, pipeline.detector.policy, wall_time) for counts in tally.agents.values()
    ]
    labelled = dict(tally.held_back), dict(tally.unrecognised)
    return Scrape(mode, tally.counts.copy(), gauges, agents, wall_time, *labelled)
