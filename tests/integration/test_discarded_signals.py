"""A downstream that takes only traces."""

from spanguard.otlp.envelopes import Envelope, pack
from tests.support.processes import Hop, http


def test_signals_that_are_not_forwarded_are_accepted_and_counted_as_dropped(tmp_path, sink):
    flags = "--forward", sink.url("http/protobuf"), "--forward-signals", "traces"
    body = pack([(Envelope(b"", b"", b"", b""), [b"", b""])])
    with Hop(tmp_path, *flags) as hop:
        headers = {"content-type": "application/x-protobuf"}
        http.post(hop.url("http/protobuf") + "/v1/logs", content=body, headers=headers)
        dropped = {"signal": "logs", "state": "dropped"}
        hop.wait_until(lambda: hop.metric("spanguard_relayed_total", **dropped) == 2)
    assert sink.requests == []
