"""The `spanguard` fixture. Every pytest session loads this, so it imports nothing until asked."""

from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from spanguard.sdk.recording import Recording

_RECORDING = pytest.StashKey["Recording"]()
_CALLING = pytest.StashKey[bool]()


@pytest.fixture
def spanguard(request: pytest.FixtureRequest) -> Iterator["Recording"]:
    """Capture the test's spans, and fail it if `spanguard check` would find an error in them."""
    from opentelemetry import trace

    from spanguard.sdk.recording import Recording

    stash = request.node.stash
    recording = stash[_RECORDING] = Recording()
    # The global provider can be set only once, so the test's other fixtures get their turn first.
    unset = isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)
    if not unset or stash.get(_CALLING, False):
        recording.watch()
    yield recording
    recording.close()
    del stash[_RECORDING]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    """Judge as part of the call, since a failure in a fixture's teardown is reported apart."""
    if _RECORDING in item.stash:
        item.stash[_RECORDING].watch()
    item.stash[_CALLING] = True
    try:
        yield
    except (Exception, pytest.fail.Exception):
        if failure := _failure(item):
            item.add_report_section("call", "spanguard", failure)
        raise
    finally:
        del item.stash[_CALLING]
    if failure := _failure(item):
        pytest.fail(failure, pytrace=False)


def _failure(item: pytest.Item) -> str:
    return item.stash[_RECORDING].failure() if _RECORDING in item.stash else ""
