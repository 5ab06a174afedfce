"""Fills a hop, and looks at its page."""

import json
import sys
import time
from contextlib import closing, contextmanager

import pytest

from spanguard.store.findings import Store
from spanguard.store.records import DAY, Limits
from tests.support.rig import Rig
from tests.support.senders import post
from tests.support.shapes import EPOCH, new_id, one_call, request, trace
from tests.support.tools import run

QUIET = (
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
)
QUICK = ("--settle", "100ms", "--grace", "500ms")


@contextmanager
def visit(browser, url, *, allowed=(), **options):
    """Open `url`. Fail on a console error that is not allowed, or a request outside its base."""
    base, problems = url.partition("#")[0], []
    with browser.new_context(**options) as context:
        page = context.new_page()
        page.on("console", lambda said: said.type == "error" and problems.append(said.text))
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("request", lambda sent: sent.url.startswith(base) or problems.append(sent.url))
        page.clock.install()
        page.goto(url)
        yield page
    assert [text for text in problems if not any(part in text for part in allowed)] == []


def body(*tops, service="shop", **resource) -> bytes:
    """A request with a trace for each. `resource` is as for `request`."""
    spans = [sent for top in tops for sent in trace(top)]
    for sent in spans:
        sent.shape.service = service
    return request(spans, **resource)


def send(hop, *tops, headers=None, **resource):
    post(hop, body(*tops, **resource), headers).raise_for_status()


def findings(hop, **filters):
    return hop.get("/api/findings", limit=100, **filters).json()["findings"]


def link(hop, **filters):
    return f"{hop.admin_url}/#/findings/{findings(hop, **filters)[0]['id']}"


def stretch(page, selector, whole_ms):
    """Where an element lies on the time line, in milliseconds."""
    drawn = page.locator(selector).bounding_box()
    line = page.locator(".axis .track").bounding_box()
    start = drawn["x"] - line["x"]
    edges = [x * whole_ms / line["width"] for x in (start, start + drawn["width"])]
    return pytest.approx(edges, abs=3)


@contextmanager
def earlier(directory, hours, **settings):
    """A hop that ran so long ago, in the data folder of a `Hop` in `directory`."""
    (folder := directory / "data").mkdir(exist_ok=True)
    then = time.time() - hours * 3600
    rig = Rig(folder, started=then - EPOCH / 1e9, **settings)
    yield rig
    rig.wait(60)
    totals = {who: counts.totals() for who, counts in rig.pipeline.tally.agents.items()}
    limits = Limits(7 * DAY, 10**6, 2**29)
    with closing(Store(folder / "findings.db", limits, 1, lambda: then)) as store:
        store.record_totals(totals, {})
    rig.restart()
    rig.spool.close()


def runs(*, whole=0, lost=0, **options):
    return [
        one_call(spanned=n < whole, call=f"call_{new_id(12).hex()}", **options)
        for n in range(whole + lost)
    ]


def judged(hop, count):
    """Wait until the page's figures have this many runs."""

    def counted():
        return sum(hop.get("/api/overview", since="7d").json()["totals"]["runs"].values())

    hop.wait_until(lambda: counted() == count, what=f"{count} runs")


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
