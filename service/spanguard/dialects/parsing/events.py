"""Reads GenAI events, which travel as span events or as log records."""

from msgspec import Raw

from spanguard.dialects.parsing.messages import (
    Node,
    finish_trait,
    input_of,
    output_of,
    parse,
    read_input,
    read_output,
)
from spanguard.dialects.parsing.values import Attributes, document, text, value
from spanguard.model.spans import LogEvidence, merged

CHOICE = "gen_ai.choice"
TOOL_MESSAGE = "gen_ai.tool.message"
INPUT = "gen_ai.input.messages"
OUTPUT = "gen_ai.output.messages"


def add_output(
    evidence: LogEvidence, name: str, attributes: Attributes, body: bytes | None
) -> None:
    """Add what an event says of the model's answer."""
    if name != CHOICE:
        evidence.output = merged(evidence.output, read_output(document(attributes, OUTPUT)))
        evidence.traits |= finish_trait(value(attributes, "gen_ai.response.finish_reasons"))
        return
    evidence.traits |= finish_trait(value(attributes, "finish_reason"))
    body = body or document(attributes, "gen_ai.event.content")
    if body is None:
        evidence.output = merged(evidence.output, read_output(document(attributes, "message")))
        return
    nodes, cut = parse(body)
    if nodes and isinstance(choice := nodes[0], Node):
        evidence.traits |= finish_trait(choice.finish_reason)
        output = output_of(nodes, cut)
        # With content off, a choice has its finish reason and at most the ids of its calls.
        if output.calls or _has_content(choice):
            evidence.output = merged(evidence.output, output)


def _has_content(choice: Node) -> bool:
    return b"content" in bytes(choice.message) or b"parts" in bytes(choice.content)


def add_input(evidence: LogEvidence, name: str, attributes: Attributes, body: bytes | None) -> None:
    """Add what an event says of the results that the model was given."""
    if not name.endswith(".message"):
        evidence.input = merged(evidence.input, read_input(document(attributes, INPUT)))
        return
    body = body or document(attributes, "gen_ai.event.content")
    if body is None:
        content = Raw(document(attributes, "content") or b"")
        nodes, cut = [Node(id=text(attributes, "id"), content=content)], False
    else:
        parsed, cut = parse(body)
        nodes = [node for node in parsed if isinstance(node, Node)]
    for node in nodes:
        node.role = "tool" if name == TOOL_MESSAGE else "user"
    told = input_of([*nodes], cut)
    told.prompted &= name == "gen_ai.user.message"
    evidence.input = merged(evidence.input, told)
