"""The shipped rules under `promtool test rules`."""

import json
import re

import pytest

from spanguard.metrics.missing import Fault
from tests.support.alert_cases import BUSY, CASES, Target, burst, fires, quiet, steady
from tests.support.processes import REPOSITORY
from tests.support.prometheus import RULES, alerts, read, write
from tests.support.tools import installed, run

ALERTS = alerts(read(RULES))
LOSS = "SpanguardToolSpanLoss"
FILTERED = Fault("tool_span_lost", "filtered", "pipeline", "search", "1.2", "tool=search&agent=a")


def promtool(folder, case, rules=RULES, **expectations):
    read_by_rules = set(re.findall(r"\w+", rules.read_text()))
    series = []
    for target in case.targets:
        for name, labels, values in target.series(range(0, case.at + 1, case.step)):
            if name in read_by_rules:
                inner = ",".join(f"{k}={json.dumps(v)}" for k, v in labels.items() if v)
                written = " ".join("stale" if value is None else f"{value:f}" for value in values)
                series.append({"series": f"{name}{{{inner}}}", "values": written})
    step = f"{case.step}m"
    suite = {
        "rule_files": [str(rules)],
        "evaluation_interval": step,
        "group_eval_order": [
            "spanguard-history",
            "spanguard-integrity",
            "spanguard-objective",
            "spanguard-hop",
        ],
        "tests": [{"interval": step, "input_series": series, **expectations}],
    }
    run(installed("promtool"), "test", "rules", write(folder / "suite.yaml", suite))


def check(folder, alert, case, rules=RULES):
    firing = {
        "expr": f'count(ALERTS{{alertname="{alert}", alertstate="firing"}})',
        "eval_time": f"{case.at}m",
        "exp_samples": [{"labels": "{}", "value": 1}] if case.fires else [],
    }
    promtool(folder, case, rules, promql_expr_test=[firing])


@pytest.mark.parametrize(
    ("alert", "case"),
    [pytest.param(a, case, id=f"{a}: {case.says}") for a in CASES for case in CASES[a]],
)
def test_case(tmp_path, alert, case):
    check(tmp_path, alert, case)


def test_the_rules_pass_promtools_checks():
    assert "SUCCESS" in run(installed("promtool"), "check", "rules", "--lint-fatal", RULES)


@pytest.mark.parametrize("name", ALERTS)
def test_an_alert_has_both_cases_and_a_runbook(name):
    alert = ALERTS[name]
    assert {case.fires for case in CASES.get(name, ())} == {True, False}
    assert alert["labels"]["severity"] in ("page", "ticket")
    assert {"summary", "description"} <= alert["annotations"].keys()
    path, anchor = alert["annotations"]["runbook_url"].split("#")
    assert anchor == name.lower()
    assert re.search(rf"\n## {name}\n\n\w", (REPOSITORY / path).read_text())


@pytest.mark.parametrize(("service", "expect"), [("shop", quiet), ("other", fires)])
def test_a_service_can_have_its_own_objective(tmp_path, service, expect):
    rules = read(RULES)
    own = {"record": "spanguard:service_objective:ratio", "expr": "vector(0.99)"}
    rules["groups"][0]["rules"].insert(0, own | {"labels": {"service_name": service}})
    case = expect("3%", 20, Target(calls=BUSY, missing=steady(3)))
    check(tmp_path, LOSS, case, write(tmp_path / "rules.yaml", rules))


