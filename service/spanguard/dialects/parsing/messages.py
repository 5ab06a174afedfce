"""Finds calls and results in message JSON, in the shapes that conventions and providers use.

One node type serves for envelopes, messages and parts. The decoder skips every other field, and
content stays unparsed unless it may hold parts.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Final, Union

import msgspec
from msgspec import Raw, Struct, field

from spanguard.dialects.parsing.calls import PROVIDER_CALLS, is_run_by_provider
from spanguard.dialects.parsing.outcomes import outcome_of
from spanguard.model.names import declared_name
from spanguard.model.spans import (
    ASKED,
    COMPLAINED,
    FINISHED,
    MAX_NAME,
    PAUSED,
    Call,
    Messages,
    Result,
)

# Results from before the model last spoke matter only where calls and results are interleaved.
_EARLIER_MESSAGES: Final = 8
_MAX_DEPTH: Final = 8
_NOTHING: Final = Raw(b"")

_CALLS: Final = frozenset(
    ("tool_call", "tool-call", "tool_use", "function_call", "function", "custom_tool_call")
)
_RESULTS: Final = frozenset(
    (
        *("tool_call_response", "tool-result", "tool_result", "tool-error", "function_result"),
        *("function_call_output", "custom_tool_call_output", "tool-return", "retry-prompt"),
    )
)
_LANGCHAIN_ROLES: Final = {
    **dict.fromkeys(("ai", "AIMessage", "AIMessageChunk"), "assistant"),
    **dict.fromkeys(("tool", "ToolMessage", "ToolMessageChunk"), "tool"),
    **dict.fromkeys(("human", "HumanMessage", "system", "SystemMessage"), "user"),
}
_APPROVAL_REQUESTS: Final = frozenset(("tool_approval_request", "tool-approval-request"))
_APPROVAL_RESPONSES: Final = frozenset(("tool_approval_response", "tool-approval-response"))
_MODEL_ROLES: Final = frozenset(("assistant", "model", "ai", "tool-call"))
_TOOL_ROLES: Final = frozenset(("tool", "function", "tool-response"))
_SUCCESS: Final = (_NOTHING, Raw(b'"success"'))
_RESPONSE: Final = Raw(b'"response"')
_ASKING: Final = re.compile(r"tool.?(call|use|execution)|function.?call", re.I)
_PAUSING: Final = re.compile(r"interrupt|approval|pause|suspend|requires.action", re.I)


class Node(Struct, gc=False):
    """An envelope, a message or a part of one."""

    type: str | None = None
    role: str | None = None
    # LangChain's serialised objects have their class's path here.
    id: str | int | list[str] | None = None
    ref: str | None = None
    name: str | None = None
    parts: list[Union["Node", str]] | None = None
    content: Raw = _NOTHING
    finish_reason: str | int | None = None
    arguments: Raw = _NOTHING
    args: Raw = _NOTHING
    input: Raw = _NOTHING
    response: Raw = _NOTHING
    result: Raw = _NOTHING
    output: Raw = _NOTHING
    text: Raw = _NOTHING
    status: Raw = _NOTHING
    is_error: bool | None = None
    builtin: bool | None = None
    provider_executed: bool | None = field(default=None, name="providerExecuted")
    tool_call_id: str | None = None
    call_id: str | None = None
    tool_use_id: str | None = None
    camel_call_id: str | None = field(default=None, name="toolCallId")
    camel_use_id: str | None = field(default=None, name="toolUseId")
    camel_name: str | None = field(default=None, name="toolName")
    approval_id: str | None = None
    camel_approval_id: str | None = field(default=None, name="approvalId")
    approved: bool | None = None
    tool_calls: list["Node"] | None = None
    function: "Node | None" = None
    function_call: "Node | None" = None
    function_response: "Node | None" = None
    camel_call: "Node | None" = field(default=None, name="functionCall")
    camel_response: "Node | None" = field(default=None, name="functionResponse")
    tool_use: "Node | None" = field(default=None, name="toolUse")
    tool_result: "Node | None" = field(default=None, name="toolResult")
    tool_request: "Node | None" = field(default=None, name="toolRequest")
    tool_response: "Node | None" = field(default=None, name="toolResponse")
    # Pydantic AI's own objects have these in place of a role, a type, a name and a status.
    kind: Raw = _NOTHING
    part_kind: str | None = None
    tool_name: str | None = None
    outcome: Raw = _NOTHING
    # LlamaIndex's have these.
    blocks: Raw = _NOTHING
    block_type: str | None = None
    additional_kwargs: Raw = _NOTHING
    kwargs: Raw = _NOTHING
    data: Raw = _NOTHING
    message: Raw = _NOTHING
    # LangChain has a list of each for every prompt of a batch.
    messages: list[Union["Node", str, list["Node"]]] | None = None
    generations: list[Union["Node", str, list["Node"]]] | None = None
    candidates: list[Union["Node", str]] | None = None
    contents: list[Union["Node", str]] | None = None
    choices: list[Union["Node", str]] | None = None


Nodes = list[Node | str]
_Parsed = list[Node | str | list[Node]] | Node
_UNKNOWN: Final = [Node()]
_decoder: Final = msgspec.json.Decoder(_Parsed)


def parse(document: bytes | Raw) -> tuple[Nodes, bool]:
    """Return a document's messages, and whether it was cut or otherwise not all readable."""
    cut = False
    try:
        found = _decoder.decode(document)
    except (ValueError, RecursionError):
        found, cut = _salvage(bytes(document)), True
    nodes: Any = _inside(found) if isinstance(found, Node) else found
    if nodes and type(nodes[0]) is list:
        nodes = nodes[0]
    if nodes and type(last := nodes[-1]) is Node:
        if last.blocks:
            nodes = [*map(_from_llama_index, nodes)]
        elif not last.role and (last.kwargs or last.type in _LANGCHAIN_ROLES):
            nodes = [*map(_from_langchain, nodes)]
    return nodes, cut


