import gzip
import io
import json

import pytest
from dateutil import tz

from spanguard.backfill.logs import LogError, read_log
from spanguard.backfill.rows import Row
from spanguard.backfill.times import TimeFormat, Unclear, nanoseconds

# 2026-09-21T14:13:20Z
T = 1_790_000_000 * 10**9
MS = 10**6
BERLIN = TimeFormat(tz.gettz("Europe/Berlin"))
ROWS = [
    Row("call_a", T + 305 * MS, T + 500 * MS, "search", False),
    Row("call_b", T + 1000 * MS, T + 2500 * MS, "réfund", True),
]
CSV = (
    "call_id,start,end,tool,error\n"
    "call_a,1790000000.305,1790000000.5,search,\n"
    "call_b,2026-09-21T14:13:21Z,2026-09-21T14:13:22.5Z,réfund,card 4242 declined\n"
)
RECORDS = [
    {"call_id": "call_a", "start": 1790000000.305, "end": T + 500 * MS, "tool": "search"},
    {"toolCallId": "call_b", "Start Time": 1790000001, "ended_at": "1790000002500"}
    | {"tool_name": "réfund", "error": {"message": "declined"}},
]


def read(content, **time_format):
    content = content if isinstance(content, bytes) else content.encode()
    return list(read_log(io.BufferedReader(io.BytesIO(content)), TimeFormat(**time_format)))


FORMS = {
    "csv": CSV,
    "tabs": CSV.replace(",", "\t"),
    "pipes with spaces": CSV.replace(",", " | "),
    "semicolons and decimal commas": CSV.replace(",", ";").replace(".", ","),
    "gzip": gzip.compress(CSV.encode()),
    "bom and crlf": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "cr": CSV.replace("\n", "\r"),
    "utf-16": CSV.encode("utf-16"),
    "utf-16 without a bom": CSV.encode("utf-16-be"),
    "colours and padding": CSV.replace("call_a", "\x1b[32mcall_a\x1b[0m").replace("_b", "_b\0\0"),
    "header case": CSV.replace("call_id,start,end", " Call ID , START (UTC),End-Time"),
    "title and empty rows": "Tool calls, September\n\n,,\n" + CSV.replace("\n", "\n,,,,\n\n"),
    "joined files": CSV.replace("call_b", "\ufeffcall_id,start,end,tool,error\ncall_b"),
    "json lines": "\n\n".join(map(json.dumps, RECORDS)),
    "json lines in utf-16": "\r\n".join(map(json.dumps, RECORDS)).encode("utf-16"),
    "array": json.dumps(RECORDS),
    "indented array": json.dumps(RECORDS, indent=2),
    "indented objects": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "wrapped": json.dumps({"total": 2, "items": RECORDS}),
    "wrapped and indented": json.dumps({"total": 2, "items": RECORDS}, indent=1),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_log_gives_the_same_rows(form):
    assert [row for _, row in read(FORMS[form])] == ROWS


def test_invalid_rows_are_named_by_their_line():
    lines = [
        "A title",
        "call_id,start,end,error",
        'a,1790000000,1790000001,"two\nlines"',
        ",1790000000,1790000001",
        "b,soon,1790000001",
        "c,1790000002,1790000001",
        "d,1790000000,5,1790000001,5",
        "e,1790000000",
        '"f"g,1790000000,1790000001',
    ]
    assert read("\n".join(lines)) == [
        (3, Row("a", T, T + 10**9, "", True)),
        (5, "no call_id"),
        (6, "start 'soon' is not a time"),
        (7, "end is before start"),
        (8, "5 cells under a header of 4"),
        (9, "no end"),
        (10, "a quote is out of place"),
    ]


def test_json_is_numbered_by_line_too():
    good = json.dumps(RECORDS[0])
    assert read(f'{good}\n{{"call_id": \n\n7\n{good}') == [
        (1, ROWS[0]),
        (2, "not valid JSON"),
        (4, "not a JSON object"),
        (5, ROWS[0]),
    ]
    assert read(f"[\n{good},\n\n{{}}\n]") == [(2, ROWS[0]), (4, "no call_id, start, end")]


def test_a_log_that_starts_with_a_cut_line_is_still_read():
    good = json.dumps(RECORDS[0])
    for cut in ('0, "tool": "x"}', '{"call_id": "x",'):
        assert read(f"{cut}\n{good}\n") == [(1, "not valid JSON"), (2, ROWS[0])]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (" \n", "empty"),
        ("call_id,start,duration\n", "no column for end"),
        (bytes(range(256)) * 4, "neither JSON nor CSV"),
        (gzip.compress(CSV.encode())[:-12], "ended before"),
        ('call_id,start,end\n"a,1,2\nb,1,2\n', "line 2: a quote is not closed"),
        ('[\n{"call_id": "a"},\n{"call_id":', "line 3: not valid JSON"),
        ("call_id,start,end\n\na,2026-09-21 14:13:20,1790000001", "line 3: start .* --timezone"),
    ],
)
def test_an_unusable_log_says_why(content, cause):
    with pytest.raises(LogError, match=cause):
        read(content)


