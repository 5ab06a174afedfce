"""A running hop and its data folder: full, damaged, deleted, shared, and synced."""

import random
import re
import resource
import shutil
import sqlite3
import subprocess
from contextlib import closing, suppress

import pytest

from tests.support.processes import Hop, ProcessExited, http, wait_until
from tests.support.shapes import one_call, request, span, trace
from tests.support.sink import PROTOBUF

QUICK = ("--settle", "50ms", "--grace", "200ms", "--drain-timeout", "2s")


@pytest.fixture
def hop(tmp_path, sink):
    hop = Hop(tmp_path, "--forward", sink.url("http/protobuf"), *QUICK)
    yield hop
    hop.kill()


def post(hop, spans):
    url = hop.url("http/protobuf") + "/v1/traces"
    return http.post(url, content=request(spans), headers={"Content-Type": PROTOBUF})


def heavy(text="x"):
    return trace(span("GET", 0, 9, attributes={"text": text * 200_000}))


def ids(spans):
    return {getattr(sent, "span", sent).span_id for sent in spans}


def counters(hop):
    ours = (s for s in hop.metrics() if re.fullmatch("spanguard_.*_total", s.name))
    return {(s.name, *s.labels.items()): s.value for s in ours}


def send_until_refused(hop, taken):
    for _ in range(500):
        if (answer := post(hop, spans := heavy())).status_code != 200:
            return answer
        taken += spans
    raise AssertionError("the hop never refused")


def expect_recovery(hop, sink, taken):
    spans = heavy()
    hop.wait_until(lambda: hop.is_ready() and post(hop, spans).status_code == 200)
    hop.wait_until(lambda: hop.metric("spanguard_spans_held") == 0, 40)
    assert ids(sink.spans()) == ids(taken + spans)
    assert hop.metric("spanguard_spool_damaged_total") == 0


@pytest.fixture
def volume(hop):
    """The data folder as a file system of 24 MiB."""
    hop.data_dir.mkdir()
    command = ["mount", "-t", "tmpfs", "-o", "size=24m", "tmpfs", hop.data_dir]
    if not shutil.which("mount") or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("mounting a tmpfs is not permitted here")
    yield hop.data_dir
    subprocess.run(["umount", "--lazy", hop.data_dir], check=True)


def test_a_volume_that_something_else_fills_gives_retryable_refusals(hop, sink, volume):
    taken = []
    hop.start()
    sink.fail()
    for _ in range(10):
        post(hop, spans := heavy()).raise_for_status()
        taken += spans
    with suppress(OSError):
        (volume / "filler").write_bytes(bytes(24 << 20))
    refusal = send_until_refused(hop, taken)
    assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "1")
    assert hop.get("/healthz").status_code == 200
    (volume / "filler").unlink()
    sink.recover()
    expect_recovery(hop, sink, taken)


def test_a_backlog_that_fills_the_volume_drains_by_itself_after_a_crash(hop, sink, volume):
    taken = []
    hop.start()
    sink.fail()
    while len(taken) < 70:
        assert b"the volume is full" in send_until_refused(hop, taken).content
        wait_until(lambda: hop.metric("spanguard_backlog_bytes") > len(taken) * 200_000)
    hop.kill()
    sink.recover()
    hop.start()
    expect_recovery(hop, sink, taken)


@pytest.mark.parametrize("crash", [False, True])
def test_while_writes_fail_senders_retry_and_no_counter_runs_ahead(hop, sink, crash):
    hop.start()
    sink.delay = 0.5
    post(hop, taken := trace(one_call())).raise_for_status()
    unlimited = resource.prlimit(hop.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(hop.pid, resource.RLIMIT_FSIZE, (4096, unlimited[1]))
    refusal = post(hop, heavy())
    assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "1")
    hop.wait_until(sink.spans)
    assert (hop.is_ready(), hop.metric("spanguard_spool_writable")) == (False, 0)
    assert hop.metric("spanguard_disk_free_bytes") == 0
    shown = counters(hop)
    if crash:
        hop.kill()
        hop.start()
    else:
        resource.prlimit(hop.pid, resource.RLIMIT_FSIZE, unlimited)
    now = counters(hop)
    assert [series for series, value in shown.items() if now[series] < value] == []
    expect_recovery(hop, sink, taken)
    assert hop.metric("spanguard_runs_total") == 1


