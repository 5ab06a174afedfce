"""What LangChain hands to every instrumentation of it."""

import re

from spanguard.model.spans import MAX_NAME

_CALL_ID = re.compile(rb'"(?:lc_)?tool_call_id":\s*"([^"\\]{1,%d})"' % MAX_NAME)


def tool_call_id(*documents: bytes | None) -> str:
    """Find the id in a tool span's metadata, or in the tool message that it returned."""
    for content in documents:
        # A tool that returns a whole history names other calls too.
        if content and len(ids := set(_CALL_ID.findall(content))) == 1:
            return str(ids.pop().decode(errors="replace"))
    return ""
