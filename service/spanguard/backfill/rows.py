"""What the command sends to the hop, and what can become of it."""

from typing import Final, Literal, NamedTuple

MAX_ROWS: Final = 1000
# Nanoseconds from 2001 to 2262. Within them, a number's size gives away its unit.
EARLIEST: Final = 10**18
LATEST: Final = 2**63 - 1

Outcome = Literal["matched", "already_done", "unmatched", "ambiguous", "held_back"]
# Why a row is held back.
Reason = Literal["other_tool", "outside_run"]


class Row(NamedTuple):
    """One tool execution. An error's text never leaves the log."""

    call_id: str
    start_unix_nano: int
    end_unix_nano: int
    tool: str = ""
    failed: bool = False