def test_damage_that_is_met_while_running_is_dealt_with_by_the_next_start(hop, sink):
    hop.start()
    sink.fail()
    sent = {letter: heavy(letter) for letter in "abc"}
    for number, spans in enumerate(sent.values(), 1):
        post(hop, spans)
        hop.wait_until(lambda n=number: hop.metric("spanguard_backlog_bytes") > n * 200_000)
    assert hop.terminate() == 0
    spool = hop.data_dir / "spool.db"
    spool.write_bytes(spool.read_bytes().replace(b"b" * 30_000, random.randbytes(30_000)))
    sink.recover()
    with suppress(ProcessExited):
        hop.start()
    wait_until(lambda: not hop.running)
    assert (hop.kill(), "the spool is damaged" in hop.output()) == (1, True)
    hop.start()
    hop.wait_until(lambda: hop.metric("spanguard_spans_held") == 0)
    assert ids(sink.spans()) == ids(sent["a"] + sent["c"])
    assert hop.metric("spanguard_spans_dropped_total", reason="damaged") == 1
    assert f"has been set aside in {hop.data_dir}/damaged-" in hop.output()


def test_a_hop_whose_spool_is_deleted_delivers_what_it_holds_and_stops(tmp_path, sink):
    with Hop(tmp_path, "--forward", sink.url("http/protobuf")) as hop:
        post(hop, spans := trace(one_call())[:2])
        (hop.data_dir / "spool.db").unlink()
        wait_until(lambda: not hop.running)
        assert (hop.kill() > 0, ids(sink.spans())) == (True, ids(spans))
        assert "spool.db was deleted while the hop ran" in hop.output()


def test_the_folder_is_private_has_one_user_and_knows_its_format(hop, tmp_path):
    def refusal():
        second = Hop(tmp_path)
        ended = subprocess.run(second.command, capture_output=True, text=True, timeout=60)
        assert (ended.returncode > 0, "Traceback" in ended.stderr) == (True, False)
        return ended.stderr

    hop.start()
    assert not any(path.stat().st_mode & 0o077 for path in (hop.data_dir, *hop.data_dir.iterdir()))
    assert "another spanguard is using" in refusal()
    hop.terminate()
    with closing(sqlite3.connect(hop.data_dir / "spool.db")) as database:
        database.execute("PRAGMA user_version = 99")
    assert "has format 99" in refusal()


def test_a_request_is_synced_before_it_is_acknowledged(tmp_path, sink):
    calls = tmp_path / "calls"
    traced = "trace=pwrite64,fsync,fdatasync,write,writev,sendto,sendmsg"
    strace = ("strace", "-fy", "--seccomp-bpf", "-s", "40000", "-e", traced, "-o", calls)
    with Hop(tmp_path, "--forward", sink.url("grpc"), wrapper=strace) as hop:
        assert post(hop, trace(span("a needle", 0, 9))).status_code == 200
    steps = {
        "written": r"pwrite64\(\d+<[^>]*spool.db-wal>.*a needle",
        "synced": r"sync\(\d+<[^>]*spool.db-wal>",
        "acknowledged": r"HTTP/1.1 200 OK.*x-protobuf",
    }
    lines = calls.read_text().splitlines()
    seen = [step for line in lines for step, call in steps.items() if re.search(call, line)]
    assert seen[seen.index("written") :][:3] == list(steps)


def test_rules_are_reloaded_without_a_restart(tmp_path):
    config = tmp_path / "settings.yaml"
    config.write_text("rules: []")
    with Hop(tmp_path, "--config", config, *QUICK) as hop:
        config.write_text("rules: [{exempt_tools: [search]}]")
        hop.wait_until(lambda: "loaded 1 rule(s)" in hop.output())
        post(hop, trace(one_call(spanned=False)))
        hop.wait_until(lambda: hop.metric("spanguard_tool_calls_total", outcome="exempt") == 1)
        assert hop.metric("spanguard_findings_total") == 0
