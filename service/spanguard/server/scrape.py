"""Copies out what `/metrics` shows."""

import time

from msgspec import structs

from spanguard.metrics.exposition import Scrape
from spanguard.model.kinds import KINDS
from spanguard.model.policy import Policy
from spanguard.server.engine import Engine

_A_YEAR = 365 * 86400.0


def _regraded(policy: Policy, service: str) -> dict[str, int]:
    """The series that the rules add, so that they start at zero too."""
    named = {kind for rule in policy.rules for kind in rule.severity}
    graded = ((kind, policy.severity(service, kind, KINDS[kind].severity)) for kind in named)
    return {f"{kind}/{severity}": 0 for kind, severity in graded if severity != "off"}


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
        "store_up": store_up,
        "store_backlog_bytes": pipeline.journal.size,
    }
    agents = [
        structs.replace(
            counts,
            runs=dict(counts.runs),
            findings=_regraded(pipeline.detector.policy, counts.service) | counts.findings,
            resolved=dict(counts.resolved),
            exemplars=dict(counts.exemplars),
        )
        for counts in tally.agents.values()
    ]
    mode = "observe" if pipeline.observing else "forward"
    labelled = dict(tally.held_back), dict(tally.unrecognised)
    recent = tally.samples(time.time()), tally.faults(time.time())
    return Scrape(mode, tally.counts.copy(), gauges, agents, *recent, *labelled)
