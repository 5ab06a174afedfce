"""Real trace backends on loopback, with nothing that phones home."""

from contextlib import suppress
from pathlib import Path

import httpx

from tests.support.environments import interpreter
from tests.support.processes import LOOPBACK, REPOSITORY, OtlpPorts, Process, free_port, http
from tests.support.tools import conda_tool


def _answers(url: str) -> bool:
    with suppress(httpx.TransportError):
        return http.get(url).status_code == 200
    return False


class Phoenix(Process, OtlpPorts):
    def __init__(self, directory: Path) -> None:
        OtlpPorts.__init__(self)
        settings = {
            "HOST": LOOPBACK,
            "PORT": str(self.http_port),
            "GRPC_PORT": str(self.grpc_port),
            "WORKING_DIR": str(directory / "phoenix"),
            "TELEMETRY_ENABLED": "false",
            "ALLOW_EXTERNAL_RESOURCES": "false",
            "DISABLE_AGENT_ASSISTANT": "true",
        }
        program = interpreter(REPOSITORY / "tests/backends/phoenix.txt").with_name("phoenix")
        Process.__init__(
            self,
            [program, "serve"],
            directory / "phoenix.log",
            ready=lambda: _answers(f"{self.url('http')}/healthz"),
            env={f"PHOENIX_{name}": value for name, value in settings.items()},
        )

    def start(self, timeout: float = 300):
        return super().start(timeout)

    def spans(self, project: str) -> list[dict]:
        answer = http.get(f"{self.url('http')}/v1/projects/{project}/spans", params={"limit": 1000})
        return [] if answer.status_code == 404 else answer.raise_for_status().json()["data"]


class Jaeger(Process):
    """conda-forge's build predates Jaeger's OTLP receiver, so spans enter in Zipkin's format."""

    def __init__(self, directory: Path) -> None:
        listeners = (
            *("admin.http.", "collector.grpc-server.", "collector.http-server.", "http-server."),
            *("collector.zipkin.", "query.grpc-server.", "query.http-server."),
            *(f"processor.{name}.server-" for name in ("jaeger-binary", "jaeger-compact")),
            "processor.zipkin-compact.server-",
        )
        addresses = {name: f"{LOOPBACK}:{free_port()}" for name in listeners}
        self.url = f"http://{addresses['query.http-server.']}"
        self.zipkin_url = f"http://{addresses['collector.zipkin.']}/api/v2/spans"
        flags = [f"--{name}host-port={address}" for name, address in addresses.items()]
        flags.append(f"--reporter.grpc.host-port={addresses['collector.grpc-server.']}")
        super().__init__(
            [conda_tool("jaeger-all-in-one"), *flags],
            directory / "jaeger.log",
            ready=lambda: _answers(f"{self.url}/api/services"),
            env={"JAEGER_DISABLED": "true"},
        )

    def spans(self, trace_id: bytes) -> list[dict]:
        found = http.get(f"{self.url}/api/traces/{trace_id.hex()}").json()["data"]
        return found[0]["spans"] if found else []
