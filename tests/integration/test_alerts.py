"""Faulty agents -> spanguard -> Prometheus -> Alertmanager -> a webhook, and then the repair."""

import random
import time
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

from spanguard.demo.agents import Agents
from spanguard.demo.scenarios import BROKEN, HEALTHY
from spanguard.model.kinds import LOST
from tests.support.page import QUICK, backfill, runs, send
from tests.support.processes import Hop, http
from tests.support.prometheus import ALERTMANAGER, Alertmanager, Prometheus, Webhook
from tests.support.rig import marks
from tests.support.tools import installed, run

LOST_CALLS = 8
LOSS = {"alertname": "SpanguardToolSpanLoss", "service_name": "support", "agent": "helpdesk"}


def play_faulty_agents(hop):
    """All at once, so that Prometheus's first sample of the agent is already above zero."""
    agents, now = Agents(random.Random(0)), time.time_ns()
    losing = [scenario for scenario in BROKEN if scenario.fault is LOST]
    played = [agents.play(scenario, now) for scenario in [*HEALTHY, *losing * LOST_CALLS]]
    exporter = OTLPSpanExporter(hop.url("http/protobuf") + "/v1/traces")
    exporter.export([span for one in played for span in one.spans])
    exporter.shutdown()


def losses(webhook, status):
    wanted = LOSS.items()
    return [
        (to, alert) for to, alert in webhook.alerts(status) if wanted <= alert["labels"].items()
    ]


def test_a_page_names_a_lost_call_and_backfilling_ends_it(tmp_path, sink):
    with ExitStack() as stack:
        webhook = stack.enter_context(Webhook())
        flags = "--forward", sink.url("http/protobuf"), "--settle", "200ms", "--grace", "1s"
        hop = stack.enter_context(Hop(tmp_path, *flags))
        alertmanager = stack.enter_context(Alertmanager(tmp_path / "alertmanager", webhook))
        prometheus = stack.enter_context(
            Prometheus(tmp_path / "prometheus", hop, alertmanager=alertmanager)
        )
        play_faulty_agents(hop)
        paged = hop.wait_until(lambda: losses(webhook, "firing"), 90, "the page")
        receiver, alert = paged[0]
        assert (receiver, prometheus.rule_errors()) == ("page", [])

        def inhibited():
            found = http.get(f"{alertmanager.url}/api/v2/alerts").json()
            return {a["labels"]["alertname"] for a in found if a["status"]["inhibitedBy"]}

        assert hop.wait_until(inhibited) == {"SpanguardToolSpanLossSlowBurn"}

        # The page's list hands its filters to the API.
        filters = urlsplit(urlsplit(alert["annotations"]["findings_url"]).fragment).query

        def linked():
            return hop.get(f"/api/findings?{filters}").raise_for_status().json()["findings"]

        hop.wait_until(lambda: len(linked()) == LOST_CALLS, what="the store")
        lost = {finding["call_id"]: finding for finding in linked()}
        quoted = alert["annotations"]["call_ids"].split()
        assert quoted
        assert set(quoted) <= lost.keys()

        finding = lost.pop(quoted[0])
        backfill(hop, tmp_path / "one.jsonl", [finding])
        hop.wait_until(lambda: len(linked()) == LOST_CALLS - 1, what="the finding to be resolved")
        hop.wait_until(lambda: not hop.metric("spanguard_spans_held"), what="the new span")
        (span,) = (span for span in sink.spans() if marks(span).get("spanguard.backfilled"))
        assert (span.trace_id.hex(), span.parent_span_id.hex(), span.name) == (
            finding["trace_id"],
            finding["run_span_id"],
            "execute_tool issue_refund",
        )
        resolved = hop.get("/api/findings", status="resolved", kind="tool_span_lost").json()
        assert [f["call_id"] for f in resolved["findings"]] == quoted[:1]

        backfill(hop, tmp_path / "rest.jsonl", lost.values())
        hop.wait_until(lambda: losses(webhook, "resolved"), what="the page to end")
        assert not hop.metric("spanguard_missing_call_sample", service_name="support")


def test_each_team_is_paged_for_its_own_fault_and_nobody_for_staging(tmp_path):
    with ExitStack() as stack:
        webhook = stack.enter_context(Webhook())
        hop = stack.enter_context(Hop(tmp_path, *QUICK, "--owner-attributes", "team"))
        alertmanager = Alertmanager(tmp_path / "alertmanager", webhook, teams=("pay", "find"))
        stack.enter_context(alertmanager)
        stack.enter_context(Prometheus(tmp_path / "prometheus", hop, alertmanager=alertmanager))
        for team, environment in ("pay", "production"), ("find", "production"), ("pay", "staging"):
            send(hop, *runs(whole=2, lost=LOST_CALLS), environment=environment, team=team)

        def sent():
            alerts = [pair for pair in webhook.alerts("firing") if "team" in pair[1]["labels"]]
            found = {
                (to, alert["labels"]["team"], alert["labels"]["environment"]): alert
                for to, alert in alerts
                if alert["labels"]["alertname"] == LOSS["alertname"]
            }
            return len(found) >= 3 and found

        found = hop.wait_until(sent, 90, "three notifications")
        assert found.keys() == {
            ("pay", "pay", "production"),
            ("find", "find", "production"),
            ("ticket", "pay", "staging"),
        }
        notes = found["pay", "pay", "production"]["annotations"]
        for word in ("tool_span_lost", "search", "1.2", "cause"):
            assert word in notes["fault"]
        filters = urlsplit(urlsplit(notes["findings_url"]).fragment).query
        linked = hop.get(f"/api/findings?{filters}").json()["findings"]
        assert [(f["owner"], f["environment"]) for f in linked] == [
            ({"team": "pay"}, "production")
        ] * LOST_CALLS


@pytest.mark.parametrize(
    ("labels", "receiver"),
    [
        ("severity=page", "page"),
        ("severity=ticket", "ticket"),
        *((f"severity=page environment={e}", "page") for e in ("eu-prod", "prod-latest")),
        *((f"severity=page environment={e}", "ticket") for e in ("eu-staging", "pre-prod", "stg")),
    ],
)
def test_pages_and_tickets_have_their_own_routes(labels, receiver):
    config = f"--config.file={ALERTMANAGER}"
    routed = run(installed("amtool"), "config", "routes", "test", config, *labels.split())
    assert routed.split() == [receiver]
