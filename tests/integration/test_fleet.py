"""Replicas behind the real Collector and Kafka, with real PostgreSQL, under a light load.

FLEET_OUTAGE_SECONDS sets how long PostgreSQL is away.
"""

import itertools
import os
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx
import pytest
import yaml

from tests.support.collector import Collector
from tests.support.kafka import Kafka
from tests.support.postgres import Postgres
from tests.support.processes import Hop, OtlpPorts, wait_until
from tests.support.prometheus import DEPLOY
from tests.support.rig import findings, marks
from tests.support.senders import post
from tests.support.shapes import agent, chat, new_id, one_call, request, span, tool, trace
from tests.support.sink import spans_of
from tests.support.traffic import ExportTraceServiceRequest, Replay, synthetic

GRACE = 5
WAITS = "--settle", "500ms", "--grace", f"{GRACE}s"
OUTAGE = float(os.environ.get("FLEET_OUTAGE_SECONDS", "12"))
PATIENCE = 120


def call():
    return f"call_{new_id(12).hex()}"


def runs(*, broken):
    """One run of each sort. Tool spans in other traces land on other replicas."""
    linked, back, lost, detached, first, second = (call() for _ in range(6))
    run = trace(one_call(spanned=False, call=linked))
    link = {"trace_id": run[0].span.trace_id, "span_id": run[0].span.span_id}
    yield run
    yield trace(tool(305, 500, linked, links=[link]))
    yield (called := trace(tool(305, 500, back)))
    link = {"trace_id": called[0].span.trace_id, "span_id": called[0].span.span_id}
    yield trace(one_call(spanned=False, call=back, links=[link]))
    steps = (
        chat(5, 200, calls=[first], tokens=(5, 1)),
        tool(205, 300, first),
        chat(305, 500, gets=[first], calls=[second], tokens=(8, 1)),
        tool(505, 700, second),
        chat(705, 895, gets=[second], tokens=(9, 2)),
    )
    yield trace(span("POST", 0, 950, agent(0, 900, *steps, tokens=(22, 4))))
    if broken:
        yield trace(one_call(spanned=False, call=lost))
        yield trace(one_call(spanned=False, call=detached))
        yield trace(tool(305, 500, detached))
        yield trace(tool(305, 500, call()))


class Load:
    """Sends until the block ends. Each run is spread over a second, so that changes split some."""

    def __init__(self, to, *, broken=True):
        self.bodies, self.broken = [], broken
        self._to, self._stop = to, threading.Event()
        self._background = Replay(synthetic(96))

    def __enter__(self):
        self._pool = ThreadPoolExecutor(1)
        self._sending = self._pool.submit(self._run)
        return self

    def __exit__(self, *error):
        self._stop.set()
        self._pool.shutdown()
        self._sending.result()

    def _run(self):
        ticks = [[] for _ in range(7)]
        for _ in range(1500):
            if not self._stop.wait(0.2):
                for spans in runs(broken=self.broken):
                    for due, sent in zip(ticks, spans, strict=False):
                        due.append(sent)
            elif not ticks[0]:
                return
            self._send(request(ticks.pop(0)) + next(self._background.bodies()))
            ticks.append([])

    def _send(self, body):
        def accepted():
            try:
                return post(self._to, body).is_success
            except httpx.TransportError:
                return False

        wait_until(accepted, PATIENCE, "the Collector to take a request")
        self.bodies.append(body)

    def go_on(self, seconds):
        enough = len(self.bodies) + seconds * 5
        wait_until(lambda: len(self.bodies) >= enough or self._sending.done(), seconds + PATIENCE)

    def span_ids(self):
        messages = map(ExportTraceServiceRequest.FromString, self.bodies)
        return {span.span_id for message in messages for span in spans_of(message)}

    def expected(self):
        return {(f.id, f.kind) for f in findings(*self.bodies) if f.severity != "info"}


@pytest.fixture(scope="module")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture
def hops(tmp_path, postgres, sink):
    """Three replicas, which start together on an empty database."""
    flags = *WAITS, "--store", postgres.new_database(), "--forward", sink.url("http/protobuf")
    replicas = [Hop(tmp_path / name, *flags) for name in "abc"]
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        list(pool.map(stack.enter_context, replicas))
        wait_for_members(replicas)
        yield replicas
    for hop in replicas:
        assert "Traceback" not in (log := hop.log.read_text()), log
        assert "already exists" not in log


