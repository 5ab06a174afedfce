"""Rebuilds messages that are spread over numbered attributes, one attribute per field."""

import re
from bisect import bisect_left
from functools import lru_cache

from msgspec import Raw

from spanguard.dialects.parsing.messages import Node, Nodes
from spanguard.dialects.parsing.values import Attributes, document, text

_KEY = re.compile(
    r"(?P<message>\d{1,9})\.(?:message\.)?(?:"
    r"tool_calls\.(?P<call>\d{1,9})\.(?:tool_call\.)?(?:function\.)?(?P<of_call>id|name|arguments)"
    r"|function_call[._](?P<of_legacy_call>name)"
    r"|(?P<field>role|name|tool_call_id|finish_reason|content)"
    r"|contents\.0\.message_content\.text)"
)


_MAX_KEY = 200


@lru_cache(maxsize=8192)
def _place(key: str, skip: int) -> tuple[int, int, str] | None:
    """Return the message's number, the call's number (-1 for none) and the field."""
    match = _KEY.fullmatch(key, skip)
    if match is None:
        return None
    message = int(match["message"])
    if of_call := match["of_call"] or match["of_legacy_call"]:
        return message, int(match["call"] or 0), of_call
    return message, -1, match["field"] or "content"


def nodes_under(attributes: Attributes, prefix: str, *, content: bool) -> Nodes:
    """Return the messages whose keys start with `prefix`, in order."""
    nodes: dict[tuple[int, int], Node] = {}
    skip = len(prefix)
    # Sorting and bisecting cost less than a test of each key.
    keys = sorted(attributes)
    for key in keys[bisect_left(keys, prefix + "0") : bisect_left(keys, prefix + ":")]:
        if len(key) > _MAX_KEY or (place := _place(key, skip)) is None:
            continue
        message, call, name = place
        node = nodes.get((message, call))
        if node is None:
            node = nodes[message, call] = Node("tool_call" if call >= 0 else None)
        if name != "content" and name != "arguments":
            setattr(node, name, text(attributes, key))
        elif content and name == "arguments":
            node.arguments = Raw(document(attributes, key) or b"")
        elif content:
            # The quote keeps a result that happens to be JSON from being read as parts.
            node.content = Raw(b'"' + (document(attributes, key) or b""))
    return [nodes[place] for place in sorted(nodes)]
