import asyncio

import pytest

from tests.support.guarded import Traced


def test_a_run_waits_for_a_tool_that_outlives_a_run_inside_it():
    app = Traced()

    async def agent():
        go = asyncio.Event()
        async with app.run("outer") as outer:
            async with app.run("inner", drain_timeout=0) as inner:
                task = asyncio.create_task(inner.bind(go.wait)())
            go.set()
        await task
        return inner.truncated, outer.truncated

    assert asyncio.run(agent()) == (True, False)
    assert app.names == ["invoke_agent inner", "execute_tool wait", "invoke_agent outer"]


@pytest.mark.parametrize("released", [False, True])
def test_every_run_around_a_live_tool_is_marked(released):
    app = Traced()
    with app.run("outer", drain_timeout=0) as outer:
        with app.run("middle", drain_timeout=0), app.run("inner", drain_timeout=0) as inner:
            queued = inner.bind(str)
        if released:
            queued.release()
    assert outer.truncated is not released
