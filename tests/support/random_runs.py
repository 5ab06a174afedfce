"""Guarded runs with random threads, tasks, retries, exceptions and cancellations."""

import asyncio
import json
import random
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from tests.support.guarded import Traced

_PAUSES = (0, 0, 0, 0.001, 0.004, 0.02)
_AT_ONCE = 20


class Failure(Exception):
    pass


class Script:
    """One run. Its choices come from its seed; how they interleave is up to the scheduler."""

    def __init__(self, app: Traced, pool: ThreadPoolExecutor, seed: int) -> None:
        self.app, self.pool, self.random = app, pool, random.Random(seed)
        self.background: list[asyncio.Future] = []

    def _work(self):
        """Return a tool as a function and as a coroutine function. It may fail once."""
        pause, failures = self.random.choice(_PAUSES), [Failure()] * (self.random.random() < 0.25)

        def blocking():
            time.sleep(pause)
            if failures:
                raise failures.pop()

        async def waiting():
            await asyncio.sleep(pause)
            if failures:
                raise failures.pop()

        return blocking, waiting

    def _declare(self, run) -> list[dict]:
        calls = [
            {"name": self.random.choice("abc"), "id": f"call_{self.random.getrandbits(96):024x}"}
            for _ in range(self.random.randint(1, 3))
        ]
        run.declare(calls)
        return calls

    def _maybe_fail(self) -> None:
        if self.random.random() < 0.07:
            raise Failure

    def _timeout(self) -> float:
        return self.random.choice((0, 0.002, 60, 60))

    def in_threads(self) -> None:
        with self.app.run(drain_timeout=self._timeout()) as run:
            for call in self._declare(run):
                self._maybe_fail()
                how = self.random.choice(("block", "retry", "leave", "cancel", "skip"))
                if how == "skip":
                    run.skip(call, reason="cached")
                elif how == "block":
                    with run.tool(call):
                        self._work()[0]()
                else:
                    bound = run.bind(self._work()[0], tool=call)
                    future = self.pool.submit(bound)
                    future.add_done_callback(bound.release)
                    if how == "cancel":
                        future.cancel()
                    elif how == "retry" and future.exception():
                        self.pool.submit(bound).result()

    async def in_tasks(self, depth: int = 0) -> None:
        async with self.app.run(drain_timeout=self._timeout()) as run:
            for call in self._declare(run):
                self._maybe_fail()
                await self._dispatch(run, call, depth)

    async def _dispatch(self, run, call: dict, depth: int) -> None:
        blocking, waiting = self._work()
        how = self.random.choice(("block", "retry", "leave", "cancel", "timeout", "drop"))
        if how == "block":
            async with run.tool(call):
                await (self.in_tasks(1) if not depth and self.random.random() < 0.3 else waiting())
            return
        function = self.random.choice((blocking, waiting, lambda: waiting()))
        bound = run.bind(function, tool=call)

        def start() -> asyncio.Future:
            if function is blocking:
                future = self.pool.submit(bound)
                future.add_done_callback(bound.release)
                self.background.append(asyncio.wrap_future(future))
            else:
                self.background.append(asyncio.ensure_future(bound()))
            return self.background[-1]

        if how == "drop":
            return
        pending = start()
        if how == "cancel":
            pending.cancel()
        elif how == "timeout":
            with suppress(TimeoutError, Failure):
                await asyncio.wait_for(pending, 0.002)
        elif how == "retry":
            try:
                await pending
            except Failure:
                # A retry that waited in a pool's queue would be unknown to the run.
                await (start() if function is not blocking else _at_once(bound))

    async def play(self) -> None:
        threaded, cancel = self.random.random() < 0.3, self.random.random() < 0.25
        after = self.random.choice(_PAUSES)
        task = asyncio.create_task(
            asyncio.to_thread(self.in_threads) if threaded else self.in_tasks()
        )
        if cancel and not threaded:
            await asyncio.sleep(after)
            task.cancel()
        with suppress(Failure, asyncio.CancelledError):
            await task
        await asyncio.gather(*self.background, return_exceptions=True)


async def _at_once(bound) -> None:
    bound()


async def _play(app: Traced, runs: int, seed: int) -> None:
    seeds = iter(range(seed * runs, (seed + 1) * runs))

    async def player() -> None:
        for number in seeds:
            await Script(app, pool, number).play()

    with ThreadPoolExecutor(6) as pool:
        await asyncio.gather(*(player() for _ in range(_AT_ONCE)))


def check_random_runs(runs: int, seed: int, folder) -> None:
    app = Traced()
    app.teach_baseline()
    asyncio.run(_play(app, runs, seed))
    (capture := folder / "runs.pb").write_bytes(app.request())
    # With no tolerance, so that the shortest overrun counts.
    command = [sys.executable, "-m", "spanguard", "check", "--format", "json", capture]
    checked = subprocess.run([*command, "--late-tolerance", "0ms"], capture_output=True)
    assert checked.stderr == b""
    found = json.loads(checked.stdout)["findings"]
    assert [finding for finding in found if finding["severity"] != "info"] == []
    assert checked.returncode == 0

    spans = {span.context.span_id: span for span in app.spans}
    children = [(span, spans[span.parent.span_id]) for span in spans.values() if span.parent]
    outlived = {parent for span, parent in children if span.end_time > parent.end_time}
    marked = {span for span in spans.values() if span.attributes.get("gen_ai.agent.truncated")}
    assert outlived <= marked

    agents = [span for span in spans.values() if span.name == "invoke_agent helper"]
    endings = Counter(span.attributes.get("error.type") for span in agents)
    assert sum(not span.parent for span in agents) == runs
    assert runs / 50 < len(outlived) <= len(marked) < runs * 0.7
    assert min(endings["Failure"], endings["CancelledError"]) > runs / 50
