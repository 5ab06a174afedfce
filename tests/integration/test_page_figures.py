"""What the overview says is true, with history, many owners and a hop in trouble."""

import signal
from functools import partial

import pytest
from playwright.sync_api import expect

from tests.support.page import QUICK, backfill, body, earlier, findings, judged, runs, send, visit
from tests.support.postgres import Postgres
from tests.support.processes import LOOPBACK, Hop, free_port
from tests.support.senders import post
from tests.support.shapes import agent, chat, request, span, trace


def headline(page):
    return page.locator(".headline")


def figures(card):
    return card.locator(".figure strong")


def test_a_backfill_is_credited_to_when_its_call_was_lost(browser, tmp_path, sink):
    with earlier(tmp_path, 8) as rig:
        rig.send(body(*runs(whole=1, lost=30)))
    with Hop(tmp_path, *QUICK, "--forward", sink.url("http/protobuf")) as hop:
        old = hop.wait_until(lambda: findings(hop, kind="tool_span_lost"))
        send(hop, *runs(whole=20, lost=20))
        judged(hop, 71)
        backfill(hop, tmp_path / "log.jsonl", old)
        hop.wait_until(lambda: len(findings(hop, status="resolved")) == 30)
        resolved = partial(hop.metric, "spanguard_recent_calls_resolved")
        hop.wait_until(lambda: resolved(window="3d") == 30)
        assert resolved(window="6h") == 0
        with visit(browser, hop.admin_url + "/#/?since=1h") as page:
            expect(headline(page)).to_contain_text("20 open")
            expect(figures(headline(page)).first).to_have_text("50%")
            page.get_by_role("link", name="24h").click()
            expect(headline(page)).to_contain_text("20 of 71 calls")
            expect(headline(page)).to_contain_text("50 broken at first sight")


def test_the_headline_names_the_new_fault_behind_old_and_larger_ones(browser, tmp_path):
    with earlier(tmp_path, 8) as rig:
        for n in range(7):
            rig.send(body(*runs(whole=1, lost=20), version=f"1.{n}"))
    with Hop(tmp_path, *QUICK) as hop:
        send(hop, *runs(whole=1, lost=2), version="2.0")
        judged(hop, 150)
        with visit(browser, hop.admin_url + "/") as page:
            expect(headline(page)).to_contain_text(
                "2 open “Tool span lost” of tool search in version 2.0"
            )
            expect(page.locator(".groups tbody tr").first).to_contain_text("2.0")
            page.get_by_role("link", name="Show the broken trace").click()
            expect(page.locator(".facts").last).to_contain_text("Version2.0")


def test_the_period_and_the_volume_decide_the_order(browser, tmp_path):
    with earlier(tmp_path, 72) as rig:
        rig.send(body(*runs(whole=1, lost=100), service="mended"))
    with Hop(tmp_path, *QUICK) as hop:
        send(hop, *runs(whole=5), service="mended")
        send(hop, *runs(lost=1), service="small")
        send(hop, *runs(whole=100, lost=400), service="large")
        judged(hop, 607)
        with visit(browser, hop.admin_url + "/#/?since=1h") as page:
            names = page.locator(".agent h2")
            expect(names).to_have_text([f"{s} / planner" for s in ("large", "small", "mended")])
            expect(page.locator(".agent").last).to_contain_text("Healthy")
            expect(page.locator(".agent").last.locator(".groups")).to_have_count(0)
            page.get_by_role("link", name="7d").click()
            expect(names).to_have_text([f"{s} / planner" for s in ("large", "mended", "small")])


def test_an_agent_whose_tools_are_not_traced_is_not_healthy(browser, tmp_path):
    turns = chat(5, 300, content=False, finish="tool_calls"), chat(505, 895, content=False)
    with Hop(tmp_path, *QUICK) as hop:
        send(hop, *(agent(0, 900, *turns) for _ in range(5)))
        judged(hop, 5)
        with visit(browser, hop.admin_url + "/") as page:
            expect(headline(page)).to_contain_text("Tools are running without spans")
            expect(page.locator(".agent")).to_contain_text("Wrap each in an execute_tool span")


