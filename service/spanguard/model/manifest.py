"""The manifest: an attribute that lists the spans which were made below its span.

    1;t,SPAN_ID,PARENT_ID,START,END,TOOL,CALL_ID;m,SPAN_ID,,START,END,,;.

docs/causes.md defines the format.
"""

from typing import Final, NamedTuple
from urllib.parse import unquote

from spanguard.model.names import declared_name
from spanguard.model.spans import AGENT, MAX_NAME, MODEL, OTHER, TOOL

KEY: Final = "spanguard.manifest"
VERSION: Final = "1"
MAX_ENTRIES: Final = 1000
# What ends a manifest that lists everything, and one that has reached the bound.
COMPLETE, FULL = ".", "+"
LETTERS: Final = {TOOL: "t", MODEL: "m", AGENT: "a", OTHER: "p"}
_ROLES: Final = {letter: role for role, letter in LETTERS.items()}


class Entry(NamedTuple):
    role: int
    id: bytes
    # Empty for a child of the manifest's own span.
    parent: bytes
    # In nanoseconds after the start of the manifest's own span.
    start: int
    end: int
    tool: str
    call_id: str


def listed_ids(manifest: str) -> list[bytes]:
    """Return the ids alone, which is all that a whole run needs."""
    try:
        return [bytes.fromhex(row[2:18]) for row in _rows(manifest)]
    except ValueError:
        return [entry.id for entry in entries(manifest)]


def entries(manifest: str) -> list[Entry]:
    """A row that cannot be read is left out, as if its span were not listed."""
    found = []
    for row in _rows(manifest):
        try:
            role, own, parent, start, end, tool, call_id, *_ = row.split(",")
            ids, times = (bytes.fromhex(own), bytes.fromhex(parent)), (int(start), int(end))
            names = declared_name(unquote(tool)), unquote(call_id)[:MAX_NAME]
            if len(ids[0]) == 8 and len(ids[1]) in (0, 8) and max(map(abs, times)) < 2**60:
                found.append(Entry(_ROLES[role], *ids, *times, *names))
        except (ValueError, KeyError):
            continue
    return found


def _rows(manifest: str) -> list[str]:
    """The last piece is the ending, or a row that a limit on length has cut."""
    version, *rows = manifest.split(";", MAX_ENTRIES + 1)
    return rows[:-1] if version == VERSION else []
