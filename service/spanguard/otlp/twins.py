"""Copies of OTLP's message classes with one thing changed about their fields."""

from collections.abc import Callable
from functools import cache
from typing import Any

from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor import FileDescriptor
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto

Change = Callable[[FieldDescriptorProto], None]


@cache
def _pool(change: Change) -> descriptor_pool.DescriptorPool:
    return descriptor_pool.DescriptorPool()


@cache
def _add(file: FileDescriptor, change: Change) -> None:
    for dependency in file.dependencies:
        _add(dependency, change)
    copy = FileDescriptorProto.FromString(file.serialized_pb)
    messages = list(copy.message_type)
    for message in messages:
        messages += message.nested_type
        for field in message.field:
            change(field)
    _pool(change).Add(copy)


@cache
def twin(message_class: Any, change: Change) -> Any:
    """Return a class with the same wire format, with `change` applied to every field."""
    descriptor = message_class.DESCRIPTOR
    _add(descriptor.file, change)
    found = _pool(change).FindMessageTypeByName(descriptor.full_name)
    return message_factory.GetMessageClass(found)
