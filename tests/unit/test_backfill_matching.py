import pytest
from opentelemetry.proto.trace.v1.trace_pb2 import Status

from spanguard.backfill import matching
from spanguard.backfill.rows import Row
from spanguard.backfill.spans import request_for, tenant_named
from spanguard.otlp.tenants import tenant_of
from spanguard.store.findings import Store
from spanguard.store.journal import JournalEntry, encode
from spanguard.store.records import Limits, to_record
from tests.support.rig import Rig, findings, marks
from tests.support.shapes import EPOCH, agent, call_id, chat, one_call, trace

MS = 10**6
HOUR = 3_600_000


def row(call, start=305, end=500, tool="search", failed=False):
    return Row(call_id(call), EPOCH + start * MS, EPOCH + end * MS, tool, failed)


def lost(call, at=0, tool="search"):
    """A run whose call is missing from 300 to 505 ms after `at`."""
    asks = chat(at + 5, at + 300, calls=[f"{call}:{tool}"])
    return trace(agent(at, at + 900, asks, chat(at + 505, at + 895, gets=[call])))


@pytest.fixture
def store(tmp_path):
    made = Store(tmp_path / "findings.db", Limits(10**12, 1000, 2**24), 1, lambda: 100.0)
    yield made
    made.close()


@pytest.fixture
def outcomes(store):
    """Give each row's outcome, or the number of the trace whose finding it matches."""

    def run(traces, rows, resolved=()):
        found = [to_record(finding) for spans in traces for finding in findings(spans)]
        closed = [(found[number], "late_span") for number in resolved]
        outlines = encode([])
        store.write(
            [
                encode(
                    [
                        JournalEntry(1, found, [], outlines, 0),
                        JournalEntry(2, [], closed, outlines, 0),
                    ]
                )
            ]
        )
        return [
            found.index(to_record(m.finding)) if m.outcome == "matched" else m.outcome
            for m in matching.match(rows, store, 250 * MS)
        ]

    return run


@pytest.fixture
def verdict(store):
    """Match a row against a run of three hours, whose call is missing for 2 s near its end."""
    asks = chat(3 * HOUR - 5000, 3 * HOUR, calls=["c1:search"])
    answers = chat(3 * HOUR + 2000, 3 * HOUR + 3000, gets=["c1"])
    rig = Rig()
    rig.send(trace(agent(0, 3 * HOUR + 3000, asks, answers)))
    rig.wait(60)
    store.write([encode(rig.entries())])

    def run(after, tool="search"):
        start = 3 * HOUR + round(after)
        (m,) = matching.match([row("c1", start + 10, start + 1900, tool)], store, 250 * MS)
        return m.outcome, m.outside_gap, m.reason, m.offset_seconds

    return run


@pytest.mark.parametrize("hours", [2, -2, 5.75, -9.5, 24])
def test_a_row_that_is_off_by_a_zone_is_held_back_even_within_a_long_run(verdict, hours):
    assert verdict(hours * HOUR) == ("held_back", True, "outside_run", hours * 3600)


@pytest.mark.parametrize("after", [5000, 2 * HOUR + 60_000, -365 * 24 * HOUR])
def test_a_row_that_no_zone_explains_is_held_back_without_one(verdict, after):
    assert verdict(after) == ("held_back", True, "outside_run", None)


def test_a_call_may_start_while_its_turn_still_streams(verdict):
    assert verdict(-3000) == ("matched", True, None, None)


def test_a_row_of_another_tool_is_held_back(verdict):
    assert verdict(0, "refund") == ("held_back", False, "other_tool", None)
    assert verdict(0, "\uff33earch") == verdict(0, "") == ("matched", False, None, None)


def test_a_row_that_is_held_back_does_not_displace_the_right_one(outcomes):
    rows = [row("c1", 2 * HOUR + 305, 2 * HOUR + 500), row("c1"), row("c1", 400, 500, "refund")]
    assert outcomes([lost("c1")], rows) == ["held_back", 0, "held_back"]


