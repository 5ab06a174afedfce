"""What the files in deploy/collector carry, and how often, with sinks in the hop's place."""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import grpc
import pytest
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest

from spanguard.settings.load import load
from tests.support.collector import Collector
from tests.support.kafka import Kafka
from tests.support.processes import LOOPBACK, Hop, OtlpPorts, free_port, wait_until
from tests.support.prometheus import DEPLOY
from tests.support.senders import TRANSPORTS, plain_spans, send
from tests.support.sink import GRPC_SERVICES, Sink, spans_of
from tests.support.traffic import ExportTraceServiceRequest

LIMIT = int(load({}, {}).max_request_size)
HEADERS = (
    "x-scope-orgid",
    "x-project-name",
    "langsmith-project",
    "x-honeycomb-dataset",
    "x-langfuse-ingestion-version",
    "x-mlflow-experiment-id",
    "x-mlflow-workspace",
)


@pytest.fixture
def hop():
    with Sink(LIMIT) as running:
        yield running


@contextmanager
def shipped(name, folder, wrapper=(), **env):
    ports = OtlpPorts()
    listeners = {"COLLECTOR_GRPC_LISTEN": ports.grpc_address}
    listeners["COLLECTOR_HTTP_LISTEN"] = ports.http_address
    file = DEPLOY / f"collector/{name}.yaml"
    with Collector(folder / name, file, env=listeners | env, wrapper=wrapper):
        yield ports


def between(hop, backend):
    return {
        "HOP_URL": hop.url("grpc"),
        "HOP_HOSTNAME": LOOPBACK,
        "HOP_PORT": str(hop.grpc_port),
        "BACKEND_URL": backend.url("grpc"),
    }


def one(signal, name):
    """A request with one item, which holds `name`."""
    if signal == "traces":
        return plain_spans(name)
    if signal == "logs":
        scope = {"log_records": [{"body": {"string_value": name}}]}
        return ExportLogsServiceRequest(resource_logs=[{"scope_logs": [scope]}]).SerializeToString()
    scope = {"metrics": [{"name": name, "gauge": {"data_points": [{"as_int": 1}]}}]}
    resource = {"scope_metrics": [scope]}
    return ExportMetricsServiceRequest(resource_metrics=[resource]).SerializeToString()


def ids(body):
    return Counter(span.span_id for span in spans_of(ExportTraceServiceRequest.FromString(body)))


def arrived(*sinks):
    return Counter(span.span_id for sink in sinks for span in sink.spans())