@pytest.mark.parametrize("word", ["", "false", "FALSE", "0", "null", "None", "N/A", "no"])
def test_words_for_no_error(word):
    assert not read(f"call_id,start,end,error\na,1790000000,1790000001,{word}")[0][1].failed


@pytest.mark.parametrize(
    "written",
    [
        "1790000000.25",
        "1790000000,25",
        "1790000000250",
        "1790000000250000",
        "1790000000250000000",
        "1.79000000025E+9",
        "1,790,000,000.25",
        "1.790.000.000,25",
        "1 790 000 000 250",
        "2026-09-21T14:13:20.25Z",
        "2026-09-21t14:13:20.250000000z",
        "2026-09-21 16:13:20,250+02:00",
        "2026-09-21 14:13:20.25+00",
        "2026-09-21 16:13:20.25 +0200 CEST",
        "2026-09-21T16:13:20.25+02:00[Europe/Berlin]",
        "2026/09/21 14:13:20.25 UTC",
        "20260921T141320.25Z",
        "21.09.2026 16:13:20,25 +02:00",
        "9/21/2026 2:13:20.25 PM GMT",
        "Mon, 21 Sep 2026 14:13:20.25 GMT",
        "21/Sep/2026:14:13:20.25 +0000",
        "Sep 21, 2026 @ 14:13:20.250 Z",
        "Mon Sep 21 2026 16:13:20.25 GMT+0200 (Central European Summer Time)",
    ],
)
def test_spellings_of_one_time(written):
    assert nanoseconds(written, TimeFormat()) == T + 250 * MS


def test_nanoseconds_are_kept():
    assert nanoseconds("2026-09-21T14:13:20.123456789Z", TimeFormat()) == T + 123456789
    line = '{"call_id": "a", "start": 1790000000.123456789, "end": 1790000001}'
    assert read(line)[0][1].start_unix_nano == T + 123456789


@pytest.mark.parametrize(
    ("written", "time_format", "flag"),
    [
        ("2026-09-21 14:13:20", TimeFormat(), "--timezone"),
        ("2026-09-21 14:13:20 IST", TimeFormat(), "--timezone"),
        ("2026-09-21 14:13:20 EST", BERLIN, "--timezone"),
        ("01/02/2026 10:00:00Z", TimeFormat(), "--day-first"),
        ("26-09-21 10:00:00Z", TimeFormat(), "--day-first"),
    ],
)
def test_an_unclear_time_is_not_guessed(written, time_format, flag):
    with pytest.raises(Unclear, match=flag):
        nanoseconds(written, time_format)


@pytest.mark.parametrize(
    ("written", "time_format", "meant"),
    [
        ("2026-09-21 16:13:20", BERLIN, "2026-09-21T14:13:20Z"),
        ("20260921161320", BERLIN, "2026-09-21T14:13:20Z"),
        ("2026-10-25 02:30:00 CET", BERLIN, "2026-10-25T01:30:00Z"),
        ("01/02/2026 10:00:00Z", TimeFormat(day_first=True), "2026-02-01T10:00:00Z"),
        ("01/02/2026 10:00:00Z", TimeFormat(day_first=False), "2026-01-02T10:00:00Z"),
        ("2026/01/02 10:00:00Z", TimeFormat(day_first=True), "2026-01-02T10:00:00Z"),
        ("1 Feb 2026 10:00:00Z", TimeFormat(), "2026-02-01T10:00:00Z"),
    ],
)
def test_options_settle_a_time(written, time_format, meant):
    assert nanoseconds(written, time_format) == nanoseconds(meant, TimeFormat())


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        ("1.79E+12", "lost its last digits"),
        ("46286.59", "since 1970"),
        ("14:13:20", "lacks a part"),
        ("2026-09-21", "lacks a part"),
        ("2026-10-25 02:30:00", "change of the clocks"),
        ("2026-13-45T10:00:00Z", "not a time"),
        ("0001-01-01T00:00:00Z", "between the years"),
        ("9" * 400, "not a time"),
    ],
)
def test_what_is_no_time(written, cause):
    with pytest.raises(ValueError, match=cause):
        nanoseconds(written, BERLIN)
