"""The simulated services, what they do, and how often."""

import random
from collections.abc import Iterator
from typing import Final, NamedTuple

from spanguard.model import kinds


class Service(NamedTuple):
    name: str
    version: str
    # Empty for a plain web service.
    agent: str = ""
    records_content: bool = True


class Scenario(NamedTuple):
    service: Service
    # One turn for each. A fault in a tool span is in the last one's.
    tools: tuple[str, ...] = ()
    # The finding that the run should get.
    fault: kinds.Kind | None = None


_STOREFRONT: Final = Service("storefront", "3.2.0")
_SUPPORT: Final = Service("support", "1.4.2", "helpdesk")
_SUPPORT_CANARY: Final = _SUPPORT._replace(version="1.5.0")
_RESEARCH: Final = Service("research", "0.9.1", "analyst")
_TRAVEL: Final = Service("travel", "2.0.3", "planner")
_BILLING: Final = Service("billing", "4.1.0", "invoicer", records_content=False)

# Each scenario with its weight.
HEALTHY: Final = {
    Scenario(_STOREFRONT): 60,
    Scenario(_SUPPORT): 16,
    Scenario(_SUPPORT, ("get_order",)): 16,
    Scenario(_SUPPORT, ("get_order", "issue_refund")): 12,
    Scenario(_SUPPORT_CANARY): 6,
    Scenario(_SUPPORT_CANARY, ("get_order",)): 10,
    Scenario(_RESEARCH): 6,
    Scenario(_RESEARCH, ("search_documents", "run_query")): 20,
    Scenario(_TRAVEL, ("find_flights", "book_hotel")): 20,
    Scenario(_BILLING): 6,
    Scenario(_BILLING, ("get_invoice",)): 14,
}
BROKEN: Final = {
    Scenario(_SUPPORT_CANARY, ("get_order", "issue_refund"), kinds.LOST): 8,
    Scenario(_RESEARCH, ("search_documents", "run_query"), kinds.DETACHED): 2,
    Scenario(_TRAVEL, ("find_flights",), kinds.ORPHANED): 1,
    Scenario(_TRAVEL, ("find_flights",), kinds.BEFORE_PARENT): 1,
    Scenario(_TRAVEL, ("find_flights", "book_hotel"), kinds.TRUNCATED): 1,
    Scenario(_RESEARCH, ("search_documents",), kinds.USAGE): 1,
}


def schedule(rng: random.Random) -> Iterator[Scenario]:
    """Yield scenarios for ever: each once, so that every kind shows early, then by weight."""
    weights = BROKEN | HEALTHY
    yield from weights
    while True:
        yield from rng.choices(list(weights), list(weights.values()))
