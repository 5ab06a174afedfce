"""The page, in Chromium, served by a real hop."""

import csv
import sys

import pytest
from playwright.sync_api import expect

from tests.support.page import QUICK, findings, link, send, stretch, visit
from tests.support.processes import LOOPBACK, Hop, Process, free_port, is_listening
from tests.support.shapes import agent, chat, one_call, span, tool

BACKEND = "https://traces.example/trace/"
MARKUP = "<img src=x onerror=alert(1)>&\"'#?"
# As much of it as passes for a name.
NAME = "<img>&'#"
MANY = 55
AGENTS = 9


@pytest.fixture(scope="module")
def hop(tmp_path_factory):
    flags = (*QUICK, "--trace-url", BACKEND + "{trace_id}")
    with Hop(tmp_path_factory.mktemp("hop"), *flags) as hop:
        send(hop, one_call(spanned=False), service="shop")
        send(hop, one_call(call="c2"), service="healthy")
        send(hop, agent(0, 900, chat(5, 895, content=False)), service="private")
        send(hop, agent(0, 600, tool(300, 1000, "c3")), service="overrun")
        send(hop, agent(400, 1000, tool(0, 700, "c4")), service="early")
        send(hop, one_call(spanned=False, call="c5"), tool(305, 500, "c5"), service="threads")
        lost = [one_call(spanned=False, call=f"call-{n}") for n in range(MANY)]
        send(hop, *lost, one_call(call="c6"), service="busy")
        steps = (chat(5, 300, calls=[f"{MARKUP}:{NAME}"]), chat(505, 895, gets=[MARKUP]))
        marked_up = span("<img>", 0, 900, agent(0, 900, *steps, name=NAME))
        send(hop, marked_up, one_call(call="c7", name=NAME), service=MARKUP)
        send(hop, one_call(call="c8"), service="threads")
        queries = [span(f"query {n}", n, n + 1) for n in range(40)]
        send(hop, agent(0, 600, *queries, tool(300, 1000, "c9")), service="long")
        hop.wait_until(lambda: len(findings(hop, severity="error")) == MANY + 6)
        hop.wait_until(lambda: len(hop.get("/api/overview").json()["agents"]) == AGENTS)
        yield hop


def test_one_click_leads_from_the_overview_to_the_worst_agents_waterfall(browser, hop):
    with visit(browser, hop.admin_url + "/") as page:
        cards = page.locator(".agent")
        expect(cards).to_have_count(AGENTS)
        expect(cards.first).to_contain_text("busy / planner")
        expect(cards.first.locator(".figure strong")).to_have_text(["98.2%", "1.8%", "56"])
        expect(cards.first.locator(".groups code")).to_have_text(["1.2", "search"])
        private = cards.filter(has_text="private")
        expect(private).to_contain_text("Message content is off in 1 run")
        expect(private).to_contain_text("cannot be judged")

        page.get_by_role("link", name="Show the broken trace").press("Enter")
        expect(page.get_by_role("heading", level=1)).to_have_text("Tool span lost")
        names = ["invoke_agent planner", "chat model", "search", "chat model"]
        expect(page.get_by_role("rowheader")).to_have_text(names)
        assert stretch(page, "[data-role=gap] .bar", 900) == [300, 505]
        main = page.get_by_role("main")
        expect(main).to_contain_text("come from version 1.2 and tool search")
        (finding, *_) = findings(hop, service="busy")
        expect(main).to_contain_text(finding["call_id"])
        expect(main).to_contain_text(f"spanguard backfill tool-log.csv --url {hop.admin_url}")
        backend = page.get_by_role("link", name="Open in your trace backend")
        expect(backend).to_have_attribute("href", BACKEND + finding["trace_id"])

        page.go_back()
        expect(cards).to_have_count(AGENTS)


@pytest.mark.parametrize(
    ("service", "outside", "words"),
    [("overrun", [600, 1000], "400 ms past its run"), ("early", [0, 400], "400 ms before its run")],
)
def test_time_outside_the_run_is_drawn_there(browser, hop, service, outside, words):
    with visit(browser, link(hop, service=service, severity="error")) as page:
        expect(page.locator(".note")).to_have_text(words)
        assert stretch(page, ".excess", 1000) == outside


