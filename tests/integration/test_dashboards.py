"""Every query of the Grafana dashboards, on real Prometheus under the demo's agents."""

import json
import math
import re
import sys
from string import Template

import pytest

from tests.support.processes import Hop, Process
from tests.support.prometheus import DEPLOY, Prometheus
from tests.support.sink import Sink

DASHBOARDS = [json.loads(p.read_text()) for p in sorted(DEPLOY.glob("grafana/dashboards/*.json"))]
PANELS = [(board, panel) for board in DASHBOARDS for panel in board["panels"]]


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    """Two replicas, so that a query that cannot match their series fails."""
    folder = tmp_path_factory.mktemp("dashboards")
    with Sink() as sink:
        flags = "--forward", sink.url("http/protobuf"), "--settle", "200ms", "--grace", "1s"
        agents = sys.executable, "-m", "spanguard", "demo", "--agents-only"
        with (
            Hop(folder / "a", *flags) as one,
            Hop(folder / "b", *flags) as other,
            Prometheus(folder / "prometheus", one, other) as server,
            Process([*agents, one.url("http/protobuf")], folder / "a/agents.log"),
            Process([*agents, other.url("http/protobuf")], folder / "b/agents.log"),
        ):
            both = 'count(spanguard_missing_call_sample{service_name="support"}) == 2'
            server.wait_until(lambda: server.query(both), 60, "a lost call on each replica")
            yield server


def filled(board, expression):
    """As Grafana sends it with every variable on All."""
    values = {v["name"]: v["allValue"] for v in board["templating"]["list"] if "allValue" in v}
    return Template(expression).substitute(values, __rate_interval="1m")


@pytest.mark.parametrize(("board", "panel"), PANELS, ids=[panel["title"] for _, panel in PANELS])
def test_a_panel_has_data_and_a_distinct_legend_for_each_series(prometheus, board, panel):
    assert panel["targets"]
    for target in panel["targets"]:
        query = filled(board, target["expr"])
        series = prometheus.wait_until(lambda q=query: prometheus.query(q), what=query)
        assert all(math.isfinite(float(one["value"][1])) for one in series)
        if panel["type"] != "table":
            names = re.findall(r"{{(\w+)}}", target["legendFormat"])
            assert len({tuple(map(one["metric"].get, names)) for one in series}) == len(series)


@pytest.mark.parametrize("board", DASHBOARDS, ids=lambda board: board["uid"])
def test_each_variable_has_values(prometheus, board):
    queries = [v["query"] for v in board["templating"]["list"] if v["type"] == "query"]
    assert queries
    for query in queries:
        selector, label = re.fullmatch(r"label_values\((.+), (\w+)\)", query).groups()
        assert prometheus.api(f"label/{label}/values", **{"match[]": filled(board, selector)})


def test_no_rule_fails_on_two_replicas(prometheus):
    prometheus.wait_until(lambda: prometheus.query("spanguard:missing_calls:burn_rate > 0"))
    assert prometheus.rule_errors() == []
