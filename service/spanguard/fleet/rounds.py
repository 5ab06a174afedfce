"""What a replica and the database exchange in one round. It is a stored format.

Keys of posts are `scoped`, and keys of traces end with the tenant, so a tenant keys everything.
"""

from hashlib import blake2b
from typing import Final

from msgspec import Struct

from spanguard.checks.joins import Entry, Post

# A replica that is silent for this long is no longer waited for.
LAPSE: Final = 15 * 60.0


def digest(key: bytes) -> int:
    return int.from_bytes(blake2b(key, digest_size=8).digest(), signed=True)


class Bulletin(Struct, array_like=True):
    """What one replica tells all the others. Bulletins are numbered in order of commit."""

    # Digests of the keys whose posts have changed.
    changed: list[int] = []
    # Traces of which the sender has a part. Whoever has another part posts that.
    asked: list[bytes] = []
    # Traces that lack a parent, and the reply: traces of which plain spans may have passed here.
    sought: list[bytes] = []
    seen: list[bytes] = []


class Round(Struct):
    # The last bulletin that has been read; None to join the fleet.
    cursor: int | None
    # The last one that has been answered, by this round's posts at the latest.
    answered: int
    # Each trace's posts, which replace those that it had.
    posts: dict[bytes, list[Post]]
    bulletin: Bulletin
    # Digests of the keys to read, besides the watched ones that bulletins name.
    wanted: list[int]
    leaving: bool = False


class Reply(Struct):
    cursor: int
    # The number that this round's bulletin got, or else the latest one's.
    number: int
    bulletins: list[Bulletin] = []
    # All that other replicas have posted under each key that was read.
    posts: dict[int, list[Entry]] = {}
    # The keys that were too many for this round.
    unread: list[int] = []
    # Whether `cursor` is the latest bulletin.
    complete: bool = True
    # The last bulletin that each other replica has answered.
    answered: list[int] = []
    # Replicas that have stopped or lapsed within `--remember`, and which of them lapsed.
    gone: int = 0
    lapsed: frozenset[int] = frozenset()
    # Whether the database had lost track of this replica, so that all must be exchanged again.
    estranged: bool = False
    # On joining after a crash: for how many seconds this replica had been silent.
    away: float = 0.0
