"""Turns a copy of the counters into Prometheus's formats. Safe to run on another thread."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.exposition import choose_encoder
from prometheus_client.metrics_core import Metric as Family
from prometheus_client.registry import Collector

from spanguard import __version__
from spanguard.export.outcome import Answer
from spanguard.metrics import per_agent
from spanguard.metrics.catalogue import AGENT, METRICS, PREFIX
from spanguard.metrics.counts import AgentCounts
from spanguard.model.causes import CAUSES
from spanguard.otlp.errors import REFUSAL_REASONS

DROP_REASONS = ("rejected", "partial_success", "damaged", "observe")
_PLAIN_COUNTERS = ("spans_invalid", "spans_repaired", "spans_left_early", "spans_replayed")


class Scrape(NamedTuple):
    mode: str
    counts: Counter[str]
    gauges: dict[str, float]
    agents: list[AgentCounts]
    wall_time: float
    held_back: dict[tuple[str, str, str], int]
    unrecognised: dict[tuple[str, str], int]


def dropped(counts: Counter[str], signal: str) -> int:
    return sum(counts[f"{signal}/dropped/{reason}"] for reason in DROP_REASONS)


def held(counts: Counter[str], signal: str) -> int:
    return counts[f"{signal}/received"] - counts[f"{signal}/forwarded"] - dropped(counts, signal)


def _points(scrape: Scrape) -> Iterator[tuple[str, tuple[str, ...], float]]:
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
    for name, value in scrape.gauges.items():
        yield name, (), value
    for labels, value in scrape.held_back.items():
        yield "held_back_total", labels, value
    for who, value in scrape.unrecognised.items():
        yield "unrecognised_spans_total", who, value
    yield "build_info", (__version__, scrape.mode), 1


class _Collector(Collector):
    def __init__(self, scrape: Scrape) -> None:
        self._scrape = scrape

    def collect(self) -> Iterator[Family]:
        families = {
            name: Family(PREFIX + name.removesuffix("_total"), m.help.replace("`", ""), m.type)
            for name, m in METRICS.items()
            if m.labels[: len(AGENT)] != AGENT
        }
        for name, values, value in _points(self._scrape):
            labels = dict(zip(METRICS[name].labels, values, strict=True))
            families[name].add_sample(PREFIX + name, labels, value)
        return iter(families.values())


def expose(scrape: Scrape, accept: str) -> tuple[bytes, str]:
    """Return the body and its content type. Exemplars need OpenMetrics to be accepted."""
    registry = CollectorRegistry()
    registry.register(_Collector(scrape))
    ProcessCollector(registry=registry)
    encode, content_type = choose_encoder(accept)
    open_metrics = "openmetrics" in content_type
    agents = per_agent.families(scrape.agents, scrape.wall_time, open_metrics=open_metrics)
    return b"".join((*agents, encode(registry))), content_type
