"""Reads a `Rig`'s metrics."""

import sqlite3
from contextlib import suppress
from types import SimpleNamespace

from prometheus_client.openmetrics.parser import text_string_to_metric_families

from spanguard.metrics.exposition import expose
from spanguard.server.scrape import scrape_values


def scrape(rig, name, **labels):
    """Return the samples of a metric that have these labels."""

    def checkpoint():
        with suppress(sqlite3.Error):
            rig.pipeline.checkpoint()

    engine = SimpleNamespace(
        pipeline=rig.pipeline,
        limiter=SimpleNamespace(disk_used=0, disk_free=0, rate=0),
        clock=lambda: rig.pipeline.now,
        checkpoint=checkpoint,
        writable=True,
    )
    accept = "application/openmetrics-text; version=1.0.0"
    text = expose(scrape_values(engine, store_up=True), accept)[0].decode()
    return [
        sample
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name == f"spanguard_{name}" and labels.items() <= sample.labels.items()
    ]


def values(rig, name, **labels):
    return [sample.value for sample in scrape(rig, name, **labels)]