@pytest.mark.parametrize("who", [("shop", "planner"), ('a"b\\c&d', "{{ x }}#"), ("shop", "")])
def test_the_page_names_its_own_agents_fault_and_links_to_it(tmp_path, who):
    owned = (*who, "production", "", "acme", '{"team":"payments"}')
    losing = Target(who=owned, missing=burst(7, 2), sample=["call_1", "call_2"], fault=FILTERED)
    other = FILTERED._replace(cause="dropped")
    bystander = Target("b", who=(*who, "staging"), sample=["x", "y", "z"], fault=other)
    labels = {"service_name": who[0], "agent": who[1], "environment": "production"}
    expected = {
        "exp_labels": {k: v for k, v in labels.items() if v}
        | {"severity": "page", "tenant": "acme", "team": "payments"},
        "exp_annotations": {
            "summary": "An agent is losing tool spans.",
            "description": f"{who[0]} / {who[1]} has 7 recent tool or model calls whose span "
            "is lost or detached.",
            "fault": "tool_span_lost of tool search in version 1.2; cause filtered, for the "
            "pipeline to fix",
            "call_ids": "call_1 call_2",
            "findings_url": "http://localhost:9464/#/findings?status=open&severity=error&"
            + FILTERED.filters,
            "runbook_url": "docs/runbooks.md#spanguardtoolspanloss",
        },
    }
    page = {"eval_time": "5m", "alertname": LOSS, "exp_alerts": [expected]}
    promtool(tmp_path, fires("", 5, losing, bystander), alert_rule_test=[page])


def test_an_agent_without_a_team_is_not_paged_with_a_teams_fault(tmp_path):
    owned = "shop", "planner", "", "", "", '{"team":"pay"}'
    case = fires("", 5, Target(missing=burst(7, 2)), Target("b", who=owned, fault=FILTERED))
    notes = ALERTS[LOSS]["annotations"] | {
        "description": "shop / planner has 7 recent tool or model calls whose span is lost or "
        "detached.",
        "fault": "",
        "call_ids": "",
        "findings_url": "http://localhost:9464/#/findings?status=open&severity=error&service=shop",
    }
    labels = {"service_name": "shop", "agent": "planner", "severity": "page"}
    expected = [{"exp_labels": labels, "exp_annotations": notes}]
    page = {"eval_time": "5m", "alertname": LOSS, "exp_alerts": expected}
    promtool(tmp_path, case, alert_rule_test=[page])


def test_a_ticket_links_to_its_own_owners_findings(tmp_path):
    name, who = "SpanguardRunsTruncated", ("shop", "planner", "", "", "", '{"team":"a&b"}')
    notes = ALERTS[name]["annotations"] | {
        "description": "In 6 hours, 7 spans of shop / planner ended after their run.",
        "findings_url": "http://localhost:9464/#/findings?status=open&kind=agent_truncated"
        "&service=shop&agent=planner&environment=%28none%29&namespace=%28none%29"
        "&tenant=%28none%29&owner=team%3Da%26b",
    }
    labels = {"service_name": "shop", "agent": "planner", "team": "a&b", "severity": "ticket"}
    expected = [{"exp_labels": labels | {"kind": "agent_truncated"}, "exp_annotations": notes}]
    ticket = {"eval_time": "20m", "alertname": name, "exp_alerts": expected}
    case = fires("", 20, Target(who=who, truncated=burst(7, 2)))
    promtool(tmp_path, case, alert_rule_test=[ticket])


def value_at(minute, expression, value):
    samples = [{"labels": "{}", "value": value}]
    return [{"expr": expression, "eval_time": f"{minute}m", "exp_samples": samples}]


def test_one_bug_in_a_quiet_agent_pages_once(tmp_path):
    """Five runs an hour, and every fourth is broken. It fires from the fifth loss to the end."""
    target = Target(since=0, calls=steady(5 / 60), missing=steady(5 / 240))
    firing = f'sum(count_over_time(ALERTS{{alertname="{LOSS}", alertstate="firing"}}[479m]))'
    promtool(tmp_path, fires("", 724, target, step=2), promql_expr_test=value_at(724, firing, 240))


def test_the_objective_leaves_out_accepted_runs(tmp_path):
    target = Target(runs=steady(199), broken_runs=steady(1), accepted_runs=BUSY)
    left = value_at(240, "round(sum(spanguard:whole_runs:budget_left30d), 0.01)", 0.5)
    promtool(tmp_path, fires("", 240, target, step=4), promql_expr_test=left)