def test_a_downstream_that_is_down_and_refused_senders_are_shown(browser, tmp_path):
    flags = "--forward", f"http://{LOOPBACK}:{free_port()}", "--intake-token", "sesame"
    with Hop(tmp_path, *QUICK, *flags) as hop, visit(browser, hop.admin_url + "/") as page:
        assert post(hop, body(*runs(whole=1))).status_code == 401
        main = page.get_by_role("main")
        expect(main).to_contain_text("they lack the --intake-token")
        expect(main).not_to_contain_text("Waiting for agent runs")
        send(hop, *runs(whole=1), headers={"authorization": "Bearer sesame"})
        hop.wait_until(lambda: len(hop.get("/api/status").json()["problems"]) == 2)
        judged(hop, 1)
        page.reload()
        expect(main).to_contain_text("The downstream has been failing")
        expect(headline(page)).to_contain_text("The hop needs attention")


@pytest.mark.parametrize("lost", [0, 1])
def test_silence_is_not_health(browser, tmp_path, lost):
    with earlier(tmp_path, 8) as rig:
        rig.send(body(*runs(whole=3 - lost, lost=lost)))
    with Hop(tmp_path) as hop:
        judged(hop, 3)
        with visit(browser, hop.admin_url + "/") as page:
            expect(headline(page)).to_contain_text("Runs have stopped arriving")
            page.get_by_role("link", name="1h").click()
            expect(page.get_by_role("main")).to_contain_text("No agent runs in the last hour")


def test_traffic_without_runs_is_described(browser, tmp_path):
    with Hop(tmp_path, *QUICK) as hop, visit(browser, hop.admin_url + "/") as page:
        send(hop, span("GET /", 0, 5), span("GET /", 0, 5))
        main = page.get_by_role("main")
        expect(main).to_contain_text("2 spans arrived, but no agent run")
        expect(main).to_contain_text("Instrument the agent framework")
        llm = {"llm.prompt_tokens": 5, "model_name": "m"}
        send(hop, span("ask", 0, 5, attributes=llm, scope="in-house"))
        expect(main).to_contain_text("shop, in-house")
        expect(main).to_contain_text("Describe them under dialects")


def test_a_mute_and_late_spans_leave_figures_that_agree(browser, tmp_path):
    (config := tmp_path / "config.yaml").write_text("rules: []")
    whole = [trace(run) for run in runs(whole=5)]
    late = [sent for spans in whole for sent in spans if "execute_tool" in sent.span.name]
    with Hop(tmp_path, *QUICK, "--config", config) as hop:
        send(hop, *runs(whole=1, lost=4), service="muted")
        post(hop, request([sent for spans in whole for sent in spans if sent not in late]))
        hop.wait_until(lambda: len(findings(hop, status="open", severity="error")) == 9)
        post(hop, request(late))
        config.write_text("rules: [{service: muted, severity: {tool_span_lost: 'off'}}]")
        hop.send_signal(signal.SIGHUP)
        hop.wait_until(lambda: not findings(hop, status="open", severity="error"))
        hop.wait_until(lambda: not hop.metric("spanguard_version_open_faults"))
        send(hop, *runs(lost=1), service="muted")
        judged(hop, 11)
        with visit(browser, hop.admin_url + "/") as page:
            expect(headline(page)).to_contain_text("No open errors")
            expect(figures(headline(page)).first).to_have_text("0%")
            expect(page.get_by_role("main")).not_to_contain_text("broken")
            expect(page.get_by_role("main")).not_to_contain_text("all whole")
            expect(page.locator(".agent", has_text="muted")).to_contain_text("Not seen whole")
            page.locator(".agent", has_text="muted").get_by_role("link", name="Latest").click()
            expect(page.locator("[data-role=gap] .bar")).to_be_visible()


def test_agents_past_the_limit_count_once_and_are_explained(browser, tmp_path):
    with Hop(tmp_path, *QUICK, "--max-agents", "2") as hop:
        for count, name in enumerate("abcd", 1):
            send(hop, *runs(whole=1, lost=1, name=name))
            judged(hop, 2 * count)
        with visit(browser, hop.admin_url + "/") as page:
            expect(page.locator(".agent")).to_have_count(3)
            expect(headline(page)).to_contain_text("4 of 8 calls")
            other = page.locator(".agent", has_text="_other")
            expect(other).to_contain_text("There are more than --max-agents")
            other.get_by_role("link").first.click()
            page.get_by_role("link", name="Show its findings").click()
            expect(page.locator(".findings")).to_contain_text("shop / d")