def _inside(envelope: Node) -> Sequence[object]:
    listed = envelope.messages or envelope.generations or envelope.contents or envelope.choices
    if not (listed or envelope.role or envelope.type or envelope.name):
        # A request or a response of OpenAI's Responses API.
        listed = _inner_nodes(envelope.output or envelope.input)
    return listed or envelope.candidates or [envelope]


def _from_langchain(node: object) -> object:
    """Its messages have a type or a class for a role, and may keep their fields one level down."""
    if not isinstance(node, Node):
        return node
    kind = node.id[-1] if isinstance(node.id, list) and node.id else node.type
    with suppress(ValueError, RecursionError):
        node = msgspec.json.decode(node.kwargs or node.data, type=Node)
    if role := _LANGCHAIN_ROLES.get(kind or ""):
        node.role, node.type, node.id = role, None, None
    return node


def _from_llama_index(node: object) -> object:
    """Its messages have blocks for parts, and keep the provider's own fields one level down."""
    if isinstance(node, Node):
        with suppress(ValueError, RecursionError):
            extra = msgspec.json.decode(node.additional_kwargs or b"{}", type=Node)
            node.tool_calls, node.tool_call_id = extra.tool_calls, extra.tool_call_id
            if not node.tool_calls:
                node.parts = msgspec.json.decode(node.blocks, type=Nodes)
    return node


def _salvage(document: bytes) -> _Parsed:
    # The partial parser leaves out a string that has no closing quote, so no id comes out halved.
    from pydantic_core import from_json

    try:
        whole = msgspec.json.encode(from_json(document, allow_partial=True))
        found: _Parsed = _decoder.decode(whole)
    except (ValueError, RecursionError):
        return []
    return found


def finish_trait(reason: object) -> int:
    """Return the trait for a finish reason, or for a list of them."""
    words = str(reason or "")[:MAX_NAME]
    if _ASKING.search(words):
        return ASKED
    if _PAUSING.search(words):
        return PAUSED
    return FINISHED if words.strip("[]', ") else 0


def _call_id(node: Node) -> str:
    found = (
        node.call_id
        or node.tool_call_id
        or node.camel_call_id
        or node.camel_use_id
        or node.tool_use_id
        or node.ref
        or node.id
    )
    return str(found)[:MAX_NAME] if found else ""


def _name_of(node: Node) -> str:
    found = node.name or node.camel_name or node.tool_name or (node.function and node.function.name)
    return declared_name(found[:MAX_NAME]) if found else ""


