"""The hop's open findings converge to those of `check`, whatever the order and batching."""

import json
import random

import pytest

from benchmarks.faults import cases_of
from spanguard.otlp.envelopes import pack, unpack
from spanguard.otlp.json_codec import to_protobuf
from spanguard.otlp.signals import LOGS, TRACES
from tests.support.captures import captures
from tests.support.rig import Rig, findings

PAUSES = (0, 0, 0, 0, 0.5, 3, 45)


def encoded(requests):
    signals = [LOGS if "resourceLogs" in request else TRACES for request in requests]
    return [
        (s, to_protobuf(s, json.dumps(r).encode())[0])
        for s, r in zip(signals, requests, strict=True)
    ]


def expected(bodies):
    traces = [body for signal, body in bodies if signal is TRACES]
    return findings(*traces, logs=[body for signal, body in bodies if signal is LOGS])


def essence(found, *, info):
    return sorted(
        (f.id, f.kind, f.severity, f.call_id or "", f.other_trace_id or "")
        for f in found
        if f.kind != "unexplained_latency" and (info or f.severity != "info")
    )


def test_the_captures_in_their_own_order():
    rig = Rig()
    bodies = [body for capture in captures() for body in encoded(capture.requests)]
    for signal, body in bodies:
        rig.send(body, signal=signal)
    rig.wait_for_good()
    assert essence(rig.open_findings(), info=True) == essence(expected(bodies), info=True)


@pytest.mark.parametrize("seed", range(150))
def test_any_order_batching_resending_and_restarting(seed, tmp_path):
    rng = random.Random(seed)
    chosen = [rng.choice(list(cases_of(capture))) for capture in rng.sample(captures(), 3)]
    bodies = encoded([request for case in chosen for request in case.requests])
    items = [
        (signal, envelope, item)
        for signal, body in bodies
        for envelope, some in unpack(body)[0]
        for item in some
    ]
    items += rng.sample(items, len(items) // 5)
    rng.shuffle(items)
    rig = Rig(tmp_path if seed % 5 == 0 else None)
    rig.elapsed = 10**9
    sent = 0
    while items:
        batch = [items.pop() for _ in range(min(len(items), rng.randint(1, 6)))]
        # A copy in the same request would be a fault of the sender's.
        batch = list(dict.fromkeys(batch))
        for signal in (TRACES, LOGS):
            if some := [(envelope, [item]) for s, envelope, item in batch if s is signal]:
                rig.send(pack(some), signal=signal)
                sent += len(some) * (signal is TRACES)
        rig.wait(rng.choice(PAUSES), checkpoints=rng.random() < 0.7)
        if seed % 5 == 0 and rng.random() < 0.3:
            rng.choice((rig.crash, rig.restart))()
    rig.wait_for_good()
    assert essence(rig.open_findings(), info=False) == essence(expected(bodies), info=False), chosen
    assert rig.flow() == (sent, sent, 0)
