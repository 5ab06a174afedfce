"""Copies of OTLP's message classes with one thing changed about their fields."""

from collections.abc import Callable
from functools import cache
from typing import Any

from google.protobuf.descriptor import FileDescriptor
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass

Change = Callable[[FieldDescriptorProto], None]


def _add(pool: DescriptorPool, file: FileDescriptor, change: Change) -> None:
    for dependency in file.dependencies:
        _add(pool, dependency, change)
    copy = FileDescriptorProto.FromString(file.serialized_pb)
    messages = list(copy.message_type)
    for message in messages:
        messages += message.nested_type
        for field in message.field:
            change(field)
    pool.Add(copy)


@cache
def variant(message_class: Any, change: Change) -> Any:
    """Return a class with the same wire format, with `change` applied to every field."""
    _add(pool := DescriptorPool(), message_class.DESCRIPTOR.file, change)
    return GetMessageClass(pool.FindMessageTypeByName(message_class.DESCRIPTOR.full_name))
