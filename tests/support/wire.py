"""Protobuf's wire format by hand, for input that the generated classes will not write."""

from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet

VARINT, FIXED64, SIZED, FIXED32 = 0, 1, 2, 5

Field = tuple[int, int, bytes | int]


def varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def sized(number: int, *parts: bytes) -> bytes:
    return encode([(number, SIZED, b"".join(parts))])


def fields(message: bytes) -> list[Field]:
    """One level of a message, without groups. Raises DecodeError."""
    found = UnknownFieldSet(Empty.FromString(message))
    return [(f.field_number, f.wire_type, f.data) for f in found if isinstance(f.data, bytes | int)]


def encode(some: list[Field]) -> bytes:
    parts = []
    for number, kind, content in some:
        parts.append(varint(number << 3 | kind))
        if kind == SIZED:
            parts += varint(len(content)), content
        elif kind == VARINT:
            parts.append(varint(content))
        else:
            parts.append(content.to_bytes(8 if kind == FIXED64 else 4, "little"))
    return b"".join(parts)


def envelope(*items: bytes, resource: bytes = b"", scope: bytes = b"", field: int = 2) -> bytes:
    """A request of any signal around encoded items. `field` is where the scope goes."""
    by_scope = sized(field, sized(1, scope), *(sized(2, item) for item in items))
    return sized(1, sized(1, resource), by_scope)