def test_long_trace_is_folded_around_its_fault(browser, hop):
    with visit(browser, link(hop, service="long", severity="error")) as page:
        near = [f"query {n}" for n in range(32, 40)]
        names = page.get_by_role("rowheader")
        expect(names).to_have_text(["invoke_agent planner", *near, "execute_tool search"])
        page.get_by_role("button", name="Show 32 more").click()
        expect(names).to_have_count(42)


def test_detached_call_leads_to_the_other_trace(browser, hop):
    (finding,) = findings(hop, kind="tool_span_detached")
    with visit(browser, link(hop, kind="tool_span_detached")) as page:
        other = page.get_by_role("link", name="Open the other trace")
        expect(other).to_have_attribute("href", BACKEND + finding["other_trace_id"])


def test_an_alerts_link_shows_a_trace_and_pages_filters_and_exports(browser, hop):
    url = f"{hop.admin_url}/#/findings?service=busy&agent=planner&kind=tool_span_lost&status=open"
    with visit(browser, url, allowed=["422"]) as page:
        expect(page.locator("[data-role=gap] .bar")).to_be_visible()
        rows = page.locator(".findings tbody tr")
        expect(rows).to_have_count(50)
        with page.expect_download() as download:
            page.get_by_role("link", name="Export open call ids").click()
        exported = csv.DictReader(download.value.path().read_text().splitlines())
        assert {row["call_id"] for row in exported} == {f"call-{n}" for n in range(MANY)}

        page.get_by_role("link", name="Older").click()
        expect(rows).to_have_count(MANY - 50)
        page.get_by_label("Trace or call id").fill("call-7")
        page.keyboard.press("Enter")
        expect(rows).to_have_count(1)
        page.get_by_label("Status").select_option("resolved")
        expect(rows).to_have_count(0)


def test_span_text_stays_text_and_fits_a_narrow_screen(browser, hop):
    with visit(browser, hop.admin_url + "/", viewport={"width": 360, "height": 700}) as page:

        def check():
            assert page.locator("main img").count() == 0
            assert page.evaluate("() => document.documentElement.scrollWidth <= innerWidth")

        name = page.get_by_role("link", name=f"{MARKUP} / {NAME}")
        expect(name).to_be_visible()
        check()
        name.click()
        expect(page.get_by_role("heading", level=1)).to_have_text(f"{MARKUP} / {NAME}")
        check()
        page.get_by_role("link", name="Show its findings").click()
        expect(page.get_by_label("Service")).to_have_value(MARKUP)
        check()
        page.get_by_role("link", name="Open this finding").click()
        expect(page.locator(".message")).to_contain_text(NAME)
        names = ["<img>", f"invoke_agent {NAME}", "chat model", NAME, "chat model"]
        expect(page.get_by_role("rowheader")).to_have_text(names)
        check()


def test_new_hop_says_where_to_send_then_that_all_is_well_then_that_it_is_gone(browser, tmp_path):
    refused = ["ERR_CONNECTION_REFUSED"]
    with Hop(tmp_path, *QUICK) as hop, visit(browser, hop.admin_url + "/", allowed=refused) as page:
        main = page.get_by_role("main")
        expect(main).to_contain_text("Waiting for agent runs")
        expect(main).to_contain_text(f"OTEL_EXPORTER_OTLP_ENDPOINT={hop.url('http/protobuf')}")
        expect(main).to_contain_text(hop.url("grpc"))

        send(hop, one_call())
        expect(main).to_contain_text("Every run is whole", timeout=30_000)

        hop.terminate()
        page.clock.fast_forward("00:30")
        expect(page.get_by_role("status")).to_contain_text("The hop does not answer")
        expect(main).to_contain_text("Every run is whole")


