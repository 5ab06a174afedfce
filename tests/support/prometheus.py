"""Real Prometheus and Alertmanager on the shipped files, and a webhook for what they send."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Self

import httpx
import yaml

from tests.support.processes import LOOPBACK, REPOSITORY, Hop, Process, free_port, http
from tests.support.tools import installed

DEPLOY = REPOSITORY / "deploy"
RULES = DEPLOY / "prometheus/rules.yaml"
ALERTMANAGER = DEPLOY / "alertmanager/alertmanager.yaml"


def read(path: Path) -> dict:
    return yaml.safe_load(path.read_text())


def write(path: Path, content: dict) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(yaml.safe_dump(content, sort_keys=False))
    return path


def alerts(rules: dict) -> dict[str, dict]:
    return {r["alert"]: r for group in rules["groups"] for r in group["rules"] if "alert" in r}


class _Server(Process):
    def __init__(self, directory: Path, program: Path, config: dict, *flags: str) -> None:
        self.address = f"{LOOPBACK}:{free_port()}"
        self.url = f"http://{self.address}"
        command = [
            program,
            f"--config.file={write(directory / 'config.yaml', config)}",
            f"--web.listen-address={self.address}",
            *flags,
        ]
        super().__init__(command, directory / "log", ready=self._is_ready)

    def _is_ready(self) -> bool:
        try:
            return http.get(f"{self.url}/-/ready").is_success
        except httpx.TransportError:
            return False


class Alertmanager(_Server):
    """The shipped routes with shorter waits. Each receiver posts to `webhook`."""

    def __init__(self, directory: Path, webhook: "Webhook", teams=()) -> None:
        config = read(ALERTMANAGER)
        (page,) = (route for route in config["route"]["routes"] if route["receiver"] == "page")
        page["routes"] = [{"receiver": team, "matchers": [f'team="{team}"']} for team in teams]
        config["receivers"] += [{"name": team} for team in teams]
        for route in config["route"]["routes"]:
            route |= {"group_wait": "1s", "group_interval": "1s"}
        for receiver in config["receivers"]:
            receiver["webhook_configs"] = [{"url": webhook.url}]
        program = installed("alertmanager", "prometheus-alertmanager")
        flags = "--cluster.listen-address=", f"--storage.path={directory / 'data'}"
        super().__init__(directory, program, config, *flags)


class Prometheus(_Server):
    """The shipped configuration and rules, with only intervals and `for` shortened."""

    def __init__(
        self, directory: Path, *hops: Hop, alertmanager: Alertmanager | None = None
    ) -> None:
        rules = read(RULES)
        for group in rules["groups"]:
            group.pop("interval", None)
        for alert in alerts(rules).values():
            if "for" in alert:
                alert["for"] = "3s"
        write(directory / RULES.name, rules)
        config = read(RULES.with_name("prometheus.yaml"))
        config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
        targets = [f"{LOOPBACK}:{hop.admin_port}" for hop in hops]
        config["scrape_configs"][0]["static_configs"] = [{"targets": targets}]
        receivers = [alertmanager.address] if alertmanager else []
        config["alerting"]["alertmanagers"][0]["static_configs"] = [{"targets": receivers}]
        flags = f"--storage.tsdb.path={directory / 'data'}", "--rules.alert.resend-delay=1s"
        super().__init__(directory, installed("prometheus"), config, *flags)

    def api(self, path: str, **params: str):
        answer = http.get(f"{self.url}/api/v1/{path}", params=params).json()
        if answer["status"] != "success":
            raise ValueError(f"{params}: {answer['error']}")
        return answer["data"]

    def query(self, expression: str) -> list[dict]:
        return self.api("query", query=expression)["result"]

    def rule_errors(self) -> list[str]:
        rules = (rule for group in self.api("rules")["groups"] for rule in group["rules"])
        return [f"{rule['name']}: {rule['lastError']}" for rule in rules if rule.get("lastError")]


class Webhook:
    """Keeps Alertmanager's notifications."""

    def __init__(self) -> None:
        self.notifications: list[dict] = []
        keep = self.notifications.append

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self) -> None:
                keep(json.loads(self.rfile.read(int(self.headers["content-length"]))))
                self.send_response(200)
                self.end_headers()

        self._server = HTTPServer((LOOPBACK, 0), Handler)
        self.url = f"http://{LOOPBACK}:{self._server.server_port}/"

    def __enter__(self) -> Self:
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *error: object) -> None:
        self._server.shutdown()
        self._server.server_close()

    def alerts(self, status: str) -> list[tuple[str, dict]]:
        """Each alert with the receiver that it was routed to."""
        sent = (
            (note["receiver"], alert) for note in self.notifications for alert in note["alerts"]
        )
        return [(receiver, alert) for receiver, alert in sent if alert["status"] == status]