def test_a_unique_id_matches_once(outcomes):
    rows = [row("c1"), row("c2"), row("c2"), row("c3"), row("c4")]
    found = outcomes([lost("c1"), lost("c2"), lost("c3")], rows, resolved=[2])
    assert found == [0, 1, "already_done", "already_done", "unmatched"]


def test_the_last_attempt_at_a_call_is_taken(outcomes):
    rows = [row("c1", 400, 500), row("c1", 305, 390, failed=True)]
    assert outcomes([lost("c1")], rows) == [0, "already_done"]


def test_a_repeating_id_is_told_apart_by_time_and_tool(outcomes):
    traces = [lost("call_1"), lost("call_1", 60_000), lost("call_1", 60_000, "refund")]
    rows = [
        row("call_1", 60_305, 60_500, "refund"),
        row("call_1"),
        row("call_1", 30_305, 30_500),
        row("call_1", 60_310, 60_490, ""),
    ]
    assert outcomes(traces, rows) == [2, 0, "unmatched", "ambiguous"]


def test_two_rows_that_could_be_one_call_are_ambiguous(outcomes):
    rows = [row("call_1"), row("call_1", 320, 480)]
    assert outcomes([lost("call_1")], rows) == ["ambiguous", "ambiguous"]


def test_a_row_does_not_move_on_to_another_finding_with_its_id(outcomes):
    traces = [lost("c1"), lost("c1", 60_000)]
    rows = [row("c1"), row("c1", 30_001, 30_100)]
    assert outcomes(traces, rows, resolved=[0]) == ["already_done", "ambiguous"]


def test_a_common_id_is_searched_in_parts(outcomes, monkeypatch):
    monkeypatch.setattr(matching, "MAX_CANDIDATES", 3)
    starts = range(0, 200_000, 10_000)
    rows = [row("call_1", at + 305, at + 500) for at in starts]
    assert outcomes([lost("call_1", at) for at in starts], rows) == list(range(20))


@pytest.mark.parametrize(
    "headers", [{"a": "x,%2C"}, {"a": "", "b": "y"}, {"a": "1,2", "b": "%25 %41"}, {"a": ""}]
)
def test_a_tenant_gets_its_headers_back(headers):
    tenant = tenant_of(list(headers), headers)
    assert tenant_named(tenant.name, list(headers)) == tenant


@pytest.mark.parametrize("remembered", [True, False])
@pytest.mark.parametrize(("call", "start"), [("c1", 305), ("call_1", 305), ("c1", 3_600_000)])
def test_a_backfilled_span_raises_nothing_and_is_not_marked(remembered, call, start):
    calls = [call, "c2"]
    spans = trace(agent(0, 900, chat(5, 300, calls=calls), chat(505, 895, gets=calls)))
    rig = Rig()
    if remembered:
        rig.send(spans)
        rig.wait(60)
    before = rig.raised(), rig.verdicts()
    (finding,) = [f for f in findings(spans) if f.call_id == call_id(call)]
    rig.send(request_for([(finding, row(call, start, start + 100, failed=True))]))
    rig.wait_for_good()
    made = rig.spans()[-1]
    assert (rig.raised(), rig.verdicts()) == before
    assert rig.resolved() == [("tool_span_lost", "backfill")] * remembered
    assert marks(made) == {"spanguard.backfilled": True}
    assert made.parent_span_id == spans[-1].span.span_id
    assert made.status == Status(code=Status.STATUS_CODE_ERROR)


def test_a_backfilled_span_is_not_taken_for_another_runs_detached_span():
    (forgotten,) = findings(trace(one_call(spanned=False)))
    rig = Rig()
    rig.send(request_for([(forgotten, row("c1"))]))
    rig.wait(1800)
    rig.send(trace(one_call(spanned=False)))
    rig.wait_for_good()
    assert rig.raised() == ["tool_span_lost"]
