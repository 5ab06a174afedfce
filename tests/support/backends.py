"""Real trace backends on loopback, with nothing that phones home."""

from contextlib import suppress
from pathlib import Path

import httpx
from platformdirs import user_cache_path

from tests.support.environments import interpreter
from tests.support.processes import LOOPBACK, REPOSITORY, OtlpPorts, Process, free_port, http
from tests.support.tools import conda_tool, installed, run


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


class Zipkin(Process):
    VERSION = "3.5.1"

    def __init__(self, directory: Path) -> None:
        jar = user_cache_path("spanguard-tests") / f"zipkin-server-{self.VERSION}-slim.jar"
        if not jar.exists():
            artifact = f"-Dartifact=io.zipkin:zipkin-server:{self.VERSION}:jar:slim"
            goal = "dependency:copy", artifact, f"-DoutputDirectory={jar.parent}"
            run(installed("mvn"), "--quiet", "--batch-mode", *goal, cwd=directory)
        port = free_port()
        self.url = f"http://{LOOPBACK}:{port}"
        self.zipkin_url = f"{self.url}/api/v2/spans"
        listener = {"ip": LOOPBACK, "port": port, "protocols[0]": "http"}
        flags = [f"--armeria.ports[0].{name}={value}" for name, value in listener.items()]
        super().__init__(
            [installed("java"), "-Xmx1g", "-XX:TieredStopAtLevel=1", "-jar", jar, *flags],
            directory / "zipkin.log",
            ready=lambda: _answers(f"{self.url}/health"),
        )

    def start(self, timeout: float = 120):
        return super().start(timeout)


class Mlflow(Process):
    def __init__(self, directory: Path) -> None:
        port = free_port()
        self.http_address = f"{LOOPBACK}:{port}"
        self.url = f"http://{self.http_address}"
        program = interpreter(REPOSITORY / "tests/backends/mlflow.txt").with_name("mlflow")
        command = [
            *(program, "server", "--host", LOOPBACK, "--port", str(port), "--workers", "1"),
            *("--backend-store-uri", f"sqlite:///{directory}/mlflow.db"),
            *("--artifacts-destination", directory / "artifacts"),
        ]
        env = {
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "DO_NOT_TRACK": "1",
            # Otherwise it downloads models' prices.
            "MLFLOW_MODEL_CATALOG_URI": "",
            "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        }
        log = directory / "mlflow.log"
        super().__init__(command, log, ready=lambda: _answers(f"{self.url}/health"), env=env)

    def start(self, timeout: float = 300):
        return super().start(timeout)

    def terminate(self, timeout: float = 30) -> int:
        """Its launcher does not pass a signal on to the server."""
        return self.kill()

    def experiment(self, name: str) -> str:
        made = http.post(f"{self.url}/api/2.0/mlflow/experiments/create", json={"name": name})
        return made.raise_for_status().json()["experiment_id"]
