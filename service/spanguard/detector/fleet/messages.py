"""What a replica and the fleet's tables exchange in one round.

Keys of entries are `scoped`, and keys of traces end with the tenant, so a tenant keys everything.
"""

from collections.abc import Container
from hashlib import blake2b

from msgspec import Struct

from spanguard.checks.index_keys import IndexEntry


def digest(key: bytes) -> int:
    return int.from_bytes(blake2b(key, digest_size=8).digest(), signed=True)


class SyncMessage(Struct, array_like=True):
    """What one replica tells all the others. Messages are numbered in order of commit."""

    # Digests of the keys whose entries have changed.
    changed: list[int] = []
    # Traces of which the sender has a part. Whoever has another part enters that in the index.
    asked: list[bytes] = []
    # Traces that lack a parent, and the reply: traces of which plain spans may have passed here.
    sought: list[bytes] = []
    seen: list[bytes] = []
    # The tenants whose requests the sender has just refused, each with the signal.
    refused: list[tuple[str, str]] = []


class SyncRequest(Struct):
    # The last message that has been read; None to join the fleet.
    cursor: int | None
    # The last one that has been answered, by this request's entries at the latest.
    answered: int
    # Each trace's entries by the digest of their key. They replace those that it had.
    entries: dict[bytes, dict[int, list[IndexEntry]]]
    message: SyncMessage
    # Digests of the keys to read, besides the subscribed ones that messages name.
    wanted: list[int]
    subscribed: Container[int]
    # Whether no entries are left for a later request.
    complete: bool
    leaving: bool = False


class SyncReply(Struct):
    cursor: int
    # The number that this request's message got, or else the latest one's.
    number: int
    messages: list[SyncMessage] = []
    # All that other replicas have entered under each key that was read.
    entries: dict[int, list[IndexEntry]] = {}
    # The keys that were too many for this round.
    unread: list[int] = []
    # Whether `cursor` is the latest message.
    complete: bool = True
    # The last message that each other replica has answered.
    answered: list[int] = []
    # Replicas that have stopped or timed out within `--remember`, and which of them timed out.
    gone: int = 0
    timed_out: frozenset[int] = frozenset()
    # Whether the database had lost track of this replica, so that all must be exchanged again.
    needs_resync: bool = False
    # On joining after a crash: for how many seconds this replica had been silent.
    away: float = 0.0
