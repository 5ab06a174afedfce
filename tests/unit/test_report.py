"""`spanguard check`'s table, its gate and its formats for CI."""

import json
import re
from xml.etree import ElementTree

import pytest

from tests.support.shapes import agent, chat, one_call, request, tool, trace

BLIND = agent(0, 900, chat(5, 890, content=False))
LATE = agent(0, 900, chat(5, 300, calls=["c1"]), tool(305, 500, "c1"), tool(305, 500, "c1"))


def runs(whole=0, lost=0, *others, **options) -> bytes:
    shapes = [
        one_call(spanned=n < whole, call=f"call_{n:024}", **options) for n in range(whole + lost)
    ]
    return request([sent for shape in (*shapes, *others) for sent in trace(shape)])


def test_the_table_comes_first_and_one_example_stands_for_its_group(check):
    status, out, _ = check(runs(60, 20) + runs(5, name="clerk"))
    table = [re.split(r"\s{2,}", line.strip()) for line in out.splitlines()[1:4]]
    assert status == 1
    assert table[0][:5] == ["shop / planner", "80", "75%", "20", "4.3 s"]
    assert table[1][:4] == ["search", "80", "75%", "20"]
    assert table[2] == ["shop / clerk", "5", "100%"]
    assert "20 x tool_span_lost of search in shop / planner, such as:" in out
    assert out.count("[lost] search") == 1
    assert check(runs(60, 20), "--all")[1].count("[lost] search") == 20


def test_one_broken_run_among_many_does_not_round_to_all_whole(check):
    assert "100%" not in check(runs(2500, 1))[1].splitlines()[1]


@pytest.mark.parametrize(
    ("content", "statuses"),
    [
        (runs(2), [0, 0, 0]),
        (runs(2, 0, BLIND), [0, 0, 1]),
        (runs(2, 0, LATE), [0, 1, 1]),
        (runs(2, 1), [1, 1, 1]),
    ],
    ids=["ok", "inconclusive", "warning", "error"],
)
def test_fail_on(check, content, statuses):
    levels = "error", "warning", "inconclusive"
    assert [check(content, "--fail-on", level)[0] for level in levels] == statuses


def test_min_runs(check):
    assert check(runs(3), "--min-runs", "3")[0] == 0
    status, out, _ = check(runs(2, 1), "--min-runs", "4")
    assert status == 3
    assert "3 run(s) are fewer than --min-runs 4" in out


@pytest.mark.parametrize(("most", "status"), [("0.1", 0), ("10%", 0), ("9%", 1), ("0", 1)])
def test_max_loss_rate(check, most, status):
    assert check(runs(18, 2), "--max-loss-rate", most)[0] == status


def test_a_loss_rate_excuses_no_other_error(check):
    cut_off = agent(
        0, 310, chat(5, 300, calls=["c1"]), tool(305, 2000, "c1"), chat(2005, 2900, gets=["c1"])
    )
    assert check(runs(18, 1, cut_off), "--max-loss-rate", "50%")[0] == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_baseline_fails_only_what_is_new_or_worse(check, tmp_path, encoding):
    baseline = tmp_path / "earlier.json"
    baseline.write_text(check(runs(8, 2), "--format", "json")[1], encoding)

    def against(content):
        return check(content, "--baseline", str(baseline))[:2]

    assert [against(runs(*counts))[0] for counts in ((8, 2), (16, 4), (10, 0))] == [0, 0, 0]
    status, out = against(runs(6, 4))
    assert status == 1
    assert "tool_span_lost of search: 4 in 10 run(s), up from 2 in 10" in out
    status, out = against(runs(8, 2) + runs(9, 1, name="clerk"))
    assert status == 1
    assert "shop / clerk: tool_span_lost of search: 1 in 10 run(s), which is new" in out
    assert "shop / planner: " not in out


def test_a_baseline_that_is_no_report_is_refused(check, tmp_path):
    (baseline := tmp_path / "earlier.json").write_text("{}")
    status, _, error = check(runs(1), "--baseline", str(baseline))
    assert status == 2
    assert "it is not what `check --format json` writes" in error


def test_junit_has_a_failure_for_each_fault_and_skips_what_was_not_seen(check):
    blind = agent(0, 900, chat(5, 890, content=False), name="blind")
    content = runs(3, 2, name="a<b>\x00") + runs(2, 0, blind, name="clerk")
    root = ElementTree.fromstring(check(content, "--format", "junit")[1])
    assert [root.get(key) for key in ("tests", "failures", "skipped")] == ["3", "1", "1"]
    assert root.find(".//failure").get("type") == "tool_span_lost"
    too_few = check(runs(1), "--format", "junit", "--min-runs", "2")[1]
    assert ElementTree.fromstring(too_few).get("failures") == "1"


def test_a_name_cannot_add_a_github_command(check):
    out = check(runs(3, 2, service="a,b\n::stop-commands::%0A"), "--format", "github")[1]
    error, notice = out.splitlines()
    assert error.startswith(r"::error title=spanguard%3A a%2Cb\n%3A%3Astop-commands%3A%3A%250A")
    assert notice.endswith("Runs: 3 ok, 2 violated, 0 inconclusive.")


@pytest.mark.parametrize("form", ["text", "json", "html", "junit", "github"])
def test_no_format_holds_a_message(check, form):
    status, out, _ = check(runs(1, 1), "--format", form, "--all", "--explain")
    assert status == 1
    assert "tool_span_lost" in out
    assert "private question" not in out
    assert "Sunny" not in out


def test_json_has_the_table_and_the_gate(check):
    summary = json.loads(check(runs(3, 1), "--format", "json")[1])["summary"]
    assert (summary["loss_rate"], summary["gate"]["status"]) == (0.25, 1)
    assert [(row["tool"], row["runs"], row["whole"]) for row in summary["rows"]] == [
        (None, 4, 3),
        ("search", 4, 3),
    ]


@pytest.mark.parametrize("flag", ["--service=bank", "--since=1h", "--trace=12", "--limit=1"])
def test_a_flag_that_chooses_traces_is_not_ignored_for_files(check, flag):
    status, _, error = check(runs(2), flag)
    assert status == 2
    assert "need --from" in error