def wait_for_members(hops):
    for hop in hops:
        hop.wait_until(lambda hop=hop: hop.metric("spanguard_fleet_replicas") == len(hops), 60)


@contextmanager
def front(folder, config, **env):
    ports = OtlpPorts()
    env |= {
        "COLLECTOR_GRPC_LISTEN": ports.grpc_address,
        "COLLECTOR_HTTP_LISTEN": ports.http_address,
    }
    with Collector(folder, config, env=env) as collector:
        yield collector, ports


@contextmanager
def balancer(folder, hops):
    """The shipped file with a static resolver. Yield its ports, and a way to change the list."""
    config = yaml.safe_load((DEPLOY / "collector/fleet-balancer.yaml").read_text())
    file = folder / "balancer.yaml"

    def write(members):
        resolver = {"static": {"hostnames": [hop.grpc_address for hop in members]}}
        for exporter in config["exporters"].values():
            exporter["resolver"] = resolver
        file.write_text(yaml.safe_dump(config))

    def route_to(members):
        write(members)
        before = collector.output().count("Everything is ready")
        collector.send_signal(signal.SIGHUP)
        collector.wait_until(lambda: collector.output().count("Everything is ready") > before, 60)

    write(hops)
    with front(folder, file) as (collector, ports):
        yield ports, route_to


def stored(hop, **query):
    found, cursor = [], {}
    while (answer := hop.get("/api/findings", limit=500, **query, **cursor)).status_code == 200:
        found += answer.json()["findings"]
        if not (cursor := {"cursor": answer.json()["next_cursor"]})["cursor"]:
            break
    return found


def serious(hop, **query):
    return {(f["id"], f["kind"]) for f in stored(hop, **query) if f["severity"] != "info"}


def total(hops, name, **labels):
    return sum(hop.metric(f"spanguard_{name}", **labels) for hop in hops)


def settle(load, hops, sink):
    """Wait until every span has arrived, and nothing has been undecided for a whole grace."""
    sent = load.span_ids()
    wait_until(lambda: sent <= {s.span_id for s in sink.spans()}, PATIENCE, "every span", 0.5)
    busy_at = time.monotonic()

    def quiet():
        nonlocal busy_at
        names = "window_spans", "fleet_waiting_traces", "fleet_backlog", "store_backlog_bytes"
        names = {f"spanguard_{name}" for name in names}
        if any(s.value for hop in hops for s in hop.metrics() if s.name in names):
            busy_at = time.monotonic()
        return time.monotonic() > busy_at + GRACE + 1

    wait_until(quiet, PATIENCE, "the fleet to fall quiet", 0.5)


def assert_findings_are_those_of_check(load, hops):
    expected = load.expected()
    kinds = {"tool_span_lost", "tool_span_detached", "tool_span_orphaned"}
    assert {kind for _, kind in expected} == kinds
    for hop in hops:
        assert serious(hop, status="open") == expected


def test_findings_equal_those_of_check_and_any_replica_backfills(tmp_path, hops, sink):
    with balancer(tmp_path, hops) as (ports, _):
        with Load(ports) as load:
            load.go_on(5)
        settle(load, hops, sink)
    assert_findings_are_those_of_check(load, hops)
    assert serious(hops[0], status="resolved") == set()
    assert all(hop.metric("spanguard_findings_total") for hop in hops)
    assert total(hops, "fleet_split_traces_total") == 0

    lost = stored(hops[0], kind="tool_span_lost")
    log = tmp_path / "log.csv"
    log.write_text("call_id,start,end\n")
    with log.open("a") as rows:
        rows.writelines(f"{f['call_id']},1790000000.305,1790000000.5\n" for f in lost)
    command = [hops[0].command[0], "backfill", log, "--url", hops[0].admin_url]
    subprocess.run(command, check=True, capture_output=True)
    made = lambda: [s for s in sink.spans() if "spanguard.backfilled" in marks(s)]  # noqa: E731
    wait_until(lambda: len(made()) == len(lost), PATIENCE, "the backfilled spans", 0.5)
    settle(load, hops, sink)
    assert stored(hops[2], kind="tool_span_lost", status="open") == []
    assert total(hops, "findings_resolved_total", kind="tool_span_lost") == len(lost)
    assert total(hops, "fleet_split_traces_total") == 0


