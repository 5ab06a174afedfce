import random
import shutil
import time

import pytest
from playwright.sync_api import expect, sync_playwright

from spanguard.demo.agents import Agents
from spanguard.demo.scenarios import BROKEN, HEALTHY
from tests.support.page import QUIET
from tests.support.sink import Sink


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    assert path, "these tests need chromium on PATH"
    expect.set_options(timeout=15_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture
def sink():
    with Sink() as running:
        yield running


@pytest.fixture
def played():
    """Each of the demo's scenarios, played once through the SDK and not yet exported."""
    agents = Agents(random.Random(0))
    # A run that began before a test's hop would be inconclusive.
    later = time.time_ns() + 3600 * 10**9
    return [agents.play(scenario, later) for scenario in HEALTHY | BROKEN]
