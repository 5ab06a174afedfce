"""Runs chaos scenarios against the hop of this interpreter, on loopback."""

import argparse
import os
import random
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

os.environ.setdefault("GRPC_VERBOSITY", "NONE")

from tests.chaos import outages, pressure, restarts
from tests.chaos.trial import Trial

SCENARIOS = {
    scenario.__name__: scenario
    for scenario in (
        *(restarts.kills, restarts.collector, restarts.stops, restarts.freeze),
        *(outages.outage, outages.full, outages.files),
        *(pressure.overload, pressure.endless, pressure.singles, pressure.large),
        outages.soak,
    )
}


def run(name: str, *, short: bool, seed: int) -> list[str]:
    """Return the promises that were violated."""
    print(f"{name}: {SCENARIOS[name].__doc__}", flush=True)
    began = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="spanguard-chaos-") as scratch:
        trial = Trial(Path(scratch), short, random.Random(f"{name} {seed}"))
        try:
            SCENARIOS[name](trial)
        except Exception:
            traceback.print_exc(file=sys.stdout)
            trial.expect(False, "the scenario runs to its end")
    trial.say("took", f"{time.monotonic() - began:.0f} s")
    return trial.violations


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m tests.chaos",
        description=f"{__doc__} Exits 1 if a promise is violated.",
        epilog="\n".join(f"{name:10} {scenario.__doc__}" for name, scenario in SCENARIOS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO", help="default: all")
    parser.add_argument("--short", action="store_true", help="seconds instead of minutes")
    parser.add_argument("--seed", type=int, default=0, help="of the ids and the random moments")
    arguments = parser.parse_args()
    if unknown := set(arguments.scenarios) - SCENARIOS.keys():
        parser.error(f"no scenario {min(unknown)!r}; there are {', '.join(SCENARIOS)}")
    # Unwinding ends the processes that a scenario has started.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    violated = [
        f"{name}: {promise}"
        for name in arguments.scenarios or SCENARIOS
        for promise in run(name, short=arguments.short, seed=arguments.seed)
    ]
    print("\n".join(["Violated:", *violated]) if violated else "Every promise was kept.")
    return bool(violated)


if __name__ == "__main__":
    sys.exit(main())
