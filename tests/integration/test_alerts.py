"""Faulty agents -> spanguard -> Prometheus -> Alertmanager -> a webhook, and then the repair."""

import json
import random
import sys
import time
from contextlib import ExitStack
from urllib.parse import urlsplit

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

from spanguard.demo.agents import Agents
from spanguard.demo.scenarios import BROKEN, HEALTHY
from spanguard.model.kinds import LOST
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


def backfill(hop, path, findings):
    rows = [
        {
            "call_id": finding["call_id"],
            "start": int(finding["evidence"]["gap_start_unix_nano"]) / 1e9 + 0.001,
            "end": int(finding["evidence"]["gap_end_unix_nano"]) / 1e9 - 0.001,
        }
        for finding in findings
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    run(sys.executable, "-m", "spanguard", "backfill", path, "--url", hop.admin_url)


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


def test_pages_and_tickets_have_their_own_routes():
    for severity in ("page", "ticket"):
        config = f"--config.file={ALERTMANAGER}"
        routed = run(
            installed("amtool"), "config", "routes", "test", config, f"severity={severity}"
        )
        assert routed.split() == [severity]
