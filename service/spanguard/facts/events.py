"""Reads GenAI events, which travel as span events or as log records."""

from msgspec import Raw

from spanguard.facts.messages import (
    Node,
    finish_trait,
    input_of,
    output_of,
    parse,
    read_input,
    read_output,
)
from spanguard.facts.model import Note, merged
from spanguard.facts.values import Attributes, document, text, value

CHOICE = "gen_ai.choice"
TOOL_MESSAGE = "gen_ai.tool.message"
INPUT = "gen_ai.input.messages"
OUTPUT = "gen_ai.output.messages"


def note_output(note: Note, name: str, attributes: Attributes, body: bytes | None) -> None:
    """Add what an event says of the model's answer."""
    if name != CHOICE:
        note.output = merged(note.output, read_output(document(attributes, OUTPUT)))
        note.traits |= finish_trait(value(attributes, "gen_ai.response.finish_reasons"))
        return
    note.traits |= finish_trait(value(attributes, "finish_reason"))
    body = body or document(attributes, "gen_ai.event.content")
    if body is None:
        note.output = merged(note.output, read_output(document(attributes, "message")))
        return
    nodes, cut = parse(body)
    if nodes and isinstance(choice := nodes[0], Node):
        note.traits |= finish_trait(choice.finish_reason)
        output = output_of(nodes, cut)
        # With content off, a choice has its finish reason and at most the ids of its calls.
        if output.calls or _has_content(choice):
            note.output = merged(note.output, output)


def _has_content(choice: Node) -> bool:
    return b"content" in bytes(choice.message) or b"parts" in bytes(choice.content)


def note_input(note: Note, name: str, attributes: Attributes, body: bytes | None) -> None:
    """Add what an event says of the results that the model was given."""
    if not name.endswith(".message"):
        note.input = merged(note.input, read_input(document(attributes, INPUT)))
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
    note.input = merged(note.input, input_of([*nodes], cut))