def test_scaling_and_a_crash_lose_no_span_and_raise_no_false_error(tmp_path, hops, sink):
    a, b, c = hops
    assert c.terminate() == 0
    with balancer(tmp_path, [a, b]) as (ports, route_to):
        with Load(ports) as load:
            load.go_on(2)
            c.start()
            route_to([a, b, c])
            load.go_on(3)
            route_to([a, b])
            assert c.terminate() == 0
            assert "0 spans stay in the spool" in c.output()
            load.go_on(2)
            b.kill()
            load.go_on(GRACE + 2)
            b.start()
            load.go_on(2)
        settle(load, [a, b], sink)
    expected = load.expected()
    # A detached span whose run is split, or has left with its replica, is reported from its side.
    detached = {("tool_span_orphaned", f.other_trace_id) for f in findings(*load.bodies)}
    other = serious(a) - expected
    other = [f for f in stored(a) if (f["id"], f["kind"]) in other]
    assert [f for f in other if (f["kind"], f["trace_id"]) not in detached] == []
    assert len(serious(a, status="open")) > len(expected) / 2
    assert a.metric("spanguard_fleet_split_traces_total") > 0
    assert a.metric("spanguard_fleet_replicas") == 2


def test_an_outage_of_postgres_loses_no_span_and_no_finding(tmp_path, hops, postgres, sink):
    with balancer(tmp_path, hops) as (ports, _):
        with Load(ports) as load:
            load.go_on(2)
            postgres.terminate()
            try:
                load.go_on(OUTAGE - GRACE - 3)
                sent, back_at = load.span_ids(), time.monotonic() + GRACE + 3
                wait_until(lambda: sent <= {s.span_id for s in sink.spans()}, 30, "spans", 1)
                load.go_on(max(0, back_at - time.monotonic()))
                assert total(hops, "fleet_up") == 0
                assert total(hops, "runs_total", reason="hop_trouble") > 0
            finally:
                postgres.start()
            load.go_on(1)
        settle(load, hops, sink)
    assert_findings_are_those_of_check(load, hops)
    assert serious(hops[0], status="resolved") == set()


def test_kafka_gives_the_findings_of_check_and_survives_a_consumer_leaving(tmp_path, hops, sink):
    with ExitStack() as stack:
        env = {"KAFKA_BROKER": stack.enter_context(Kafka(tmp_path / "kafka")).address}
        producer = DEPLOY / "collector/fleet-kafka-producer.yaml"
        _, ports = stack.enter_context(front(tmp_path / "producer", producer, **env))
        consumers = [
            Collector(
                hop.log.parent,
                DEPLOY / "collector/fleet-kafka-consumer.yaml",
                env=env | {"HOP_URL": hop.url("grpc")},
            )
            for hop in hops
        ]
        # The topic is made by its first message, and the group then takes a while to form.
        probes = (request(trace(span("probe", 0, 1))) for _ in itertools.count())
        post(ports, next(probes)).raise_for_status()
        for consumer in consumers:
            stack.enter_context(consumer)

        def all_consume():
            before = [hop.metric("spanguard_spans_received_total") for hop in hops]
            post(ports, b"".join(itertools.islice(probes, 60))).raise_for_status()
            time.sleep(0.5)
            return all(h.metric("spanguard_spans_received_total") > n for h, n in zip(hops, before))  # noqa: B905

        wait_until(all_consume, PATIENCE)
        with Load(ports) as steady:
            steady.go_on(3)
        settle(steady, hops, sink)
        assert_findings_are_those_of_check(steady, hops)
        with Load(ports, broken=False) as healthy:
            healthy.go_on(2)
            consumers[2].terminate()
            assert hops[2].terminate() == 0
            healthy.go_on(2)
        settle(healthy, hops[:2], sink)
    assert serious(hops[0]) == steady.expected()
