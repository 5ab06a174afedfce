"""The captured traces, sent through the running hop, get the verdicts that `check` gives them."""

import json
import subprocess
from collections import Counter

from tests.support.captures import captures
from tests.support.processes import Hop, http
from tests.support.rig import marks
from tests.support.sink import Sink


def open_findings(hop):
    counts = Counter()
    for sample in hop.metrics():
        sign = {"spanguard_findings_total": 1, "spanguard_findings_resolved_total": -1}
        if sample.name in sign and sample.labels["kind"] != "unexplained_latency":
            counts[sample.labels["kind"]] += sign[sample.name] * int(sample.value)
    return +counts


def test_the_hop_agrees_with_check_on_every_capture(tmp_path):
    lines = [json.dumps(request) for capture in captures() for request in capture.requests]
    (file := tmp_path / "all.jsonl").write_text("\n".join(lines))
    flags = "--settle", "1s", "--grace", "3s", "--remember", "8s"
    with Sink() as sink, Hop(tmp_path, "--forward", sink.url("http/protobuf"), *flags) as hop:
        command = [hop.command[0], "check", "--format", "json", file]
        checked = json.loads(subprocess.run(command, capture_output=True).stdout)
        for line in lines:
            path = "/v1/logs" if line.startswith('{"resourceLogs"') else "/v1/traces"
            headers = {"content-type": "application/json"}
            http.post(hop.url("http/json") + path, content=line, headers=headers).raise_for_status()
        expected = Counter(
            f["kind"] for f in checked["findings"] if f["kind"] != "unexplained_latency"
        )
        hop.wait_until(lambda: open_findings(hop) == expected, 40, f"the findings {expected}")
        hop.wait_until(lambda: hop.metric("spanguard_spans_held") == 0)
        spans = sink.spans()
    assert len(spans) == checked["summary"]["spans"]
    errors = {f["kind"] for f in checked["findings"] if f["severity"] == "error"}
    blamed = {
        s.trace_id.hex() for s in spans if errors & set(marks(s).get("spanguard.findings", ()))
    }
    for capture in captures():
        if capture.truth["expect"] != "ambiguous":
            text = json.dumps(capture.requests)
            violated = any(trace_id in text for trace_id in blamed)
            assert violated == (capture.truth["expect"] == "violation"), capture
