import random

import pytest

from spanguard.demo.agents import Agents
from spanguard.demo.scenarios import BROKEN, HEALTHY
from tests.support.sink import Sink


@pytest.fixture
def sink():
    with Sink() as running:
        yield running


@pytest.fixture
def played():
    """Each of the demo's scenarios, played once through the SDK and not yet exported."""
    agents = Agents(random.Random(0))
    return [agents.play(scenario) for scenario in HEALTHY | BROKEN]
