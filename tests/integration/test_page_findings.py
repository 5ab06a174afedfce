"""Links, searches and exports on the page lead to the fault that was meant."""

import csv
import re
import shlex
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from tests.support.page import (
    QUICK,
    backfill,
    body,
    findings,
    judged,
    link,
    runs,
    send,
    stretch,
    visit,
)
from tests.support.processes import Hop, http
from tests.support.senders import post
from tests.support.shapes import agent, call_id, chat, one_call, request, span, tool, trace
from tests.support.sink import Sink

HEX_ID, LONG_ID = "0123456789abcdef" * 2, "call_" + "x7" * 200
VERSION = "2027.1.2+" + "0123456789abcdef" * 4


def long_run():
    """Calls are lost at 5 s and at 280 s, among 600 spans."""
    steps = [span(f"query {n}", 500 * n + 1, 500 * n + 2) for n in range(596)]
    turns = (
        chat(1, 5000, calls=["e1:early"]),
        chat(5400, 280_000, gets=["e1"], calls=["e2:late"]),
        chat(280_400, 597_990, gets=["e1", "e2"]),
    )
    return agent(0, 598_000, *steps, *turns)


@pytest.fixture(scope="module")
def hop(tmp_path_factory):
    directory = tmp_path_factory.mktemp("hop")
    with Sink() as sink, Hop(directory, *QUICK, "--forward", sink.url("http/protobuf")) as hop:
        send(hop, one_call(spanned=False, call="d1"), tool(305, 500, "d1"), service="threads")
        send(hop, *(one_call(spanned=False, call=call) for call in (HEX_ID, LONG_ID)))
        send(hop, long_run(), service="long", version=VERSION)
        turns = chat(5, 300, calls=["b1:first", "b2:second"]), chat(505, 895, gets=["b1", "b2"])
        send(hop, agent(0, 900, *turns), service="twice")
        unnamed = one_call(call="u0", name=""), one_call(spanned=False, call="u1", name="")
        send(hop, *unnamed, service="mixed")
        hop.wait_until(lambda: len(findings(hop, severity="error")) == 8)
        send(hop, agent(0, 600, tool(300, 1000, "u2"), name=""), service="mixed")
        send(hop, *runs(lost=55), service="mixed")
        hop.wait_until(lambda: len(findings(hop, severity="error")) == 64)
        yield hop


def search(page, text):
    page.get_by_label("Trace or call id").fill(text)
    page.keyboard.press("Enter")


def test_an_alerts_link_leads_to_the_fault_that_paged(browser, hop):
    (sample,) = (
        sample.labels
        for sample in hop.metrics()
        if sample.name == "spanguard_missing_call_fault"
        and (sample.labels["service_name"], sample.labels.get("agent", "")) == ("mixed", "")
    )
    with visit(browser, f"{hop.admin_url}/#/findings?status=open&{sample['filters']}") as page:
        expect(page.locator(".findings tbody tr")).to_have_count(1)
        expect(page.locator(".trace")).to_contain_text(call_id("u1"))
        expect(page.locator(".trace")).to_contain_text("has no span")


def test_any_id_finds_its_finding_also_after_another(browser, hop):
    (detached,) = findings(hop, kind="tool_span_detached")
    with visit(browser, hop.admin_url + "/#/findings?service=long") as page:
        for text, shown in (
            (detached["other_trace_id"], call_id("d1")),
            (f" {HEX_ID} ", HEX_ID),
            (LONG_ID, LONG_ID[:30]),
            (detached["trace_id"].upper(), call_id("d1")),
        ):
            search(page, text)
            expect(page.locator(".findings tbody tr")).to_contain_text([shown])
            expect(page.get_by_role("main")).to_contain_text("1 finding in all")


def test_an_orphans_run_finds_the_orphan(browser, tmp_path):
    turns = chat(5, 300, calls=["o1"], content=False), chat(505, 895, content=False)
    run, orphan = trace(agent(0, 900, *turns)), trace(tool(305, 500, "o1"))
    run_id, orphan_id = (spans[0].span.trace_id.hex() for spans in (run, orphan))
    with Hop(tmp_path, *QUICK) as hop, visit(browser, hop.admin_url + "/#/findings") as page:
        post(hop, request(run + orphan))
        (finding,) = hop.wait_until(lambda: findings(hop, agent="planner", severity="error"))
        assert (finding["trace_id"], finding["other_trace_id"]) == (orphan_id, run_id)
        search(page, run_id)
        expect(page.locator(".trace")).to_contain_text(orphan_id)
        expect(page.locator(".findings")).to_contain_text("Tool span without its run")


def test_the_overviews_search_leads_on_to_a_call(browser, hop):
    with visit(browser, f"{hop.admin_url}/#/?q={call_id('d1')}") as page:
        page.get_by_role("link", name="Look it up").click()
        expect(page.locator(".trace")).to_contain_text(call_id("d1"))


def test_the_search_says_what_the_hop_knows_of_a_trace(browser, tmp_path):
    whole, begun = trace(one_call()), trace(one_call(call="c2"))
    with (
        Hop(tmp_path) as hop,
        visit(browser, hop.admin_url + "/#/findings", allowed=["422"]) as page,
    ):
        post(hop, request(whole + begun[:1]))
        judged(hop, 1)
        for text, said in (
            (whole[0].span.trace_id.hex(), "This trace is whole"),
            (begun[0].span.trace_id.hex(), "still waiting"),
            ("f" * 32, "not remembered"),
            ("f" * 33, "malformed"),
        ):
            search(page, text)
            expect(page.locator(".notice")).to_contain_text(said)


