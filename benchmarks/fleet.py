"""CPU per span in a fleet of three, against one replica: `python -m benchmarks.fleet`.

Each replica gets whole traces straight from the load generator, as routing by trace id gives it.
"""

import argparse
import asyncio
import statistics
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from benchmarks.load import offer
from benchmarks.rows import ROWS
from tests.support.postgres import Postgres
from tests.support.processes import Hop
from tests.support.sink import CountingSink
from tests.support.traffic import Replay, synthetic

_ROW = ROWS["mixed-grpc"]
_REQUEST = 512


class Layout(NamedTuple):
    title: str
    replicas: int
    # What each replica gets, as a share of the rate and of the request size.
    share: float = 1.0
    shared_store: bool = True


_ONE = Layout("One replica", 1)
_LAYOUTS = (
    Layout("One hop with SQLite", 1, shared_store=False),
    _ONE,
    Layout("Three replicas, each with that load", 3),
    Layout("Three replicas that divide that load and its requests", 3, 1 / 3),
)


def measure(
    layout: Layout, postgres: Postgres, rate: int, seconds: float, *, broken: bool
) -> tuple[float, float]:
    """Return the replicas' and PostgreSQL's CPU per span, in microseconds."""
    replay = Replay(synthetic(spans_per_request=round(_REQUEST * layout.share), broken=broken))
    laps = max(1, round(rate * layout.share * seconds / replay.spans_per_lap))
    spans = laps * replay.spans_per_lap * layout.replicas
    interval = seconds / (laps * replay.requests_per_lap)
    with tempfile.TemporaryDirectory(prefix="spanguard-bench-") as scratch, ExitStack() as stack:
        sink = stack.enter_context(CountingSink(Path(scratch)))
        flags = ["--forward", sink.url("grpc"), "--forward-protocol", "grpc"]
        flags += ["--grace", "4s"] if broken else []
        flags += ["--store", postgres.new_database()] if layout.shared_store else []
        hops = [Hop(Path(scratch, str(n)), *flags) for n in range(layout.replicas)]
        for hop in hops:
            stack.enter_context(hop)
        for hop in hops:
            _wait_for_store(hop, layout.replicas if layout.shared_store else 0)

        def used() -> tuple[float, float]:
            return sum(hop.cpu_seconds() for hop in hops), postgres.cpu_seconds()

        async def load() -> None:
            await asyncio.gather(
                *(
                    offer(_ROW, hop.url("grpc"), replay.bodies(laps, seed=n), interval)
                    for n, hop in enumerate(hops)
                )
            )

        before = used()
        asyncio.run(load())
        sink.wait_until(lambda: sink.counts().spans >= spans, 90, "every span")
        own, database = ((b - a) / spans * 1e6 for a, b in zip(before, used(), strict=True))
        return own, database


def _wait_for_store(hop: Hop, members: int) -> None:
    hop.wait_until(lambda: hop.metric("spanguard_store_up"), 60)
    hop.wait_until(lambda: hop.metric("spanguard_fleet_replicas") == members, 60)
    hop.wait_until(lambda: hop.metric("spanguard_fleet_up") == bool(members), 60)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", type=int, default=8000, help="spans a second for one replica")
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--repeats", type=int, default=3, help="the median is reported")
    parser.add_argument("--broken", action="store_true", help="every agent run lacks a tool span")
    args = parser.parse_args()
    results: dict[Layout, list[tuple[float, float]]] = {layout: [] for layout in _LAYOUTS}
    with Postgres() as postgres:
        for _ in range(args.repeats):
            for layout, cells in results.items():
                cells.append(measure(layout, postgres, args.rate, args.seconds, broken=args.broken))
    medians = {k: [*map(statistics.median, zip(*v, strict=True))] for k, v in results.items()}
    print("| Layout | CPU per span | Against one replica | PostgreSQL's CPU per span |")
    print("| --- | --- | --- | --- |")
    for layout, (own, database) in medians.items():
        theirs = f"{database:.1f} µs" if layout.shared_store else ""
        print(f"| {layout.title} | {own:.1f} µs | {own / medians[_ONE][0]:.2f} | {theirs} |")


if __name__ == "__main__":
    main()