def test_hidden_page_asks_for_nothing_and_catches_up_when_shown(browser, hop):
    turn = """hidden => {
        Object.defineProperty(document, "hidden", {value: hidden, configurable: true});
        document.dispatchEvent(new Event("visibilitychange"));
    }"""
    with visit(browser, hop.admin_url + "/") as page:
        expect(page.locator(".agent")).to_have_count(AGENTS)
        page.evaluate("() => { const real = fetch; fetch = (...a) => (asked++, real(...a)) }")
        page.evaluate("() => { window.asked = 0 }")
        page.evaluate(turn, True)
        page.clock.run_for("05:00")
        assert page.evaluate("() => asked") == 0
        with page.expect_request("**/api/overview*"):
            page.evaluate(turn, False)


def test_sampling_a_store_that_is_down_and_a_link_that_is_not_http(browser, hop):
    def amended(**fields):
        return lambda route: route.fulfill(json=route.fetch().json() | fields)

    with visit(browser, hop.admin_url + "/#/findings/" + "0" * 24, allowed=["404", "503"]) as page:
        expect(page.get_by_role("alert")).to_contain_text("No such finding")

        page.route("**/api/findings?*", amended(sampled=True))
        page.get_by_role("link", name="Show all findings").click()
        expect(page.locator(".notice")).to_contain_text("This is a sample")

        page.route("**/api/findings/*", amended(trace_url="javascript:void(0)"))
        page.goto(link(hop, service="shop"))
        expect(page.locator(".waterfall")).to_be_visible()
        expect(page.locator(".trace a")).to_have_count(0)

        page.route("**/api/**", lambda route: route.fulfill(status=503, json={"detail": "down"}))
        page.get_by_role("link", name="Overview").click()
        expect(page.get_by_role("alert")).to_contain_text("The findings store is unavailable")


def test_page_works_behind_a_path_prefix(browser, hop):
    base = hop.admin_url + "/tools/spanguard/"
    with browser.new_context() as context:
        page = context.new_page()

        def proxy(route):
            if route.request.url.startswith(base):
                url = route.request.url.replace(base, hop.admin_url + "/")
                route.fulfill(response=route.fetch(url=url))
            else:
                route.abort()

        page.route("**/*", proxy)
        page.goto(base)
        page.get_by_role("link", name="Show the broken trace").click()
        expect(page.locator("[data-role=gap] .bar")).to_have_css("position", "absolute")
        expect(page.locator(".command")).to_contain_text(f"--url {base.rstrip('/')}")


def test_token_is_given_as_the_browsers_password(browser, tmp_path):
    credentials = {"username": "anyone", "password": "sesame"}
    with Hop(tmp_path, "--admin-token", "sesame") as hop:
        assert hop.get("/").status_code == hop.get("/page.json").status_code == 401
        url = hop.admin_url + "/"
        with visit(browser, url, allowed=["401"], http_credentials=credentials) as page:
            expect(page.get_by_role("main")).to_contain_text("Waiting for agent runs")
            page.route("**/api/**", lambda route: route.fulfill(status=401, json={"detail": "no"}))
            page.get_by_role("link", name="Findings").click()
            expect(page.get_by_role("alert")).to_contain_text("A token is needed")


def test_another_origin_can_neither_read_nor_post(browser, hop, tmp_path):
    target = hop.admin_url + "/api/rejected/resend"
    form = f'<form method="post" action="{target}"><button>Send</button></form>'
    (tmp_path / "index.html").write_text(form)
    port = free_port()
    command = [sys.executable, "-m", "http.server", "-b", LOOPBACK, "-d", tmp_path, port]
    status = "([url, method]) => fetch(url, {method}).then(r => r.status, () => 'blocked')"
    calls = [[hop.admin_url + "/api/findings", "GET"], [target, "POST"]]
    other = Process(command, tmp_path / "other.log", ready=lambda: is_listening(port))
    with other, browser.new_context() as context:
        page = context.new_page()
        page.goto(hop.admin_url)
        assert [page.evaluate(status, call) for call in calls] == [200, 200]
        page.goto(f"http://{LOOPBACK}:{port}")
        assert [page.evaluate(status, call) for call in calls] == ["blocked", "blocked"]
        # A form needs no permission from the browser, so the hop must refuse it itself.
        with page.expect_response(target) as answer:
            page.get_by_role("button").click()
        assert answer.value.status == 403
