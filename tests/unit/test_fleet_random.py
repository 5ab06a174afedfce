"""Captured traces on several replicas: routed by trace id, and split in every way."""

import os
import random

import pytest
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from benchmarks.faults import cases_of
from spanguard.otlp.envelopes import pack, unpack
from spanguard.otlp.signals import LOGS, TRACES
from tests.support.captures import captures
from tests.support.fleet import Fleet
from tests.unit.test_convergence import encoded, essence, expected

MESSAGES = {TRACES: Span, LOGS: LogRecord}
SEEDS = range(int(os.environ.get("FLEET_SEEDS", "3")))


def sample(rng, count):
    chosen = [rng.choice(list(cases_of(capture))) for capture in rng.sample(captures(), count)]
    bodies = encoded([request for case in chosen for request in case.requests])
    items = [
        (signal, envelope, item)
        for signal, body in bodies
        for envelope, some in unpack(body)[0]
        for item in some
    ]
    return bodies, items


def deliver(fleet, items, route):
    for replica in fleet:
        for signal in (TRACES, LOGS):
            mine = [(e, [item]) for s, e, item in items if s is signal and route[item] is replica]
            if mine:
                replica.send(pack(mine), signal=signal)


@pytest.mark.parametrize("seed", SEEDS)
def test_routed_by_trace_id_the_findings_are_those_of_check(seed, tmp_path):
    rng, fleet = random.Random(seed), Fleet(tmp_path, durable=seed % 3 == 2)
    bodies, items = sample(rng, 30)
    rng.shuffle(items)
    homes = {}
    route = {
        item: homes.setdefault(
            MESSAGES[signal].FromString(item).trace_id, rng.choice(fleet.replicas)
        )
        for signal, _, item in items
    }
    for part in range(4):
        deliver(fleet, items[part::4], route)
        for replica in fleet:
            replica.cut_off = seed % 3 == 1 and rng.random() < 0.5
        fleet.wait(rng.choice((0.5, 3, 9)))
        if seed % 3 == 2:
            rng.choice(fleet.replicas).crash()
    for replica in fleet:
        replica.cut_off = False
    fleet.wait_for_good()
    assert essence(fleet.open_findings(), info=False) == essence(expected(bodies), info=False)


@pytest.mark.parametrize("seed", SEEDS)
def test_no_split_ever_raises_what_check_does_not(seed, tmp_path):
    rng, fleet = random.Random(seed), Fleet(tmp_path)
    bodies, items = sample(rng, 60)
    weights = rng.choice(((1, 1, 1), (1, 1, 0), (6, 1, 1)))
    route = {item: rng.choices(fleet.replicas, weights)[0] for _, _, item in items}
    deliver(fleet, items, route)
    if seed % 3 == 2:
        fleet.wait(rng.choice((0, 2)))
        fleet.replicas[1].stop()
    fleet.wait_for_good()
    found = expected(bodies)
    true = {(f.kind, f.trace_id) for f in found}
    # A detached span whose run is not found is reported from its own side.
    true |= {("tool_span_orphaned", f.other_trace_id) for f in found}
    raised = [f for replica in fleet for entry in replica.entries() for f in entry.raised]
    assert [f for f in raised if f.severity != "info" and (f.kind, f.trace_id) not in true] == []
    assert sum(replica.flow()[1] for replica in fleet) == sum(s is TRACES for s, _, _ in items)
