"""The image, the Compose file, the chart and the sidecar, as far as they run without Docker."""

import json
import os
import re
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import psutil
import pytest
import yaml

from spanguard import __version__
from spanguard.settings.load import load
from spanguard.settings.units import Size
from tests.support.collector import MANIFEST
from tests.support.processes import (
    LOOPBACK,
    REPOSITORY,
    Hop,
    Process,
    free_port,
    http,
    is_listening,
)
from tests.support.prometheus import DEPLOY, RULES, alerts, read, write
from tests.support.shapes import one_call, request, trace
from tests.support.sink import PROTOBUF
from tests.support.tools import conda_tool, installed, run

CHART = DEPLOY / "helm/spanguard"
FORWARD = {"settings": {"forward": "http://backend:4317"}}
OPERATOR = {"serviceMonitor": {"enabled": True}, "prometheusRule": {"enabled": True}}


def rendered(folder, values, chart=CHART):
    """The chart's objects, by kind and name."""
    file = write(folder / "values.yaml", values)
    text = run(conda_tool("helm"), "template", "spanguard", chart, "--values", file)
    return {(o["kind"], o["metadata"]["name"]): o for o in yaml.safe_load_all(text) if o}


def observing(**settings):
    return {"settings": {"mode": "observe", **settings}}


def variables(container):
    return {entry["name"]: entry.get("value", "secret") for entry in container["env"] or ()}


def sidecar_pod():
    _, workload = yaml.safe_load_all((DEPLOY / "kubernetes/sidecar.yaml").read_text())
    return workload["spec"]["template"]["spec"]


def collector_version():
    return read(MANIFEST)["receivers"][0]["gomod"].rpartition(" v")[2]


def test_compose_is_pinned_private_and_names_files_and_settings_that_exist():
    command = conda_tool("docker-compose"), "--file", REPOSITORY / "docker-compose.yml"
    services = json.loads(run(*command, "config", "--format", "json"))["services"]
    assert services.keys() == {
        *("agents", "collector", "spanguard", "jaeger", "prometheus", "alertmanager", "grafana")
    }
    for service in services.values():
        assert "build" in service or service["image"].rpartition(":")[2].count(".") == 2
        assert all(port["host_ip"] == LOOPBACK for port in service.get("ports", ()))
        mounts = [v["source"] for v in service.get("volumes", ()) if v["type"] == "bind"]
        assert all(Path(source).exists() for source in mounts)
    assert services["collector"]["image"].endswith(f":{collector_version()}")
    assert load({}, services["spanguard"]["environment"]).admin_token


def test_the_chart_passes_lint(tmp_path):
    values = write(tmp_path / "values.yaml", FORWARD | OPERATOR)
    assert "0 chart(s) failed" in run(conda_tool("helm"), "lint", "--strict", CHART, "-f", values)
    assert read(CHART / "Chart.yaml")["appVersion"] == __version__


def test_the_charts_defaults_leave_room_for_the_hops_limits(tmp_path):
    token = {"name": "mine", "key": "token"}
    objects = rendered(tmp_path, FORWARD | {"secrets": {"admin_token": token}})
    assert {kind for kind, _ in objects} == {"ConfigMap", "Service", "StatefulSet"}
    config = tmp_path / "spanguard.yaml"
    config.write_text(objects["ConfigMap", "spanguard"]["data"][config.name])
    spec = objects["StatefulSet", "spanguard"]["spec"]
    pod = spec["template"]["spec"]
    (container,) = pod["containers"]
    settings = load({"config": str(config)}, variables(container))

    assert (spec["replicas"], pod["enableServiceLinks"]) == (1, False)
    assert objects["Service", spec["serviceName"]]["spec"]["clusterIP"] == "None"
    assert container["env"] == [
        {"name": "SPANGUARD_ADMIN_TOKEN", "valueFrom": {"secretKeyRef": token}}
    ]
    volume = spec["volumeClaimTemplates"][0]["spec"]["resources"]["requests"]["storage"]
    assert settings.disk_limit < Size.parse(f"{volume}B")
    assert settings.memory_limit < Size.parse(container["resources"]["limits"]["memory"] + "B")
    delay = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert delay + settings.drain_timeout < pod["terminationGracePeriodSeconds"]