def assert_carries_the_largest_requests(ports, *sinks, spans=64):
    """Each follows a small one, so that a batch of both would be too large."""
    sent = Counter()
    for transport in TRANSPORTS:
        large = plain_spans("large", spans, LIMIT // spans - 500)
        assert LIMIT - 50_000 < len(large) <= LIMIT
        for body in plain_spans("small", 1, 50_000), large:
            send(ports, transport, body)
            sent.update(ids(body))
    wait_until(lambda: all(arrived(sink) >= sent for sink in sinks), 40, "every span", 0.2)


def assert_carries_signals(ports, sink, signals, headers=HEADERS):
    """Requests that differ in one header are sent together, so that batching could merge them."""
    for signal in signals:
        expected = {f"<{signal} {name}>": {name: "mine"} for name in headers} | {"<none>": {}}
        for number, (name, sent) in enumerate(expected.items()):
            send(ports, TRANSPORTS[number % 2], one(signal, name), sent, signal)

        def received(signal=signal, expected=expected):
            found = {
                name: {key: request.headers[key] for key in HEADERS if request.headers.get(key)}
                for request in sink.requests
                for name in expected
                if request.signal == signal and name.encode() in request.body
            }
            return len(found) == len(expected) and found

        assert wait_until(received, 60, signal, 0.1) == expected


@pytest.mark.parametrize("name", ["inline", "fleet-balancer"])
def test_everything_reaches_the_hop(tmp_path, hop, sink, name):
    with shipped(name, tmp_path, **between(hop, sink)) as ports:
        assert_carries_signals(ports, hop, GRPC_SERVICES)
        assert_carries_the_largest_requests(ports, hop, spans=1)


def test_the_mirror_divides_for_a_stock_backend_what_the_hop_gets_whole(tmp_path, hop, sink):
    with shipped("mirror", tmp_path, **between(hop, sink)) as ports:
        assert_carries_signals(ports, sink, GRPC_SERVICES)
        assert_carries_signals(ports, hop, ["traces", "logs"])
        assert_carries_the_largest_requests(ports, sink, hop)


def test_failover_carries_everything_both_ways(tmp_path, hop, sink):
    with shipped("failover", tmp_path, **between(hop, sink)) as ports:
        assert_carries_signals(ports, hop, ["traces", "logs"])
        assert_carries_the_largest_requests(ports, hop)
        hop.stop()
        assert_carries_signals(ports, sink, GRPC_SERVICES)
        assert_carries_the_largest_requests(ports, sink)


@pytest.mark.parametrize(("spans", "limit"), [(64, None), (1, 2 * LIMIT)], ids=["stock", "raised"])
def test_tail_sampling_carries_everything_through_a_real_hop(tmp_path, spans, limit):
    checked = f"{LOOPBACK}:{free_port()}"
    env = {"CHECKED_LISTEN": checked, "SAMPLING_PERCENTAGE": "100"}
    env |= {"BACKEND_MAX_BYTES": str(limit)} if limit else {}
    flags = "--forward", f"http://{checked}", "--forward-protocol", "grpc", "--settle", "200ms"
    with (
        Sink(limit) if limit else Sink() as backend,
        Hop(tmp_path, *flags) as hop,
        shipped("tail-sampling", tmp_path, **between(hop, backend), **env) as ports,
    ):
        assert_carries_signals(ports, backend, ["logs", "metrics"], headers=())
        assert_carries_the_largest_requests(ports, backend, spans=spans)


def test_metrics_that_waited_for_the_hop_reach_it_oldest_first(tmp_path, hop, sink):
    # Each is large enough to be a batch of its own.
    bodies = [one("metrics", str(number) * 2**20) for number in range(8)]
    hop.fail(times=1)
    with shipped("inline", tmp_path, **between(hop, sink)) as ports:
        for body in bodies:
            send(ports, "grpc", body, signal="metrics")
        wait_until(lambda: len(hop.requests) == len(bodies))
    names = [r.message().resource_metrics[0].scope_metrics[0].metrics[0].name for r in hop.requests]
    assert "".join(name[0] for name in names) == "01234567"


def test_a_listener_without_a_host_takes_both_families(tmp_path, hop, sink):
    ports = OtlpPorts()
    env = {"COLLECTOR_GRPC_LISTEN": f":{ports.grpc_port}"}
    env["COLLECTOR_HTTP_LISTEN"] = f":{ports.http_port}"
    with shipped("inline", tmp_path, **between(hop, sink), **env):
        for host in LOOPBACK, "[::1]":
            ports.grpc_address = f"{host}:{ports.grpc_port}"
            ports.http_address = f"{host}:{ports.http_port}"
            for transport in TRANSPORTS:
                send(ports, transport, plain_spans(host))
        wait_until(lambda: len(hop.spans()) == 4)


@contextmanager
def fleet(folder, **env):
    """The balancer and three replicas. Yield its ports, the replicas and a way to set their DNS.

    The name is in a hosts file that only the Collector sees, through a mount namespace of its own.
    """
    port, hosts = free_port(), folder / "hosts"
    hosts.touch()
    replicas = {f"127.0.0.{number}": Sink() for number in (2, 3, 4)}

    def resolve_to(members):
        # The file keeps its length, so that the Collector never finds it empty.
        with hosts.open("r+") as file:
            for host, sink in replicas.items():
                file.write(f"{' ' if sink in members else '#'}{host} replicas.test\n")

    with ExitStack() as stack:
        for host, sink in replicas.items():
            server = grpc.server(ThreadPoolExecutor(4), [sink._grpc_service("traces")])
            server.add_insecure_port(f"{host}:{port}")
            server.start()
            stack.callback(server.stop, None)
        resolve_to(replicas.values())
        mount = 'mount --bind "$0" /etc/hosts && exec "$@"'
        wrapper = "unshare", "--map-root-user", "--mount", "sh", "-c", mount, hosts
        env |= {"HOP_HOSTNAME": "replicas.test", "HOP_PORT": str(port)}
        ports = stack.enter_context(shipped("fleet-balancer", folder, wrapper, **env))
        yield ports, list(replicas.values()), resolve_to


def test_a_sick_replica_that_recovers_causes_no_copies(tmp_path):
    body = plain_spans("GET /", 55)
    with fleet(tmp_path) as (ports, replicas, _):
        replicas[0].fail(times=6)
        send(ports, "grpc", body)
        wait_until(lambda: arrived(*replicas) >= ids(body), 30)
    assert len(replicas[0].refused) == 6
    assert arrived(*replicas) == ids(body)


def test_a_sick_replica_that_leaves_dns_costs_one_copy_and_no_span(tmp_path):
    body = plain_spans("GET /", 55)
    # The resolver and Go's cache of the hosts file take up to 5 s each.
    with fleet(tmp_path, REPLICA_WAIT="15s") as (ports, (sick, *healthy), resolve_to):
        sick.fail()
        send(ports, "grpc", body)
        wait_until(lambda: sick.refused)
        resolve_to(healthy)
        wait_until(lambda: arrived(*healthy) >= ids(body), 60)
    assert max(arrived(*healthy).values()) <= 2


@pytest.fixture(scope="module")
def kafka(tmp_path_factory):
    with Kafka(tmp_path_factory.mktemp("kafka") / "first") as broker:
        yield broker


@contextmanager
def through(kafka, folder, hop, **env):
    env |= {"KAFKA_BROKER": kafka.address}
    with shipped("fleet-kafka-producer", folder, **env) as ports:
        # A topic is made by its first message, and a consumer that came before it looks rarely.
        for signal in GRPC_SERVICES:
            send(ports, "grpc", one(signal, "first"), signal=signal)
        topics = env.get("KAFKA_TOPIC", "otlp_spans"), "otlp_logs", "otlp_metrics"
        data = kafka.log.with_name("data")
        wait_until(lambda: all(any(data.glob(f"{topic}-*")) for topic in topics), 60, "topics")
        with shipped("fleet-kafka-consumer", folder, HOP_URL=hop.url("grpc"), **env):
            wait_until(hop.spans, 60, "the consumer")
            yield ports


def test_kafka_carries_everything_on_a_stock_broker(tmp_path, kafka, hop):
    with through(kafka, tmp_path, hop) as ports:
        assert_carries_signals(ports, hop, GRPC_SERVICES)
        assert_carries_the_largest_requests(ports, hop)
        # One trace, which would be one message.
        body = ExportTraceServiceRequest.FromString(plain_spans("long", 10, 500_000))
        for span in spans_of(body):
            span.trace_id = b"t" * 16
        send(ports, "grpc", body := body.SerializeToString())
        wait_until(lambda: arrived(hop) >= ids(body), interval=0.2)


def test_kafka_carries_the_largest_span_once_its_limits_are_raised(tmp_path, kafka, hop):
    env = {"KAFKA_MAX_BATCH_BYTES": str(LIMIT), "KAFKA_MAX_MESSAGE_BYTES": str(LIMIT + 10_000)}
    # The padding compresses to less than the broker's limit, so that can stay.
    with through(kafka, tmp_path, hop, KAFKA_TOPIC="large", **env) as ports:
        assert_carries_the_largest_requests(ports, hop, spans=1)


def test_a_broker_that_is_away_causes_no_copies_in_the_other_partitions(tmp_path, kafka, hop):
    with (
        Kafka(tmp_path / "second", joins=kafka) as second,
        through(kafka, tmp_path, hop, KAFKA_TOPIC="divided") as ports,
    ):
        assert any((tmp_path / "second/data").glob("divided-*"))
        second.terminate()
        send(ports, "grpc", body := plain_spans("GET /", 55))
        wait_until(lambda: arrived(hop) & ids(body), 30, "the first broker's share")
        # With the exporter's defaults, the first copy comes within 18 s.
        until = time.monotonic() + 18
        wait_until(lambda: max(arrived(hop).values()) > 1 or time.monotonic() > until, 30)
        assert not arrived(hop) >= ids(body)
        second.start()
        wait_until(lambda: arrived(hop) >= ids(body), 90, "the second broker's share")
    assert max(arrived(hop).values()) == 1
