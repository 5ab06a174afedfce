"""A damaged spool is set aside and said so, and what is readable in it is delivered."""

import random
import shutil
import sqlite3
from contextlib import closing, contextmanager

import pytest

from spanguard.detector.window import Window
from spanguard.metrics.exposition import held
from spanguard.otlp.requests import validated
from spanguard.otlp.signals import TRACES
from spanguard.otlp.tenants import NO_TENANT
from spanguard.server.startup import open_pipeline
from spanguard.settings.load import load
from spanguard.spool.database import FORMAT, PAGE_SIZE, Damaged, FormatError, Spool, is_damage
from spanguard.spool.folder import Folder, FolderError
from tests.support.shapes import request, span, trace

BATCHES = 40


@contextmanager
def started(path):
    with closing(Folder(str(path))) as folder:
        pipeline = open_pipeline(load({"disk_limit": "1GiB"}, {}), folder)
        with closing(pipeline.spool):
            yield pipeline, folder


def store(pipeline, folder, number, size=100_000):
    """Take one span, and return the text that tells it from the others."""
    text = f"span {number:04} " * (size // 10)
    body = request(trace(span("GET", 0, 9, attributes={"text": text})))
    requests = [validated(TRACES, NO_TENANT, body)]
    pipeline.admit(requests, pipeline.store(requests))
    folder.acknowledged = pipeline.inbox.last_row
    return text


def fill(pipeline, folder, batches=BATCHES, size=100_000):
    for number in range(batches):
        store(pipeline, folder, number, size)
        pipeline.drain()
        pipeline.checkpoint(final=True)


def waiting(pipeline):
    """Read the whole backlog, as the dispatcher would."""
    rows, after = [], 0
    while row := pipeline.spool.after("outbox", after):
        rows.append(row)
        after = row.id
    return rows


@pytest.fixture
def backlog(tmp_path):
    """The spool of a hop that stopped with a backlog."""
    with started(tmp_path) as (pipeline, folder):
        fill(pipeline, folder)
    return folder.spool


@pytest.fixture
def crashed(tmp_path, monkeypatch):
    """The same after a crash, when all of it is still in the write-ahead log."""
    monkeypatch.setattr("spanguard.spool.database._FOLD_PAGES", 1024)
    with started(tmp_path / "live") as (pipeline, folder):
        fill(pipeline, folder)
        return shutil.copytree(folder.path, tmp_path / "data") / "spool.db"


def overwrite(path, offset, content):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(content)


def noise(size):
    return random.Random(0).randbytes(size)


def truncate(path, size):
    path.write_bytes(path.read_bytes()[:size])


def recovered(spool):
    """Start, and start again if reading finds damage. Return the backlog and the counters."""
    for _ in range(2):
        with started(spool.parent) as (pipeline, folder):
            try:
                return waiting(pipeline), pipeline.counts
            except sqlite3.DatabaseError:
                folder.found_damage.touch()
    raise AssertionError("the rescued spool is damaged too")


def page_of(path, number):
    """The offset of a page that holds nothing but this span's text."""
    return path.read_bytes().index(f"span {number:04} ".encode() * 3270) // PAGE_SIZE * PAGE_SIZE


DAMAGE = {
    "garbage": (lambda path: path.write_bytes(noise(3 * PAGE_SIZE)), [0]),
    "header": (lambda path: overwrite(path, 0, noise(100)), [BATCHES]),
    "schema": (lambda path: overwrite(path, 100, noise(PAGE_SIZE - 100)), [BATCHES]),
    "truncated": (lambda path: truncate(path, path.stat().st_size // 2), range(10, 21)),
    "emptied": (lambda path: truncate(path, 0), [0]),
    "deleted": (lambda path: path.unlink(), [0]),
    "page": (lambda path: overwrite(path, page_of(path, 20), noise(PAGE_SIZE)), [BATCHES - 1]),
    "byte": (lambda path: overwrite(path, page_of(path, 20) + 999, b"!"), [BATCHES - 1]),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_spool_is_set_aside_and_the_rest_is_rescued(backlog, damage, caplog):
    spoil, survivors = DAMAGE[damage]
    spoil(backlog)
    rows, counts = recovered(backlog)
    assert len(rows) in survivors
    assert (held(counts, "traces"), counts["spool_damaged"]) == (len(rows), 1)
    [aside] = backlog.parent.glob("damaged-*")
    assert [path.name for path in aside.iterdir()] == ["spool.db"]
    assert f"set aside in {aside}; {len(rows)} spans" in caplog.text
    assert recovered(backlog)[1]["spool_damaged"] == 1


def test_what_could_not_be_rescued_is_counted_as_dropped(backlog):
    DAMAGE["byte"][0](backlog)
    _, counts = recovered(backlog)
    assert (counts["traces/received"], counts["traces/dropped/damaged"]) == (BATCHES, 1)


def test_damage_to_any_one_page_is_never_silent(backlog, tmp_path_factory):
    with started(backlog.parent) as (pipeline, _):
        sound = waiting(pipeline)
    for offset in range(0, 16 * PAGE_SIZE, PAGE_SIZE):
        copy = shutil.copytree(backlog.parent, tmp_path_factory.mktemp("copy"), dirs_exist_ok=True)
        overwrite(copy / "spool.db", offset, noise(PAGE_SIZE))
        rows, counts = recovered(copy / "spool.db")
        assert set(rows) <= set(sound)
        assert rows == sound or counts["spool_damaged"]
        assert held(counts, "traces") == len(rows)


def test_rows_beyond_an_unreadable_first_page_are_found_however_high_their_ids(tmp_path):
    with started(tmp_path) as (pipeline, folder):
        pipeline.outbox._last_row = 5_000_000
        fill(pipeline, folder, size=10_000)
    with started(tmp_path):
        pass
    content = folder.spool.read_bytes()
    for offset in range(0, len(content), PAGE_SIZE):
        if b"span 0000" in content[offset : offset + PAGE_SIZE] and offset > 5 * PAGE_SIZE:
            overwrite(folder.spool, offset, noise(PAGE_SIZE))
    assert len(recovered(folder.spool)[0]) == BATCHES - 3


@pytest.mark.parametrize("damage", ["emptied", "deleted"])
def test_the_log_is_rescued_when_its_database_is_gone(crashed, damage):
    DAMAGE[damage][0](crashed)
    assert len(recovered(crashed)[0]) == BATCHES


@pytest.mark.parametrize("cut", [0, 0.5])
def test_a_log_that_lost_its_end_is_noticed(crashed, cut, caplog):
    log = crashed.with_name("spool.db-wal")
    truncate(log, int(log.stat().st_size * cut))
    rows, counts = recovered(crashed)
    assert (len(rows) < BATCHES, counts["spool_damaged"]) == (True, 1)
    assert "because its log was damaged or deleted" in caplog.text
    assert recovered(crashed)[1]["spool_damaged"] == 1


def test_a_crash_alone_is_no_damage(crashed):
    rows, counts = recovered(crashed)
    assert (len(rows), counts["spool_damaged"]) == (BATCHES, 0)


def test_a_rescue_that_runs_out_of_disk_stops_the_start_and_is_done_again(backlog, monkeypatch):
    def insert_until_full(spool, table, rows):
        if rows[0].id > 5:
            raise sqlite3.OperationalError("database or disk is full")
        insert(spool, table, rows)

    insert = Spool.insert
    DAMAGE["header"][0](backlog)
    with monkeypatch.context() as patch:
        patch.setattr(Spool, "insert", insert_until_full)
        with pytest.raises(sqlite3.OperationalError, match="disk is full"):
            recovered(backlog)
    assert len(recovered(backlog)[0]) == BATCHES


def test_runs_from_before_the_damage_are_never_blamed(backlog):
    DAMAGE["header"][0](backlog)
    recovered(backlog)
    with started(backlog.parent) as (pipeline, _):
        assert (
            pipeline.detector._evaluator.gaps.find("", "traces", "shop", 1, 2, "") == "state_lost"
        )


def test_damage_in_the_journal_stops_the_next_commit(tmp_path):
    with closing(Spool(tmp_path / "spool.db", 2**20)) as spool:
        spool.add_to_journal(1, b"a finding")
    path = tmp_path / "spool.db"
    overwrite(path, path.read_bytes().index(b"a finding"), b"A")
    with closing(Spool(path, 2**20)) as spool:
        with pytest.raises(Damaged):
            spool.journal(0, 1)
        with pytest.raises(Damaged), spool.transaction():
            pass


def test_a_request_that_stops_the_hop_does_not_stop_every_start(tmp_path, monkeypatch):
    with started(tmp_path) as (pipeline, folder):
        text = store(pipeline, folder, 1)
    monkeypatch.setattr(Window, "admit", lambda *arguments: 1 / 0)
    with started(tmp_path) as (pipeline, folder):
        pipeline.checkpoint(final=True)
        [row] = waiting(pipeline)
        assert text.encode() in row.body
        assert (pipeline.counts["check_failures"], folder.failed.exists()) == (1, False)


def test_a_newer_format_stops_the_start_and_is_left_alone(backlog):
    with closing(sqlite3.connect(backlog)) as database:
        database.execute(f"PRAGMA user_version = {FORMAT + 1}")
    before = backlog.read_bytes()
    with pytest.raises(FormatError, match=f"has format {FORMAT + 1}, .* reads format {FORMAT}"):
        recovered(backlog)
    assert backlog.read_bytes() == before


def test_the_folder_is_private_and_has_one_user(tmp_path):
    tmp_path.chmod(0o755)
    with closing(Folder(str(tmp_path))):
        assert tmp_path.stat().st_mode & 0o777 == 0o700
        with pytest.raises(FolderError, match="another spanguard is using"):
            Folder(str(tmp_path))
    Folder(str(tmp_path)).close()


@pytest.mark.parametrize(
    ("statement", "damage"),
    [("SELECT * FROM inbox", True), ("COMMIT", False), ("SELECT abs(-1 << 63)", False)],
)
def test_a_plain_error_is_damage_only_if_a_part_of_the_schema_is_gone(statement, damage):
    with closing(sqlite3.connect("")) as database, pytest.raises(sqlite3.Error) as raised:
        database.execute(statement)
    assert (raised.value.sqlite_errorname, is_damage(raised.value)) == ("SQLITE_ERROR", damage)
