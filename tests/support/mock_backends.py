"""Backends that the tests cannot run, written from their API docs, on loopback."""

import gzip
import json
import ssl
import threading
from base64 import b64decode
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from google.protobuf.json_format import MessageToDict
from opentelemetry.proto.trace.v1.trace_pb2 import TracesData

from tests.support.processes import LOOPBACK
from tests.support.shapes import Sent, request

# A status, a body and headers.
Answer = tuple[int, object, dict[str, str]]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        mock, url = self.server, urlsplit(self.path)
        mock.requests.append((url.path, self.headers))
        query = {name: ",".join(values) for name, values in parse_qs(url.query).items()}
        if mock.scripted:
            status, body, headers = mock.scripted.pop(0)
        elif url.path.endswith(mock.failing):
            status, body, headers = 500, "damaged block", {}
        else:
            body, headers = mock.answer(url.path, query), {}
            status, body = (404, "404 page not found") if body is None else (200, body)
        content = gzip.compress((body if isinstance(body, str) else json.dumps(body)).encode(), 1)
        self.send_response(status)
        for name, value in (headers | {"content-encoding": "gzip"}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def do_CONNECT(self) -> None:
        self.server.requests.append((self.path, self.headers))
        self.send_error(403)

    def log_message(self, *arguments: object) -> None:
        pass


class Mock(ThreadingHTTPServer):
    """`old` leaves out the newer of a backend's two APIs. `scripted` answers go first."""

    kind: str
    # The ends of the paths that answer 500.
    failing: tuple[str, ...] = ()

    def __init__(self, traces: list[list[Sent]], old=False, tls: ssl.SSLContext | None = None):
        super().__init__((LOOPBACK, 0), _Handler)
        self.socket = tls.wrap_socket(self.socket, server_side=True) if tls else self.socket
        self.url = f"http{'s' if tls else ''}://{LOOPBACK}:{self.server_port}"
        self.traces = {spans[0].span.trace_id.hex(): spans for spans in traces}
        self.old = old
        self.requests: list = []
        self.scripted: list[Answer] = []
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def __exit__(self, *error: object) -> None:
        self.shutdown()
        self.server_close()

    def matching(self, start: int, end: int, wanted=lambda service: True) -> list[str]:
        """In the order of their ids, which is no order in time."""
        return [
            name
            for name, spans in sorted(self.traces.items())
            if any(start <= _start([s]) <= end and wanted(s.shape.service) for s in spans)
        ]

    def otlp(self, *names: str) -> list[dict]:
        """With ids in base64."""
        spans = [sent for name in names for sent in self.traces.get(name, ())]
        return MessageToDict(TracesData.FromString(request(spans))).get("resourceSpans", [])


def _start(spans: list[Sent]) -> int:
    return min(sent.span.start_time_unix_nano for sent in spans)


def _iso(time: int) -> str:
    return datetime.fromtimestamp(time / 1e9, UTC).isoformat(timespec="milliseconds")


def _time(written: str) -> int:
    return round(datetime.fromisoformat(written).timestamp() * 1e6) * 1000


class Tempo(Mock):
    kind = "tempo"
    partial: tuple[str, ...] = ()

    def answer(self, path, query):
        route, _, name = path.rpartition("/")
        name = name.zfill(32)
        if path == "/api/echo":
            return "echo"
        if path == "/api/search":
            start, end = (int(query[edge]) * 10**9 for edge in ("start", "end"))
            assert 0 < end - start <= 168 * 3600 * 10**9
            q = query["q"]
            names = self.matching(start, end, lambda s: q == "{}" or f'name = "{s}"' in q)
            found = [
                {"traceID": name.lstrip("0"), "startTimeUnixNano": str(_start(self.traces[name]))}
                for name in names[: int(query["limit"])]
            ]
            return {"metrics": {}} | ({"traces": found} if found else {})
        if route == "/api/v2/traces" and not self.old:
            trace = {"resourceSpans": self.otlp(name)} if name in self.traces else {}
            return {"trace": trace} | ({"status": "PARTIAL"} if name in self.partial else {})
        if route == "/api/traces" and name in self.traces:
            return {"batches": self.otlp(name)}
        return None


class JaegerV3(Mock):
    """A release whose web page answers every path that is not in API v3."""

    kind = "jaeger"

    def answer(self, path, query):
        if path == "/api/v3/services":
            return {"services": sorted({s.shape.service for t in self.traces.values() for s in t})}
        if path == "/api/v3/traces":
            start, end = _time(query["query.startTimeMin"]), _time(query["query.startTimeMax"])
            names = self.matching(start, end, query["query.serviceName"].__eq__)
            groups = self.otlp(*names[: int(query["query.searchDepth"])])
        elif path.startswith("/api/v3/traces/"):
            groups = self.otlp(path.rpartition("/")[2])
        else:
            return "<!doctype html>"
        for span in (
            s for group in groups for scope in group["scopeSpans"] for s in scope["spans"]
        ):
            for holder in span, *span.get("links", ()):
                holder |= {k: b64decode(v).hex() for k, v in holder.items() if k.endswith("Id")}
        return {"result": {"resourceSpans": groups}} if groups else None


class Langfuse(Mock):
    """Its pages are short, as the API allows. A span's service stands for its environment."""

    kind = "langfuse"
    PAGE = 70

    def answer(self, path, query):
        def wanted(environment: str) -> bool:
            return environment in query.get("environment", environment).split(",")

        start = _time(query.get("fromStartTime") or query.get("fromTimestamp") or _iso(0))
        end = _time(query.get("toStartTime") or query.get("toTimestamp") or _iso(2**62))
        names = self.matching(start, end, wanted)
        size = min(int(query.get("limit", 50)), self.PAGE)
        route, _, name = path.rpartition("/")
        if path == "/api/public/v2/observations" and not self.old:
            names = json.loads(query["filter"])[0]["value"] if "filter" in query else names
            spans = [s for n in names for s in self.traces.get(n, ()) if _start([s]) >= start]
            spans.sort(key=lambda sent: -_start([sent]))
            at = int(query.get("cursor", 0))
            meta = {"cursor": str(at + size)} if spans[at + size :] else {}
            return {"data": list(map(_observation, spans[at : at + size])), "meta": meta}
        if path == "/api/public/traces" and self.old:
            rows = [{"id": n, "timestamp": _iso(_start(self.traces[n]))} for n in names]
            rows.sort(key=lambda row: row["timestamp"], reverse=True)
            at = (int(query.get("page", 1)) - 1) * size
            return {"data": rows[at : at + size], "meta": {"totalPages": -(-len(rows) // size)}}
        if route == "/api/public/traces" and self.old and name in self.traces:
            return {"id": name, "observations": list(map(_observation, self.traces[name]))}
        return None


def _observation(sent: Sent) -> dict:
    span, attributes = sent.span, dict(sent.shape.attributes)
    kinds = {"chat": "GENERATION", "execute_tool": "TOOL", "invoke_agent": "AGENT"}
    return {
        "id": span.span_id.hex(),
        "traceId": span.trace_id.hex(),
        "parentObservationId": span.parent_span_id.hex() or None,
        "type": kinds.get(attributes.get("gen_ai.operation.name"), "SPAN"),
        "name": span.name,
        "startTime": _iso(span.start_time_unix_nano),
        "endTime": _iso(span.end_time_unix_nano),
        "input": attributes.pop("gen_ai.input.messages", None),
        "output": attributes.pop("gen_ai.output.messages", None),
        "metadata": {
            "attributes": attributes,
            "resourceAttributes": {"service.name": sent.shape.service},
        },
    }
