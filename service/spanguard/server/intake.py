"""What happens to a request between its last byte and its answer, on either transport."""

import hmac
import logging
import time
from collections.abc import Mapping, Sequence
from typing import Final

from spanguard.detector import Gap
from spanguard.otlp.errors import Refusal, TooLarge, Unauthenticated, Unavailable
from spanguard.otlp.item_limit import MAX_ITEMS
from spanguard.otlp.json_codec import to_protobuf
from spanguard.otlp.requests import validated
from spanguard.otlp.signals import LOGS, METRICS, Signal
from spanguard.otlp.tenants import Tenant, tenant_of
from spanguard.receive import Partial
from spanguard.server.engine import Engine
from spanguard.settings.catalogue import Settings

# Memory at the peak of parsing and storing a request, in multiples of its size.
_PROTOBUF_PEAK: Final = 6
_JSON_PEAK: Final = 10
# And for each span, which matters when they are tiny. Each has a trace id's tag and length.
_SPAN_PEAK: Final = 900
_TRACE_ID: Final = b"\x0a\x10"
_COUNT_ABOVE: Final = 2 * 2**20
_LOG_EVERY: Final = 30.0
_log = logging.getLogger(__name__)


def bearer_matches(header: str, token: str) -> bool:
    scheme, _, given = header.partition(" ")
    return scheme.lower() == "bearer" and hmac.compare_digest(
        given.strip().encode(), token.encode()
    )


class HopIntake:
    def __init__(self, engine: Engine, settings: Settings, passed_headers: Sequence[str]) -> None:
        self._pipeline = pipeline = engine.pipeline
        # A larger request could pass the memory limit while it is still being read.
        fits = pipeline.budget.request // _PROTOBUF_PEAK
        self.max_size = min(settings.max_request_size, fits)
        self.timeout = float(settings.client_timeout)
        self.memory = pipeline.budget.incoming
        self.admission = engine.admission
        self._engine = engine
        self._token = settings.intake_token
        self._tenant_headers = settings.tenant_header_names()
        self._passed_headers = passed_headers
        self._logged_at: dict[str, float] = {}

    def readers(self) -> int:
        """How many bodies of unknown size there is memory to read. The library copies each once."""
        return self._engine.limiter.memory_free // (2 * self.max_size)

    def open(self, headers: Mapping[str, str]) -> Tenant:
        """Decide from the headers alone whether a body is worth reading. Keys are in lower case."""
        if self._token and not bearer_matches(headers.get("authorization", ""), self._token):
            raise Unauthenticated("send the header `Authorization: Bearer <--intake-token>`")
        if not self._engine.accepting:
            raise Unavailable("the hop is starting or stopping", "shutdown")
        return tenant_of(self._tenant_headers, headers, self._passed_headers)

    async def submit(
        self, signal: Signal, tenant: Tenant, body: bytes, *, json: bool = False
    ) -> Partial | None:
        engine = self._engine
        peak = len(body) * (_JSON_PEAK if json else _PROTOBUF_PEAK)
        if len(body) > _COUNT_ABOVE and not json:
            peak = max(peak, len(body) + min(body.count(_TRACE_ID), MAX_ITEMS) * _SPAN_PEAK)
        try:
            engine.limiter.check(signal, tenant, len(body), peak)
        except Refusal as refusal:
            # Most logs hold no evidence, and refusing those must not hold back findings.
            refusal.may_hold_evidence = signal is not LOGS or b"gen_ai." in body
            raise
        repaired = False
        if json:
            body, repaired = to_protobuf(signal, body)
        request = validated(signal, tenant, body)
        traces, partial = request.traces, None
        if traces is not None and (traces.rejected or traces.repaired or repaired):
            if repaired:
                spans = (span for scope in traces.scopes for span in scope.spans)
                traces.repaired = sum("\ufffd".encode() in span for span in spans)
            self._pipeline.counts["spans_invalid"] += traces.rejected
            self._pipeline.counts["spans_repaired"] += traces.repaired
            partial = (traces.rejected, traces.why) if traces.rejected else None
        if request.items:
            committed = engine.accept(request)
            del request, traces, body
            await committed
        return partial

    def _tenant_name(self, headers: Mapping[str, str]) -> str | None:
        try:
            return tenant_of(self._tenant_headers, headers).name
        except Refusal:
            return None

    def refusal_for(
        self, error: Exception, signal: Signal | None, headers: Mapping[str, str]
    ) -> Refusal | None:
        """Count a failed request. Return what to answer, or None to answer as if it had passed."""
        pipeline = self._pipeline
        # Its frames hold the body and the error itself, a cycle that is collected far too late.
        error.__traceback__ = error.__context__ = None
        refusal = error
        if not isinstance(refusal, Refusal):
            refusal = Unavailable(f"an internal error occurred ({type(error).__name__})")
        pipeline.counts[f"refused/{refusal.reason}"] += 1
        pipeline.refused_at[refusal.reason] = time.time()
        # A stop is in the gap of its downtime. A slow sender retries, unless it is a mirror.
        excused = ("shutdown",) if pipeline.observing else ("shutdown", "slow_client")
        ours = isinstance(refusal, Unavailable | TooLarge) and refusal.reason not in excused
        if ours and signal and signal is not METRICS and refusal.may_hold_evidence:
            pipeline.note_gap(Gap("refused", tenant=self._tenant_name(headers), signal=signal.name))
        if time.monotonic() > self._logged_at.get(refusal.reason, -_LOG_EVERY) + _LOG_EVERY:
            self._logged_at[refusal.reason] = time.monotonic()
            # What a parser says of a body can quote it.
            cause = (
                "its sender was told why" if refusal.reason == "malformed" else ascii(str(refusal))
            )
            _log.warning("a request was refused (%s): %s", refusal.reason, cause)
        return None if pipeline.observing and isinstance(refusal, Unavailable) else refusal
