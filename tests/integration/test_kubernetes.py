"""The chart and the sidecar on a real control plane, under the `restricted` Pod Security level."""

import re

import pytest
import yaml

from tests.support.kubernetes import NAMESPACE, control_plane
from tests.support.processes import REPOSITORY, wait_until

CHART = "deploy/helm/spanguard"
# `helm package` of the chart as 0.1.0 released it.
RELEASED = "tests/support/chart-0.1.0.tgz"
UPGRADE = f"helm upgrade spanguard {CHART} --reuse-values"
REPLICAS = ["spanguard-0", "spanguard-1", "spanguard-2"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("cluster")) as running:
        yield running


def rolled_out(cluster, name):
    """Wait until each pod has been admitted from the current template, and return the pods."""

    def pods():
        workload = cluster.get(f"/apis/apps/v1/namespaces/default/statefulsets/{name}")
        status = workload["status"]
        current = {
            pod_name: pod
            for pod_name, pod in cluster.tend().items()
            if pod["metadata"]["labels"]["controller-revision-hash"] == status.get("updateRevision")
        }
        seen = status.get("observedGeneration") == workload["metadata"]["generation"]
        return seen and len(current) == workload["spec"]["replicas"] and current

    try:
        return wait_until(pods, 30, f"the pods of {name}", 0.1)
    except TimeoutError as error:
        error.add_note(cluster.shell("kubectl get events --field-selector type=Warning"))
        raise


def claims(cluster):
    """Each of the chart's volume claims, as its id and its size."""
    return {
        claim["metadata"]["uid"]: claim["spec"]["resources"]["requests"]["storage"]
        for claim in cluster.get(f"{NAMESPACE}/persistentvolumeclaims")["items"]
        if claim["metadata"]["name"].startswith("data-spanguard-")
    }


def disk_limit(cluster):
    settings = cluster.get(f"{NAMESPACE}/configmaps/spanguard")["data"]["spanguard.yaml"]
    return yaml.safe_load(settings)["disk_limit"]


def readiness(cluster):
    """The headless Service's endpoints. DNS answers with the ready ones; Prometheus scrapes all."""
    slices = cluster.get("/apis/discovery.k8s.io/v1/namespaces/default/endpointslices")["items"]
    ready = {
        endpoint["targetRef"]["name"]: endpoint["conditions"]["ready"]
        for part in slices
        if part["metadata"]["labels"]["kubernetes.io/service-name"] == "spanguard-headless"
        for endpoint in part["endpoints"] or ()
    }
    return [ready.get(name) for name in REPLICAS]


def test_the_namespace_refuses_a_pod_that_is_not_restricted(cluster):
    with pytest.raises(RuntimeError, match='violates PodSecurity "restricted'):
        cluster.shell("kubectl run plain --image=none")


def test_the_sidecar_is_admitted(cluster):
    cluster.shell("kubectl apply -f deploy/kubernetes/sidecar.yaml")
    assert list(rolled_out(cluster, "collector")) == ["collector-0"]


def test_a_release_is_upgraded_made_a_fleet_and_given_larger_volumes(cluster):
    cluster.shell(f"helm install spanguard {RELEASED} --set settings.forward=http://backend:4317")
    before = rolled_out(cluster, "spanguard")
    first = claims(cluster)
    cluster.shell(UPGRADE)
    assert rolled_out(cluster, "spanguard").keys() == before.keys() == {"spanguard-0"}
    assert claims(cluster) == first

    cluster.shell(f"{UPGRADE} -f {CHART}/values-fleet.yaml")
    assert sorted(rolled_out(cluster, "spanguard")) == REPLICAS
    wait_until(lambda: readiness(cluster) == [True, True, True])
    cluster.tend(unready=["spanguard-1"])
    wait_until(lambda: readiness(cluster) == [True, False, True])

    with pytest.raises(RuntimeError, match=r"runbooks\.md"):
        cluster.shell(f"{UPGRADE} --set persistence.size=8Gi,settings.disk_limit=6GiB")
    assert disk_limit(cluster) == "2GiB"

    small, pods = claims(cluster), rolled_out(cluster, "spanguard")
    runbook = (REPOSITORY / "docs/runbooks.md").read_text().partition("## SpanguardDiskFilling")[2]
    cluster.shell(re.search(r"```sh\n(.*?)```", runbook, re.DOTALL)[1])
    # Until a node ends the first of them, all of the old pods are still there.
    there = {pod["metadata"]["uid"] for pod in cluster.get(f"{NAMESPACE}/pods")["items"]}
    old = {pod["metadata"]["uid"] for pod in pods.values()}
    assert old <= there
    assert old.isdisjoint(
        pod["metadata"]["uid"] for pod in rolled_out(cluster, "spanguard").values()
    )
    assert claims(cluster) == dict.fromkeys(small, "8Gi")
    assert (len(small), disk_limit(cluster)) == (3, "6GiB")

    consumer = "--set-file collector.config=deploy/collector/fleet-kafka-consumer.yaml"
    cluster.shell(f"{UPGRADE} -f {CHART}/values-fleet-kafka.yaml {consumer}")
    pods = rolled_out(cluster, "spanguard").values()
    assert [len(pod["spec"]["containers"]) for pod in pods] == [2, 2, 2]
