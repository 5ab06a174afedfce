"""Turns a copy of the counters into Prometheus's formats. Safe to run on another thread."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.exposition import choose_encoder
from prometheus_client.metrics_core import Metric as Family
from prometheus_client.registry import Collector
from prometheus_client.samples import Exemplar, Sample

from spanguard import __version__
from spanguard.export.outcome import Answer
from spanguard.metrics.catalogue import METRICS, PREFIX
from spanguard.metrics.missing import Fault
from spanguard.metrics.tally import AgentCounts, Labels
from spanguard.model.causes import CAUSES
from spanguard.model.findings import RESOLUTIONS
from spanguard.model.kinds import (
    DETACHED,
    KINDS,
    LOST,
    ORPHANED,
    OUTCOMES,
    PARENT_MISSING,
    UNCONFIRMED,
)
from spanguard.model.reasons import REASONS
from spanguard.otlp.errors import REFUSAL_REASONS

DROP_REASONS = ("rejected", "partial_success", "damaged", "observe")
_PLAIN_COUNTERS = ("spans_invalid", "spans_repaired", "spans_left_early", "spans_replayed")
_NO_RUNS = dict.fromkeys(("ok/", "violated/", *(f"inconclusive/{r}" for r in REASONS)), 0)
_NO_FINDINGS = {f"{kind.name}/{kind.severity}": 0 for kind in KINDS.values()}
# Only what alerts subtract needs a series before its first event.
_ALERTED = (LOST, DETACHED, ORPHANED, UNCONFIRMED, PARENT_MISSING)
_NONE_RESOLVED = {f"{kind.name}/{by}": 0 for kind in _ALERTED for by in RESOLUTIONS}

# A metric's name, its label values, its value, and the trace id and time of its exemplar.
Point = tuple[str, tuple[str, ...], float, tuple[str, float] | None]


class Scrape(NamedTuple):
    mode: str
    counts: Counter[str]
    gauges: dict[str, float]
    agents: list[AgentCounts]
    samples: dict[Labels, list[str]]
    faults: dict[Labels, tuple[Fault, int]]
    held_back: dict[tuple[str, str, str], int]
    unrecognised: dict[Labels, int]


def dropped(counts: Counter[str], signal: str) -> int:
    return sum(counts[f"{signal}/dropped/{reason}"] for reason in DROP_REASONS)


def held(counts: Counter[str], signal: str) -> int:
    return counts[f"{signal}/received"] - counts[f"{signal}/forwarded"] - dropped(counts, signal)


def _without_exemplars(scrape: Scrape) -> Iterator[tuple[str, tuple[str, ...], float]]:
    counts = scrape.counts
    yield "spans_received_total", (), counts["traces/received"]
    yield "spans_forwarded_total", (), counts["traces/forwarded"]
    yield "spans_held", (), held(counts, "traces")
    for reason in DROP_REASONS:
        yield "spans_dropped_total", (reason,), counts[f"traces/dropped/{reason}"]
    for name in (*_PLAIN_COUNTERS, "check_failures", "spool_damaged"):
        yield f"{name}_total", (), counts[name]
    for reason in REFUSAL_REASONS:
        yield "requests_refused_total", (reason,), counts[f"refused/{reason}"]
    for signal in ("logs", "metrics"):
        for state in ("received", "forwarded"):
            yield "relayed_total", (signal, state), counts[f"{signal}/{state}"]
        yield "relayed_total", (signal, "dropped"), dropped(counts, signal)
    for answer in Answer:
        yield "forward_attempts_total", (answer.value,), counts[f"attempts/{answer.value}"]
    for reason in ("sampled", "flood"):
        yield "findings_unstored_total", (reason,), counts[f"unstored/{reason}"]
    for cause in CAUSES:
        yield "causes_total", (cause,), counts[f"cause/{cause}"]
    for who, (fault, number) in scrape.faults.items():
        yield "missing_call_fault", (*who, *fault), number
    for name, value in scrape.gauges.items():
        yield name, (), value
    for labels, value in scrape.held_back.items():
        yield "held_back_total", labels, value
    for who, value in scrape.unrecognised.items():
        yield "unrecognised_spans_total", who, value
    for who, call_ids in scrape.samples.items():
        yield "missing_call_sample", (*who, " ".join(call_ids)), len(call_ids)
    yield "build_info", (__version__, scrape.mode), 1


def _integrity(counts: AgentCounts) -> Iterator[Point]:
    who, exemplars = (counts.service, counts.agent), counts.exemplars
    for key, value in (_NO_RUNS | counts.runs).items():
        verdict, reason = key.split("/")
        yield "runs_total", (*who, verdict, reason), value, exemplars.get(verdict)
    for outcome in OUTCOMES:
        exemplar = exemplars.get(f"tool_span_{outcome}")
        yield "tool_calls_total", (*who, outcome), getattr(counts, outcome), exemplar
    for key, value in (_NO_FINDINGS | counts.findings).items():
        kind, severity = key.split("/")
        yield "findings_total", (*who, kind, severity), value, exemplars.get(kind)
    for key, value in (_NONE_RESOLVED | counts.resolved).items():
        yield "findings_resolved_total", (*who, *key.split("/")), value, None
    yield "missing_calls_total", who, counts.missing, None
    yield "missing_calls_resolved_total", who, counts.missing_resolved, None
    yield "tool_turns_total", (*who, "true"), counts.covered_turns, None
    yield "tool_turns_total", (*who, "false"), counts.uncovered_turns, None
    yield "tool_spans_total", who, counts.tool_spans, None
    yield "unaccounted_seconds_total", who, counts.unaccounted, None
    yield "last_run_timestamp_seconds", who, counts.last_run, None
    yield "counted_since_timestamp_seconds", who, counts.since, None


class _Collector(Collector):
    def __init__(self, scrape: Scrape) -> None:
        self._scrape = scrape

    def collect(self) -> Iterator[Family]:
        families = {
            name: Family(PREFIX + name.removesuffix("_total"), m.help.replace("`", ""), m.type)
            for name, m in METRICS.items()
        }
        plain = ((*point, None) for point in _without_exemplars(self._scrape))
        for name, values, value, example in chain(plain, *map(_integrity, self._scrape.agents)):
            labels = dict(zip(METRICS[name].labels, values, strict=True))
            exemplar = None
            if example and value:
                exemplar = Exemplar({"trace_id": example[0]}, 1, example[1])
            families[name].samples.append(Sample(PREFIX + name, labels, value, None, exemplar))
        return iter(families.values())


def expose(scrape: Scrape, accept: str) -> tuple[bytes, str]:
    """Return the body and its content type. Exemplars need OpenMetrics to be accepted."""
    registry = CollectorRegistry()
    registry.register(_Collector(scrape))
    ProcessCollector(registry=registry)
    encode, content_type = choose_encoder(accept)
    return encode(registry), content_type
