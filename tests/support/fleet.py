"""Replicas without sockets, on one clock that the test turns, with SQLite as their database."""

import itertools
from collections import Counter
from pathlib import Path

import sqlalchemy as sa

from spanguard.fleet.tables import FleetTables
from spanguard.server.sync_loop import ROUND_EVERY, retention
from spanguard.store import schema
from spanguard.store.database import Database
from tests.support.rig import Rig

SECONDS = {"grace": "6s", "settle": "1s", "max_hold": "20s", "remember": "60s"}


class Replica(Rig):
    """`cut_off` keeps it from the database; `down` stops its clock too."""

    def __init__(self, fleet: "Fleet", number: int, folder: Path | None, **settings) -> None:
        self.cut_off = self.down = False
        self.memory = 2**24
        self._fleet, self._number = fleet, number
        super().__init__(folder, **settings)
        # Long after the spans' own times, so that no downtime touches them.
        self.elapsed = 10**9

    def _start(self) -> None:
        super()._start()
        fleet = self._fleet
        self.detector = self.pipeline.detector
        self.detector.join_fleet(self._number, self.memory, self.pipeline.now)
        self.tables = FleetTables(
            fleet.database,
            self._number,
            retention(self.settings),
            lambda session: fleet.now + fleet.clock_error,
            lambda: fleet.now,
        )

    def round(self, *, leaving: bool = False) -> None:
        now = self.pipeline.now
        sent = self.detector.sync_request(now, stopping=leaving)
        sent.leaving = leaving
        self.detector.apply_remote(sent, None if self.cut_off else self.tables.exchange(sent), now)

    def stop(self) -> None:
        self.pipeline.drain()
        self.deliver()
        self.round(leaving=True)
        self.pipeline.checkpoint(final=True)
        self.down = True

    def start(self) -> None:
        self.crash()
        self.down = False

    @property
    def member(self):
        return self.detector._evaluator.member

    def metric(self, name: str) -> float:
        return self.detector.gauges(self.pipeline.now)[f"fleet_{name}"]


class Fleet:
    def __init__(self, folder: Path, size: int = 3, *, durable: bool = False, **settings) -> None:
        self.now = 10**6
        # The seconds by which the database's clock is ahead.
        self.clock_error = 0
        self.database = Database(folder / "fleet.db", 2**30)
        self.replicas = []
        for number in range(1, size + 1):
            (own := folder / str(number)).mkdir()
            replica = Replica(self, number, own if durable else None, **SECONDS | settings)
            self.replicas.append(replica)
        self.wait(ROUND_EVERY)

    def __iter__(self):
        return iter(self.replicas)

    def wait(self, seconds: float, stride: float = ROUND_EVERY) -> None:
        for _ in range(round(seconds / stride)):
            self.now += stride
            for replica in self:
                if not replica.down:
                    replica.round()
                    replica.wait(stride, checkpoints=stride > 1 or replica.pipeline.unsaved)

    def wait_for_good(self) -> None:
        """Strides are long only while no question can be out."""
        self.wait(16)
        self.wait(32, stride=16)
        self.wait(40, stride=1)

    def open_findings(self) -> list:
        return [*itertools.chain.from_iterable(replica.open_findings() for replica in self)]

    def raised(self) -> list[str]:
        return sorted(kind for replica in self for kind in replica.raised())

    def verdicts(self) -> dict[str, int]:
        return dict(sum((Counter(replica.verdicts()) for replica in self), Counter()))

    def rows(self) -> dict[str, int]:
        with self.database.reading() as session:
            count = sa.select(sa.func.count())
            return {
                name: session.execute(count.select_from(getattr(schema, name))).scalar_one()
                for name in ("index_entries", "sync_messages")
            }
