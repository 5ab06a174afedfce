"""Small traces in the shapes that users have reported, with the result expected of each."""

import json
import tarfile
from functools import cache

from tests.support.captures import FOLDER


@cache
def reported():
    """By name, the OTLP/JSON requests and what is expected: "quiet", "not ok" or a kind."""
    with tarfile.open(FOLDER / "reports.tar.xz") as tar:
        files = {member.name: tar.extractfile(member).read() for member in tar}
    expected = json.loads(files["expected.json"])
    return {n: (files[f"{n}.jsonl"].splitlines(), case["expect"]) for n, case in expected.items()}


def assert_reported(expected, findings, verdicts):
    loud = {kind for kind, severity in findings if severity != "info" or kind == "span_detached"}
    if expected == "not ok":
        assert verdicts
        assert "ok" not in verdicts
    else:
        assert loud == (set() if expected == "quiet" else {expected}), (expected, loud)