def test_each_link_of_an_agent_leaves_out_those_with_other_owners(browser, tmp_path):
    owners = {"team": "pay", "zone": "eu"}, {"team": "pay", "zone": "us"}, {}
    with Hop(tmp_path, *QUICK, "--owner-attributes", "team,zone") as hop:
        for lost, owner in zip((4, 3, 2), owners, strict=True):
            send(hop, *runs(whole=1, lost=lost), **owner)
        judged(hop, 12)
        faults = (s for s in hop.metrics() if s.name == "spanguard_missing_call_fault")
        listed = (hop.get(f"/api/findings?{fault.labels['filters']}").json() for fault in faults)
        assert sorted(answer["total"] for answer in listed) == [2, 3, 4]
        assert len(findings(hop, owner=["zone=eu", "zone=us"])) == 7
        with visit(browser, hop.admin_url + "/") as page:
            for place, lost in enumerate((4, 3, 2)):
                page.get_by_role("link", name="Overview").click()
                page.locator(".agent h2 a").nth(place).click()
                page.get_by_role("link", name="Show its findings").click()
                expect(page.get_by_role("main")).to_contain_text(f"{lost} findings in all")


@pytest.fixture(params=["one hop", "a fleet"])
def hops(request, tmp_path):
    """The first gets half of the traffic, and the last the other half."""
    flags = *QUICK, "--owner-attributes", "team"
    if request.param == "one hop":
        with Hop(tmp_path, *flags) as hop:
            yield hop, hop
        return
    with Postgres() as postgres:
        flags = *flags, "--store", postgres.new_database()
        with Hop(tmp_path / "a", *flags) as first, Hop(tmp_path / "b", *flags) as last:
            yield first, last


def test_owners_are_kept_apart_and_every_agent_can_be_found(browser, hops):
    first, last = hops
    for hop in hops:
        send(hop, *runs(whole=1), headers={"x-scope-orgid": "good"}, environment="production")
        send(hop, *runs(lost=2), headers={"x-scope-orgid": "bad"}, environment="production")
        send(hop, *runs(whole=3), service="bank", environment="staging", team="pay")
    send(last, *runs(whole=1), service="bank", environment="staging", team="pay", version="1.3")
    send(first, *(run for n in range(22) for run in runs(whole=1, name=f"a{n}")), service="many")
    judged(first, 35)
    first.wait_until(lambda: len(findings(first, tenant="bad", severity="error")) == 4)
    with visit(browser, first.admin_url + "/") as page:
        cards = page.locator(".agent")
        expect(cards).to_have_count(20)
        expect(cards.first).to_contain_text("tenant: bad")
        expect(headline(page)).to_contain_text("shop / planner production tenant: bad has 4 open")
        expect(figures(cards.first).first).to_have_text("100%")
        page.get_by_role("link", name="Show the broken trace").click()
        expect(page.locator("[data-role=gap] .bar")).to_be_visible()
        page.get_by_role("link", name="Findings").first.click()
        expect(page.get_by_role("main")).to_contain_text("4 findings in all")
        page.get_by_role("link", name="Overview").click()
        page.get_by_role("link", name="Next").click()
        expect(page.get_by_role("main")).to_contain_text("21 to 25 of 25 agents")

        page.get_by_label("Tenant").fill("good")
        page.keyboard.press("Enter")
        expect(figures(cards)).to_have_text(["0%", "100%", "2"])
        expect(headline(page)).to_contain_text("in the agents that match")
        page.get_by_role("link", name="Clear").click()
        expect(cards).to_have_count(20)
        page.get_by_label("Search").fill("PAY stag")
        page.keyboard.press("Enter")
        expect(cards).to_have_count(1)
        page.get_by_role("link", name="bank / planner").click()
        versions = page.locator(".versions tbody tr")
        expect(versions.filter(has_text="1.2").locator("td").nth(1)).to_have_text("6")
        expect(versions.filter(has_text="1.3").locator("td").nth(1)).to_have_text("1")
