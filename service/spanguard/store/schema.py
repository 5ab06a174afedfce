"""The tables, and how a store is brought to the current version.

Findings are numbered in the order in which they are stored, and leave in that order. A number
says which `bucket` of the indexes and rollups a finding is in, and which block holds its content.
Every index starts with the bucket, which keeps a flood's writes to a few pages.

Text from spans is stored as UTF-8 bytes, since PostgreSQL's text cannot hold NUL.
"""

from collections.abc import Callable
from hashlib import blake2b
from typing import Final

import sqlalchemy as sa

from spanguard.store.records import LABELS, StoreError

BUCKET_BITS: Final = 15
# The group under which `rollups` counts a whole bucket.
EVERYTHING: Final = 0

# `MIGRATIONS[n - 1]` takes a store from version n to the next, in the transaction that opens it.
# The version also covers what is encoded in the tables, such as the order of a finding's fields.
MIGRATIONS: Final[list[Callable[[sa.Connection], None]]] = []

metadata: Final = sa.MetaData()
# Only a key of exactly this type is SQLite's row id.
_INTEGER: Final = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def _table(
    name: str, key: str, integers: str = "", blobs: str = "", *, clustered: bool = False
) -> sa.Table:
    return sa.Table(
        f"spanguard_{name}",
        metadata,
        *(sa.Column(n, _INTEGER, nullable=False, autoincrement=False) for n in integers.split()),
        *(sa.Column(n, sa.LargeBinary, nullable=False) for n in blobs.split()),
        sa.PrimaryKeyConstraint(*key.split()),
        sqlite_with_rowid=not clustered,
    )


# One row, which every writer locks. Findings numbered from `first` to before `next` are stored.
head: Final = _table(
    "head", "id", "id version first next evicted_until backfill_replica backfill_until"
)
# `key`, `grp`, `trace` and `call` are digests. `changed` is when it was last resolved or reopened.
# A lost call ran between the seconds `opens` and `closes`.
findings: Final = _table(
    "findings",
    "number",
    "number bucket key grp trace call seen opens closes changed resolved resolution",
)
sa.Index("spanguard_by_key", findings.c.bucket, findings.c.key)
sa.Index("spanguard_by_group", findings.c.bucket, findings.c.resolved, findings.c.grp)
sa.Index("spanguard_by_trace", findings.c.bucket, findings.c.trace)
sa.Index("spanguard_by_call", findings.c.bucket, findings.c.call)
# The seconds between which the spans of a bucket's findings started.
buckets: Final = _table("buckets", "bucket", "bucket earliest latest")
blocks: Final = _table("blocks", "block", "block", "findings skeletons")
groups: Final = _table("groups", "grp", "grp", " ".join(LABELS))
rollups: Final = _table(
    "rollups", "grp bucket", "grp bucket open resolved first last", clustered=True
)
# When a finding was last counted without being stored.
gaps: Final = _table("gaps", "kind severity", "seen", "kind severity")
hours: Final = _table("hours", "hour agent", "hour agent", "content", clustered=True)
# The counters of each replica, as far as `hours` includes them; and the expiry clock.
replicas: Final = _table("replicas", "replica", "replica seen", "totals")
credits: Final = _table("credits", "replica number", "replica number seen", "findings")

# A fleet's replicas, with the last of its bulletins that each has answered.
members: Final = _table("members", "replica", "replica seen answered stopped")
bulletins: Final = _table("bulletins", "number", "number replica seen", "content")
# `owner` is a digest of a replica, a tenant and a trace; `key`, of a tenant and a join's key.
posts: Final = _table("posts", "owner key", "owner key replica seen", "entries")
sa.Index("spanguard_posts_by_key", posts.c.key)
sa.Index("spanguard_posts_by_age", posts.c.seen)


def digest(text: str) -> int:
    return int.from_bytes(blake2b(text.encode(), digest_size=8).digest(), signed=True)


def key_of(finding_id: str) -> int:
    """A finding's id is a digest already."""
    return int(finding_id[:16], 16) - 2**63


def migrate(connection: sa.Connection) -> None:
    """The caller holds a lock that keeps other replicas out."""
    current = len(MIGRATIONS) + 1
    if not sa.inspect(connection).has_table(head.name):
        metadata.create_all(connection)
        connection.execute(head.insert(), dict.fromkeys(head.c.keys(), 0) | {"version": current})
        return
    found = connection.execute(sa.select(head.c.version)).scalar_one()
    if found < current:
        for step in MIGRATIONS[found - 1 :]:
            step(connection)
        connection.execute(head.update().values(version=current))
    else:
        require_current(found)


def require_current(version: int) -> None:
    if version != len(MIGRATIONS) + 1:
        raise StoreError(
            f"it has schema version {version}, and this spanguard uses {len(MIGRATIONS) + 1}; "
            "upgrade spanguard"
        )