def test_several_replicas_are_offered_no_service_that_would_split_a_trace(tmp_path):
    fleet = {"replicas": 3, "secrets": {"store": {"name": "mine", "key": "store"}}}
    ports = rendered(tmp_path, FORWARD | fleet)["Service", "spanguard"]["spec"]["ports"]
    assert [port["name"] for port in ports] == ["admin"]


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({}, "settings.forward"),
        (FORWARD | {"replica": 2}, "replica"),
        ({"settings": {"mode": "observe", "admin_token": "in the open"}}, "admin_token"),
        (FORWARD | {"prometheusRule": {"objective": 99.9}}, "objective"),
        (observing(memory_limit="1GiB"), r"memory_limit \(1GiB\) must be below"),
        (observing(memory_limit="0.7 gb"), "resources.limits.memory"),
        (observing(memory_limit=700_000_000), "resources.limits.memory"),
        (observing(memory_limit=None) | {"resources": {"limits": {"memory": "5e8"}}}, "512MiB"),
        (FORWARD | {"extraEnv": [{"name": "SPANGUARD_MEMORY_LIMIT", "value": "2G"}]}, "2G"),
        (observing(disk_limit="4GiB"), "persistence.size"),
        (FORWARD | {"persistence": {"size": "2G"}}, "disk_limit"),
    ],
)
def test_the_chart_names_a_wrong_value(tmp_path, values, named):
    with pytest.raises(RuntimeError, match=named):
        rendered(tmp_path, values)


@pytest.mark.parametrize("limits", [{"memory": "1.1G"}, {"memory": 2**31}, None])
def test_the_chart_takes_a_memory_limit_that_fits(tmp_path, limits):
    values = observing(memory_limit="1GiB") | {"resources": {"limits": limits}}
    assert "1GiB" in rendered(tmp_path, values)["ConfigMap", "spanguard"]["data"]["spanguard.yaml"]


def test_only_readiness_asks_readyz_which_fails_on_a_full_disk(tmp_path):
    chart = rendered(tmp_path, FORWARD)["StatefulSet", "spanguard"]["spec"]["template"]["spec"]
    for hop in chart["containers"][0], sidecar_pod()["initContainers"][0]:
        paths = {name: hop[name]["httpGet"]["path"] for name in hop if name.endswith("Probe")}
        assert paths.pop("readinessProbe", "/readyz") == "/readyz"
        assert paths == {"startupProbe": "/healthz", "livenessProbe": "/healthz"}


def test_listeners_in_containers_name_no_host_so_that_they_take_ipv6():
    image = dict(re.findall(r"(\w+_LISTEN)=(\S+)", (REPOSITORY / "Dockerfile").read_text()))
    assert list(image.values()) == [":4317", ":4318", ":9464"]
    compose = read(REPOSITORY / "docker-compose.yml")["services"]["collector"]["environment"]
    for collector in compose, variables(sidecar_pod()["containers"][0]):
        listeners = [collector[f"COLLECTOR_{name}_LISTEN"] for name in ("GRPC", "HTTP")]
        assert listeners == [":4317", ":4318"]


@pytest.mark.parametrize("host", ["", "[::1]"])
def test_the_health_check_finds_the_admin_listener(tmp_path, host):
    port = free_port()
    env = {"SPANGUARD_ADMIN_LISTEN": f"{host}:{port}"}
    check = sys.executable, DEPLOY / "healthcheck.py"
    with pytest.raises(RuntimeError, match="ConnectionRefusedError"):
        run(*check, env=env)
    command = [*Hop(tmp_path).command, "--admin-listen", f"{host}:{port}"]
    with Process(command, tmp_path / "log") as hop:
        hop.wait_until(lambda: subprocess.run(check, env=env, capture_output=True).returncode == 0)


def test_the_packaged_chart_holds_the_rules_file_and_scrapes_each_replica_once(tmp_path):
    run(conda_tool("helm"), "package", CHART, "--destination", tmp_path)
    objects = rendered(tmp_path, FORWARD | OPERATOR, next(tmp_path.glob("*.tgz")))
    assert objects["PrometheusRule", "spanguard"]["spec"] == read(RULES)
    wanted = objects["ServiceMonitor", "spanguard"]["spec"]["selector"]["matchLabels"].items()
    services = (o["metadata"] for (kind, _), o in objects.items() if kind == "Service")
    assert [s["name"] for s in services if wanted <= s["labels"].items()] == ["spanguard-headless"]


