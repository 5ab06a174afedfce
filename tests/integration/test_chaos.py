"""The short, seeded form of each chaos scenario."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.chaos.__main__ import SCENARIOS
from tests.support.processes import REPOSITORY


def chaos(scenario):
    command = [sys.executable, "-m", "tests.chaos", scenario, "--short", "--seed", "1"]
    return subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)


@pytest.fixture(scope="module")
def runs(request):
    """The selected scenarios, three at a time, since they mostly wait."""
    ours = [item for item in request.session.items if item.module is request.module]
    with ThreadPoolExecutor(3) as pool:
        yield {
            name: pool.submit(chaos, name)
            for name in (item.callspec.params["scenario"] for item in ours)
        }


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_every_promise_is_kept(runs, scenario):
    ended = runs[scenario].result()
    assert ended.returncode == 0, ended.stdout + ended.stderr
