"""Reads a model call whose request and response are each one JSON document."""

from typing import Any

from spanguard.dialects.parsing.messages import parse, read_input
from spanguard.dialects.parsing.offered import vet_calls
from spanguard.dialects.parsing.values import as_count, as_json, fields
from spanguard.model.spans import SpanSummary

_TOKENS = (
    ("input_tokens", "output_tokens"),
    ("input", "output"),
    ("prompt_tokens", "completion_tokens"),
    ("inputTokens", "outputTokens"),
)


def read_usage(summary: SpanSummary, usage: Any) -> None:
    for asked, answered in _TOKENS if isinstance(usage, dict) else ():
        if asked in usage:
            summary.tokens_in = as_count(usage[asked])
            summary.tokens_out = as_count(usage.get(answered))
            return


def read_request(
    summary: SpanSummary, request: bytes | None, response: bytes | None, tools: bytes | None = None
) -> None:
    """Fill in the input, and compare the calls with the tools, which the request may hold."""
    summary.input = summary.input or read_input(request)
    if response and summary.output and summary.output.calls:
        offered = tools or as_json(fields(request).get("tools"))
        vet_calls(summary.output, offered, lambda: parse(response)[0])
