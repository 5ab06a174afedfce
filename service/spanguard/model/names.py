"""Keeps free text out of names. Some instrumentations name a span after the prompt or the query.

Labels and stored findings are read by more people than traces are, so a name must look like one.
"""

import re
from functools import lru_cache
from typing import Final

WITHHELD_NAME: Final = "[withheld]"

# An attribute that is meant for a name may have a few words, but none of these signs of prose:
# a sentence's end (unlike `Sr.`), an address, a long number, or long unspaced text.
_PROSE: Final = re.compile(
    r"[?!;\"@=\n\u3002\uff0c\uff1f\uff01]|\w{5}\.(?:\s|$)|\s.*\.task$|(?:\S+\s+){8}"
    r"|(?:\s|[^ -~])\d[\d -]{6}|[\u0e00-\U0010ffff]{16}"
)
_MAX_DECLARED: Final = 100
# A span's name has no such promise, so it must be an identifier, or an operation and its target.
_IDENTIFIER: Final = re.compile(r"[\w.:/{}()<>*$#+-]{1,128}", re.ASCII)
_OPERATION: Final = re.compile(
    r"[a-z]+(?:[_/.][a-z]+)+|(?i:chat|embeddings|retrieval|step|turn|tool|http|get|post|put|patch"
    r"|delete|head|options|query|select|insert|update|send|publish|receive|process|create)"
)


@lru_cache(maxsize=8192)
def declared_name(text: str) -> str:
    """Return an agent's or a tool's name, if that is what it is."""
    text = text.strip()
    return WITHHELD_NAME if len(text) > _MAX_DECLARED or _PROSE.search(text) else text


@lru_cache(maxsize=8192)
def span_name(text: str, label: str) -> str:
    """Return as much of a span's name as cannot be free text. `label` is its declared name."""
    text = text.strip()
    if text == label or _IDENTIFIER.fullmatch(text):
        return text
    operation, _, target = text.partition(" ")
    if _OPERATION.fullmatch(operation):
        return text if target == label or _IDENTIFIER.fullmatch(target) else operation
    return label or (text and WITHHELD_NAME)
