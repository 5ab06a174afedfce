"""A test's spans and their findings: the value of the `spanguard` fixture."""

import time
from typing import Final

from opentelemetry import trace
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider

from spanguard.model.findings import Finding
from spanguard.model.kinds import KINDS
from spanguard.model.policy import Policy
from spanguard.offline.tree import draw
from spanguard.sdk.capture import MAX_SPANS, Capture

# How long a span that outlives its parent gets to end, so that its real times are drawn.
_END_TIMEOUT: Final = 1.0


class Recording:
    """The value of the `spanguard` fixture. Set `policy` to exempt tools or change severities.

    It sets the global provider if there is none when the test's body starts, so a fixture that
    makes spans earlier should call `watch`. A span that outlives its parent gets a second to end.
    """

    def __init__(self) -> None:
        self.policy = Policy()
        self._capture = Capture()
        self._expected: set[str] = set()
        self._needs_a_run = True

    def watch(self, provider: trace.TracerProvider | None = None) -> None:
        """Capture a provider's spans: by default the global one, which is set if there is none."""
        if provider is None:
            if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
                trace.set_tracer_provider(TracerProvider())
            provider = trace.get_tracer_provider()
        if not self._capture.attach(provider):
            raise TypeError(
                f"cannot capture the spans of a {type(provider).__name__}: "
                "the provider must be an opentelemetry.sdk.trace.TracerProvider"
            )

    def close(self) -> None:
        self._capture.detach()

    @property
    def spans(self) -> list[ReadableSpan]:
        """The spans that have ended, in the order in which they started."""
        return self._capture.finished()

    @property
    def findings(self) -> list[Finding]:
        """What `check` finds in the spans so far, of every severity."""
        return [f for judged in self._capture.judged(self.policy) for f in judged.raised]

    def expect(self, *kinds: str) -> None:
        """Let findings of these kinds pass, and fail the test unless each of them occurs."""
        if unknown := sorted(set(kinds) - KINDS.keys()):
            raise ValueError(f"unknown kind {unknown[0]!r}; the kinds are {', '.join(KINDS)}")
        self._expected.update(kinds)

    def expect_no_run(self) -> None:
        """Let a test pass although it makes no agent run."""
        self._needs_a_run = False

    def failure(self) -> str:
        """Return why the test fails, or nothing if it does not."""
        if self._capture.full:
            return f"spanguard cannot judge a test that makes over {MAX_SPANS} spans"
        deadline = time.monotonic() + _END_TIMEOUT
        while self._capture.outliving() and time.monotonic() < deadline:
            time.sleep(0.01)
        trees, broken, seen = [], set(), set()
        traces = self._capture.judged(self.policy)
        if self._needs_a_run and not any(judged.verdicts or judged.raised for judged in traces):
            return (
                f"spanguard saw no agent run in {len(self.spans)} span(s). Instrument the agent, "
                "watch its provider with spanguard.watch(), or call spanguard.expect_no_run()"
            )
        for judged in traces:
            findings = judged.raised
            seen |= {finding.kind for finding in findings}
            if errors := {f.kind for f in findings if f.severity == "error"} - self._expected:
                broken |= errors
                trees.append(draw(judged.spans, findings))
        parts = [f"spanguard found {', '.join(sorted(broken))}", *trees] if broken else []
        if absent := self._expected - seen:
            found = ", ".join(sorted(seen)) or "nothing"
            parts.append(f"spanguard expected {', '.join(sorted(absent))}, but found {found}")
        return "\n\n".join(parts)