class _Collector:
    """Gathers calls and results from a walk over messages."""

    __slots__ = ("arguments", "earlier", "found", "granted", "recent", "requests")

    def __init__(self, cut: bool) -> None:
        self.found = Messages([], [], [], cut)
        self.recent = True
        self.arguments: list[bytes] | None = None
        self.requests: dict[str | None, str] | None = None
        self.earlier: tuple[Raw, ...] = ()
        self.granted: tuple[str | None, ...] = ()

    def walk(self, nodes: Nodes, depth: int = 0) -> None:
        if depth > _MAX_DEPTH:
            return
        for node in nodes:
            if not isinstance(node, Node) or (kind := node.type) == "text":
                continue
            if node.tool_name:
                kind = node.part_kind or node.block_type or kind
            if kind in _CALLS:
                self.call(node)
            elif node.parts and node.role not in _TOOL_ROLES:
                self.walk(node.parts, depth + 1)
            elif kind in _RESULTS:
                self.result(node)
            elif kind in PROVIDER_CALLS:
                self.call(node)
            elif kind in _APPROVAL_REQUESTS:
                self.requests = self.requests or {}
                self.requests[node.approval_id or node.camel_approval_id] = _call_id(node)
            elif kind == "function_approval_response":
                if node.approved and self.recent and (call := node.function_call):
                    self.found.approved.append(Call(_call_id(call), _name_of(call)))
            elif kind == "function_approval_request":
                self.call(node.function_call or node, "approval")
            elif kind in _APPROVAL_RESPONSES:
                if node.approved and self.recent and len(self.granted) < 1024:
                    self.granted += (node.approval_id or node.camel_approval_id,)
            else:
                self.untyped(node, depth)

    def untyped(self, node: Node, depth: int) -> None:
        """Read the shapes that are told apart by their keys."""
        if node.tool_calls:
            # Some libraries leave the same calls in the content too, as the provider sent them.
            for call in node.tool_calls:
                self.call(call)
            return
        if inner := node.function_call or node.camel_call or node.tool_use or node.tool_request:
            self.call(inner)
        elif inner := (
            node.function_response or node.camel_response or node.tool_result or node.tool_response
        ):
            self.result(inner)
        elif (node.camel_call_id and node.camel_name) or (node.name and node.arguments):
            self.call(node)
        before = len(self.found.results), len(self.granted)
        if inside := node.parts or _inner_nodes(node.content) or _inner_nodes(node.message):
            self.walk(inside, depth + 1)
        if node.role in _TOOL_ROLES and before == (len(self.found.results), len(self.granted)):
            self.result(node)

    def call(self, node: Node, excuse: str = "") -> None:
        call_id = _call_id(node)
        name = _name_of(node)
        if node.builtin or node.provider_executed or is_run_by_provider(node.type, call_id):
            excuse = "provider"
        if call_id or name:
            self.found.calls.append(Call(call_id, name, excuse))
            if self.arguments is not None:
                inner = node.function or node
                self.arguments.append(bytes(inner.arguments or inner.args or inner.input))

    def result(self, node: Node) -> None:
        content = node.response or node.result or node.output or node.content
        if not content and node.parts and isinstance(part := node.parts[0], Node):
            content = part.content or part.text
        flagged = node.is_error or node.type == "tool-error" or b"error" in bytes(node.status)
        # In messages that are cut off, a result may be an old one, which proves nothing.
        unsure = self.found.cut and not self.recent
        if node.part_kind:
            # A validator or an approver may have answered in the tool's place, in any words.
            unsure |= node.part_kind == "retry-prompt" or node.outcome not in _SUCCESS
        outcome = COMPLAINED if unsure else outcome_of(bytes(content), flagged=bool(flagged))
        repeated = self.recent and content in self.earlier
        if not self.recent and len(self.earlier) < _EARLIER_MESSAGES:
            self.earlier += (content,)
        self.found.results.append(
            Result(_call_id(node), _name_of(node), outcome, self.recent, repeated)
        )

    def finish(self) -> Messages:
        found = self.found
        if self.requests:
            answered = {result.id for result in found.results}
            granted = {self.requests.get(approval) for approval in self.granted}
            waiting = set(self.requests.values()) - answered
            for call in found.calls:
                if call.id in waiting and call.id in granted:
                    found.approved.append(call)
                elif call.id in waiting:
                    call.excuse = "approval"
        return found


def _inner_nodes(content: Raw) -> Nodes:
    if not content or memoryview(content)[0] not in b"[{":
        return []
    return parse(content)[0]


def output_of(nodes: Nodes, cut: bool = False) -> Messages:
    """Summarise what a model or an agent said."""
    collector = _Collector(cut)
    collector.walk(nodes)
    return collector.finish() if collector.requests else collector.found


def arguments_in(nodes: Nodes) -> list[bytes]:
    """Return the arguments of each call in an output, as JSON."""
    collector = _Collector(False)
    collector.arguments = []
    collector.walk(nodes)
    return collector.arguments


def _is_the_models(node: Node | str) -> bool:
    return isinstance(node, Node) and (
        node.role in _MODEL_ROLES or node.type in _CALLS or node.kind == _RESPONSE
    )


def input_of(nodes: Nodes, cut: bool = False) -> Messages:
    """Summarise the end of what a model or an agent was told."""
    spoke = len(nodes)
    while spoke and not _is_the_models(nodes[spoke - 1]):
        spoke -= 1
    collector = _Collector(cut)
    collector.found.history = spoke > 0
    collector.recent = False
    collector.walk(nodes[max(0, spoke - _EARLIER_MESSAGES) : spoke])
    # Where the end is cut off, what looks recent may be history.
    collector.recent = not cut
    collector.walk(nodes[spoke:-1])
    results = len(collector.found.results)
    collector.walk(nodes[max(spoke, len(nodes) - 1) :])
    collector.found.answering = len(collector.found.results) > results and not cut
    is_users = bool(nodes) and getattr(nodes[-1], "role", None) == "user" and not cut
    found = collector.finish()
    found.prompted = is_users and not (found.answering or found.approved or collector.granted)
    return found


def read_output(document: bytes | None) -> Messages | None:
    """Read an output document. A placeholder, or an object of unknown shape, is not a record."""
    if not document:
        return None
    nodes, cut = parse(document)
    if not cut and nodes == _UNKNOWN:
        return None
    return output_of(nodes, cut) if nodes or not cut or b"{" in document else None


def read_input(document: bytes | None) -> Messages | None:
    """Read an input document. A placeholder reads as cut: something is there, but unseen."""
    return input_of(*parse(document)) if document else None
