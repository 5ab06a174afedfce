"""The chart with the fleet's values, rendered by Helm."""

import pytest

from spanguard.detector.fleet.member import ANSWER_TIMEOUT
from spanguard.settings.load import load
from tests.integration.test_deploy import CHART, FORWARD, collector_version, rendered
from tests.support.prometheus import DEPLOY, read

FLEET = read(CHART / "values-fleet.yaml") | FORWARD


def test_a_fleet_has_volumes_a_budget_and_time_to_drain(tmp_path):
    objects = rendered(tmp_path, FLEET)
    spec, budget = (objects[k, "spanguard"]["spec"] for k in ("StatefulSet", "PodDisruptionBudget"))
    assert budget == {"maxUnavailable": 1, "selector": spec["selector"]}
    assert (spec["replicas"], len(spec["volumeClaimTemplates"])) == (3, 1)
    pod = spec["template"]["spec"]
    (hop,) = pod["containers"]
    assert [variable["name"] for variable in hop["env"]] == ["SPANGUARD_STORE"]
    settings = load(read(CHART / "values.yaml")["settings"], {})
    delay = int(hop["lifecycle"]["preStop"]["exec"]["command"][1])
    assert settings.grace + ANSWER_TIMEOUT < delay
    assert delay + settings.drain_timeout + 15 < pod["terminationGracePeriodSeconds"]
    assert spec["serviceName"] in (DEPLOY / "collector/fleet-balancer.yaml").read_text()


def test_the_kafka_values_put_the_shipped_consumer_beside_each_replica(tmp_path):
    config = (DEPLOY / "collector/fleet-kafka-consumer.yaml").read_text()
    values = FLEET | read(CHART / "values-fleet-kafka.yaml")
    values["collector"]["config"] = config
    objects = rendered(tmp_path, values)
    _, collector = objects["StatefulSet", "spanguard"]["spec"]["template"]["spec"]["containers"]
    assert objects["ConfigMap", "spanguard"]["data"]["collector.yaml"] == config
    assert collector["image"].endswith(f":{collector_version()}")
    assert [f"env:{variable['name']}:" in config for variable in collector["env"]] == [True] * 2


def test_replicas_without_a_shared_store_are_refused(tmp_path):
    with pytest.raises(RuntimeError, match=r"secrets\.store"):
        rendered(tmp_path, FORWARD | {"replicas": 2})
