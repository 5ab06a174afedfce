"""The Python and Node SDKs' exporters, over every transport that they offer."""

import json

import grpc
import pytest
from opentelemetry.exporter.otlp.proto import http
from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc_exporter
from opentelemetry.exporter.otlp.proto.http import trace_exporter as http_exporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from spanguard.dialects.parsing.values import plain
from tests.support.node import node
from tests.support.processes import Hop
from tests.support.senders import TRANSPORTS
from tests.support.sink import Sink

ATTRIBUTES = {"text": "né 😀", "whole": 2**53 - 1, "part": 0.5, "yes": True, "list": ["a", "b"]}


@pytest.fixture(scope="module")
def sink():
    with Sink() as running:
        yield running


@pytest.fixture(scope="module")
def hop(tmp_path_factory, sink):
    flags = ("--forward", sink.url("http/protobuf"), "--settle", "100ms")
    with Hop(tmp_path_factory.mktemp("hop"), *flags) as running:
        yield running


def assert_delivered(hop, sink, name, span_ids):
    def named():
        return [span for span in sink.spans() if span.name == name]

    hop.wait_until(lambda: len(named()) >= len(span_ids), what=name)
    assert sorted(span.span_id.hex() for span in named()) == sorted(span_ids)
    for span in named():
        assert {item.key: plain(item.value) for item in span.attributes} == ATTRIBUTES


@pytest.mark.parametrize("compression", ["NoCompression", "Gzip", "Deflate"])
@pytest.mark.parametrize("transport", TRANSPORTS)
def test_python(hop, sink, transport, compression):
    url, name = hop.url(transport), f"python {transport} {compression}"
    if transport == "grpc":
        exporter = grpc_exporter.OTLPSpanExporter(url, compression=grpc.Compression[compression])
    else:
        encoding = http.Compression[compression]
        exporter = http_exporter.OTLPSpanExporter(f"{url}/v1/traces", compression=encoding)
    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(exporter))
    with provider.get_tracer("test").start_as_current_span(name, attributes=ATTRIBUTES) as span:
        span_id = f"{span.get_span_context().span_id:016x}"
    provider.shutdown()
    assert_delivered(hop, sink, name, [span_id])


@pytest.mark.parametrize("compression", ["none", "gzip"])
@pytest.mark.parametrize("transport", [*TRANSPORTS, "http/json"])
def test_node(hop, sink, transport, compression):
    url = hop.url(transport) + ("" if transport == "grpc" else "/v1/traces")
    name = f"node {transport} {compression}"
    printed = node("export.js", transport, url, compression, name)
    assert_delivered(hop, sink, name, json.loads(printed))
