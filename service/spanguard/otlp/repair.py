"""Replaces invalid UTF-8, which the Collector passes on and the protobuf library refuses."""

from typing import Any

from google.protobuf.descriptor_pb2 import FieldDescriptorProto
from google.protobuf.message import Message

from spanguard.otlp.variants import variant


def _string_as_bytes(field: FieldDescriptorProto) -> None:
    if field.type == field.TYPE_STRING:
        field.type = field.TYPE_BYTES


def valid_text(encoded: bytes) -> bytes:
    return encoded.decode(errors="replace").encode()


def _repair(message: Any, original: Any) -> None:
    # Values tell whether a field is repeated, since protobuf 5 has no `is_repeated`.
    for field, value in message.ListFields():
        declared = original.fields_by_number[field.number]
        if declared.message_type is not None:
            for item in (value,) if isinstance(value, Message) else value:
                _repair(item, declared.message_type)
        elif declared.type == declared.TYPE_STRING and isinstance(value, bytes):
            setattr(message, field.name, valid_text(value))
        elif declared.type == declared.TYPE_STRING:
            value[:] = map(valid_text, value[:])


def repaired(message_class: Any, encoded: bytes) -> bytes:
    """Raises DecodeError if something other than text is wrong."""
    message = variant(message_class, _string_as_bytes).FromString(encoded)
    _repair(message, message_class.DESCRIPTOR)
    return bytes(message.SerializeToString())
