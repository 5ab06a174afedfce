"""The captured traces, sent through the running hop, get the verdicts that `check` gives them."""

import json
import subprocess
from collections import Counter

from tests.support.bug_reports import assert_reported, reported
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


def test_each_reported_shape_gives_its_result_in_the_running_hop(tmp_path):
    """Each is its own tenant and service, so that none learns from another."""
    flags = "--mode", "observe", "--settle", "200ms", "--grace", "1s", "--remember", "3s"
    with Hop(tmp_path, *flags) as hop:
        for name, (lines, _) in reported().items():
            for line in map(json.loads, lines):
                for resource in line["resourceSpans"]:
                    own = {"key": "service.name", "value": {"stringValue": name}}
                    resource["resource"]["attributes"].append(own)
                url, headers = hop.url("http/json") + "/v1/traces", {"x-scope-orgid": name}
                http.post(url, json=line, headers=headers).raise_for_status()
        hop.wait_until(lambda: hop.metric("spanguard_remembered_traces") > 0)
        hop.wait_until(lambda: hop.metric("spanguard_remembered_traces") == 0, 40)
        samples = [sample for sample in hop.metrics() if sample.value]
        for name, (_, expected) in reported().items():
            found = hop.get("/api/findings", tenant=name, status="open").json()["findings"]
            own = [s for s in samples if s.labels.get("service_name") == name]
            runs = [s.labels["verdict"] for s in own if s.name == "spanguard_runs_total"]
            assert_reported(expected, [(f["kind"], f["severity"]) for f in found], runs)