def test_the_charts_values_reach_the_rules(tmp_path):
    own = {
        "enabled": True,
        "objective": 0.9995,
        "minimumMissingCalls": 12,
        "runbookUrl": "https://wiki.example.com/runbooks",
        "pageUrl": "https://spanguard.example.com/",
    }
    objects = rendered(tmp_path, FORWARD | {"prometheusRule": own})
    rules = objects["PrometheusRule", "spanguard"]["spec"]
    run(installed("promtool"), "check", "rules", write(tmp_path / "rules.yaml", rules))
    assert [r["expr"] for r in rules["groups"][0]["rules"][:2]] == ["vector(0.9995)", "vector(12)"]
    for name, alert in alerts(rules).items():
        notes = alert["annotations"]
        assert notes["runbook_url"] == f"{own['runbookUrl']}#{name.lower()}"
        assert "findings_url" not in notes or notes["findings_url"].startswith(own["pageUrl"] + "#")


def test_the_charts_rules_carry_its_owner_label(tmp_path):
    settings = FORWARD["settings"] | {"owner_attributes": "cost.center"}
    objects = rendered(tmp_path, {"settings": settings, "prometheusRule": {"enabled": True}})
    rules = write(tmp_path / "rules.yaml", objects["PrometheusRule", "spanguard"]["spec"])
    run(installed("promtool"), "check", "rules", rules)
    assert "team" not in rules.read_text()


def test_the_sidecar_leaves_the_collector_its_ports():
    pod = sidecar_pod()
    (hop,), (collector,) = pod["initContainers"], pod["containers"]
    settings = load({}, variables(hop))
    taken = {port["containerPort"] for port in collector["ports"]} | {8888, 13133}
    ours = {settings.grpc_listen.port, settings.http_listen.port, settings.admin_listen.port}
    assert (len(ours), ours & taken) == (3, set())
    assert variables(collector)["HOP_URL"] == f"http://{settings.grpc_listen}"
    assert hop["image"] == f"spanguard:{__version__}"
    assert collector["image"].endswith(f":{collector_version()}")


@pytest.fixture
def container():
    """A container of the built image, and the image's configuration."""
    name = f"spanguard-test-{uuid.uuid4().hex[:8]}"
    base = f"BASE={os.environ['IMAGE_BASE']}"
    run("buildah", "build", "--format", "docker", "--build-arg", base, "--tag", name, REPOSITORY)
    try:
        run("buildah", "from", "--pull-never", "--name", name, name)
        yield name, json.loads(run("buildah", "inspect", name))["Docker"]["config"]
    finally:
        run("buildah", "rmi", "--force", name)


@pytest.mark.skipif(not os.environ.get("IMAGE_BASE"), reason="takes minutes: make test-image")
def test_the_image_serves_as_a_plain_user(tmp_path, sink, container):
    name, image = container
    intake, admin = free_port(), free_port()
    # The container shares this machine's network, so its listeners are moved to loopback.
    settings = {
        "GRPC_LISTEN": f"{LOOPBACK}:{free_port()}",
        "HTTP_LISTEN": f"{LOOPBACK}:{intake}",
        "ADMIN_LISTEN": f"{LOOPBACK}:{admin}",
        "FORWARD": sink.url("http/protobuf"),
    }
    options = [f"--env=SPANGUARD_{key}={value}" for key, value in settings.items()]
    inside = "buildah", "run", "--network=host", *options, name, "--"
    check = *inside, *image["Healthcheck"]["Test"][1:]
    assert run(*inside, "python", "-c", "import os, psycopg; print(os.getuid())") == "10001\n"
    with pytest.raises(RuntimeError, match="ConnectionRefusedError"):
        run(*check)

    command = *inside, *image["Entrypoint"], *image["Cmd"]
    with Process(command, tmp_path / "log", ready=lambda: is_listening(intake)) as buildah:
        url = f"http://{LOOPBACK}:{admin}"
        buildah.wait_until(lambda: is_listening(admin) and http.get(f"{url}/readyz").is_success)
        run(*check)
        assert "<html" in http.get(url).raise_for_status().text
        body, headers = request(trace(one_call())), {"content-type": PROTOBUF}
        http.post(f"http://{LOOPBACK}:{intake}/v1/traces", content=body, headers=headers)
        buildah.wait_until(lambda: len(sink.spans()) == 4)
        # buildah passes on no signal.
        hop = psutil.Process(buildah.pid).children(recursive=True)[-1]
        hop.send_signal(signal.SIGTERM)
        hop.wait(30)
    assert buildah.terminate() in (0, -signal.SIGTERM)
