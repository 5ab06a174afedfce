"""The content of findings, compressed in blocks of neighbours, which have most of it in common."""

from collections.abc import Iterable
from typing import Any, Final

import msgspec
import sqlalchemy as sa
import zstandard
from msgspec import Raw

from spanguard.checks.report import Finding
from spanguard.store.database import Session, replace
from spanguard.store.schema import blocks

BLOCK_BITS: Final = 5
_SLOT: Final = (1 << BLOCK_BITS) - 1

# An encoded skeleton, and how many spans its trace has.
Skeleton = tuple[bytes, int]

_encode = msgspec.msgpack.Encoder().encode
_decode_slots = msgspec.msgpack.Decoder(dict[int, Raw]).decode
_decode_fields = msgspec.msgpack.Decoder(list[Any]).decode
_decode_skeletons = msgspec.msgpack.Decoder(list[tuple[Skeleton, list[int]]]).decode


def _skeletons(packed: bytes) -> dict[int, Skeleton]:
    shared = _decode_skeletons(zstandard.decompress(packed))
    return {slot: skeleton for skeleton, slots in shared for slot in slots}


def read_findings(session: Session, numbers: Iterable[int]) -> dict[int, Finding]:
    wanted: dict[int, list[int]] = {}
    for number in numbers:
        wanted.setdefault(number >> BLOCK_BITS, []).append(number)
    query = sa.select(blocks.c.block, blocks.c.findings)
    found, decompress = {}, zstandard.ZstdDecompressor().decompress
    for block, packed in session.execute(query.where(session.among(blocks.c.block, wanted))):
        slots = _decode_slots(decompress(packed))
        for number in wanted[block]:
            found[number] = Finding(*_decode_fields(slots[number & _SLOT]))
    return found


def read_skeletons(session: Session, numbers: list[int]) -> dict[int, Skeleton]:
    wanted = session.among(blocks.c.block, {number >> BLOCK_BITS for number in numbers})
    rows = session.execute(sa.select(blocks.c.block, blocks.c.skeletons).where(wanted))
    found = {block: _skeletons(packed) for block, packed in rows}
    return {number: found[number >> BLOCK_BITS][number & _SLOT] for number in numbers}


def write(session: Session, contents: dict[int, tuple[Finding, Skeleton]]) -> None:
    """Add or replace the content of findings, by their numbers."""
    touched: dict[int, tuple[dict[int, Any], dict[int, Skeleton]]]
    touched = {block: ({}, {}) for block in {number >> BLOCK_BITS for number in contents}}
    for row in session.execute(blocks.select().where(session.among(blocks.c.block, touched))):
        slots = _decode_slots(zstandard.decompress(row.findings))
        touched[row.block] = slots, _skeletons(row.skeletons)
    fields = msgspec.structs.astuple
    for number, (finding, skeleton) in contents.items():
        findings, skeletons = touched[number >> BLOCK_BITS]
        findings[number & _SLOT], skeletons[number & _SLOT] = fields(finding), skeleton
    plain: list[Any] = []
    for findings, skeletons in touched.values():
        shared: dict[Skeleton, list[int]] = {}
        for slot, skeleton in skeletons.items():
            shared.setdefault(skeleton, []).append(slot)
        plain += [_encode(findings), _encode(list(shared.items()))]
    # One call, since each gives up the GIL and then waits for the event loop to return it.
    frames = zstandard.ZstdCompressor(level=1).multi_compress_to_buffer(plain)
    packed = [frames[number].tobytes() for number in range(len(plain))]
    session.insert(blocks, sorted(zip(touched, packed[::2], packed[1::2], strict=True)), replace)
