"""Replaces invalid UTF-8, which the Collector passes on and the protobuf library refuses."""

from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.descriptor_pb2 import FieldDescriptorProto

from spanguard.otlp.twins import twin


def _string_as_bytes(field: FieldDescriptorProto) -> None:
    if field.type == field.TYPE_STRING:
        field.type = field.TYPE_BYTES


def valid_text(encoded: bytes) -> bytes:
    return encoded.decode(errors="replace").encode()


def _repair(message: Any, original: Any) -> None:
    for field, value in message.ListFields():
        declared = original.fields_by_number[field.number]
        if declared.message_type is not None:
            for item in value if field.is_repeated else (value,):
                _repair(item, declared.message_type)
        elif declared.type == FieldDescriptor.TYPE_STRING and field.is_repeated:
            value[:] = map(valid_text, value[:])
        elif declared.type == FieldDescriptor.TYPE_STRING:
            setattr(message, field.name, valid_text(value))


def repaired(message_class: Any, encoded: bytes) -> bytes:
    """Raises DecodeError if something other than text is wrong."""
    message = twin(message_class, _string_as_bytes).FromString(encoded)
    _repair(message, message_class.DESCRIPTOR)
    result: bytes = message.SerializeToString()
    return result