@pytest.mark.parametrize(("name", "neighbour"), [("early", "query 10"), ("late", "query 560")])
def test_each_loss_of_a_long_run_is_drawn_among_its_own_neighbours(browser, hop, name, neighbour):
    with visit(browser, link(hop, tool=name)) as page:
        expect(page.get_by_role("rowheader", name=neighbour, exact=True)).to_be_visible()
        expect(page.locator(".row[data-role=gap] .name")).to_have_text([name])
        expect(page.locator(".row[data-role=agent] .time")).to_have_text("10 min")


def test_backfilled_calls_are_all_drawn_and_told_apart(browser, hop, tmp_path):
    lost = findings(hop, service="twice")
    with visit(browser, link(hop, service="twice")) as page:
        program = shlex.split(page.locator(".command pre").inner_text())[0]
        path = {"PATH": hop.env["PATH"]}
        assert subprocess.run([program, "--version"], env=path, capture_output=True).returncode == 0
        for finding in lost:
            backfill(hop, tmp_path / "log.jsonl", [finding])
        hop.wait_until(lambda: not findings(hop, service="twice", status="open"))
        for finding in lost:
            page.goto(f"{hop.admin_url}/#/findings?id={finding['call_id']}")
            expect(page.locator(".trace")).to_contain_text(finding["call_id"])
            expect(page.locator(".row[data-role=backfilled] .note")).to_have_text(
                ["Backfilled"] * 2
            )
            expect(page.locator(".trace h2")).to_have_text(re.compile("^Resolved"))
            expect(page.locator(".trace")).not_to_contain_text("has no span")


def test_the_export_has_what_can_be_backfilled_or_says_why_not(browser, hop):
    with visit(browser, hop.admin_url + "/#/findings") as page:
        with page.expect_download() as download:
            page.get_by_role("link", name="Export open call ids").click()
        rows = csv.DictReader(download.value.path().read_text().splitlines())
        assert {row["kind"] for row in rows} == {"tool_span_lost"}
        page.get_by_label("Kind").select_option("tool_span_detached")
        expect(page.get_by_role("main")).to_contain_text("Only lost tool spans can be backfilled")


def test_filters_may_repeat_and_end_in_a_space(browser, hop):
    with visit(browser, hop.admin_url + "/#/findings?service=shop&service=threads") as page:
        expect(page.get_by_role("main")).to_contain_text("3 findings in all")
        page.goto(hop.admin_url + "/#/findings?service=shop%20")
        expect(page.get_by_role("main")).to_contain_text("2 findings in all")
        expect(page.get_by_role("main")).not_to_contain_text("This is a sample")


def test_going_back_keeps_the_scroll_position_and_the_period(browser, hop):
    with visit(browser, hop.admin_url + "/#/?since=7d") as page:
        expect(page.locator(".agent").first).to_be_visible()
        page.get_by_role("link", name="Findings").click()
        last = page.locator(".findings tbody tr").nth(49).get_by_role("link")
        last.scroll_into_view_if_needed()
        position = page.evaluate("() => scrollY")
        last.click()
        expect(page.locator(".waterfall")).to_be_visible()
        page.go_back()
        expect(last).to_be_in_viewport()
        assert page.evaluate("() => scrollY") == position > 0
        page.get_by_role("link", name="Overview").click()
        expect(page.get_by_role("link", name="7d")).to_have_attribute("aria-current", "true")


def test_a_paused_refresh_says_so(browser, hop):
    with visit(browser, hop.admin_url + "/#/findings") as page:
        page.get_by_label("Kind").focus()
        page.clock.fast_forward("00:30")
        expect(page.locator("#updated")).to_contain_text("Paused")


def test_a_long_version_takes_one_line_and_the_footers_links_work(browser, hop):
    with visit(browser, hop.admin_url + "/#/?q=long") as page:
        assert page.locator(".groups code", has_text=VERSION).first.bounding_box()["height"] < 30
        for anchor in page.locator("footer a").all():
            assert hop.get("/" + anchor.get_attribute("href")).status_code == 200


def test_a_cancelled_token_prompt_leaves_a_page_that_explains(tmp_path):
    with Hop(tmp_path, "--admin-token", "sesame") as hop:
        answer = http.get(hop.admin_url, headers={"accept": "text/html"})
        assert (answer.status_code, answer.headers["content-type"][:9]) == (401, "text/html")
        assert "--admin-token" in answer.text


def test_the_html_report_draws_waterfalls_and_loads_nothing(browser, tmp_path):
    traces, report = tmp_path / "traces.pb", tmp_path / "report.html"
    traces.write_bytes(body(*runs(whole=2, lost=2), service="</script><img src=x>"))
    command = [sys.executable, "-m", "spanguard", "check", traces, "--format", "html"]
    report.write_bytes(subprocess.run(command, capture_output=True).stdout)
    with visit(browser, report.as_uri()) as page:
        expect(page.locator(".report tbody td").first).to_have_text(
            "</script><img src=x> / planner"
        )
        assert stretch(page, "[data-role=gap] .bar", 900) == [300, 505]
        expect(page.locator("img")).to_have_count(0)
