"""Protobuf message classes from plain dicts, so that no .proto file has to be compiled."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_Field = descriptor_pb2.FieldDescriptorProto
_SCALARS = {
    float: _Field.TYPE_DOUBLE,
    int: _Field.TYPE_INT32,
    str: _Field.TYPE_STRING,
    bool: _Field.TYPE_BOOL,
    bytes: _Field.TYPE_BYTES,
}


class Numbered(NamedTuple):
    """A field with its number, which only the binary format needs."""

    number: int
    kind: Any


def message_class(fields: Mapping[str, Any]) -> Any:
    """A field is given by its type or its default. A dict is a message, a list repeats its item, a tuple is an enum."""
    file = descriptor_pb2.FileDescriptorProto(name="root.proto")
    _describe(file.message_type.add(name="Root"), fields)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Root"))


def _describe(message: descriptor_pb2.DescriptorProto, fields: Mapping[str, Any]) -> None:
    for position, (name, given) in enumerate(fields.items(), 1):
        number, kind = given if isinstance(given, Numbered) else (position, given)
        field = message.field.add(name=name, json_name=name, number=number, label=_Field.LABEL_OPTIONAL)
        if isinstance(kind, list):
            field.label, kind = _Field.LABEL_REPEATED, kind[0]
        if isinstance(kind, dict):
            field.type, field.type_name = _Field.TYPE_MESSAGE, f"Of_{name}"
            _describe(message.nested_type.add(name=field.type_name), kind)
        elif isinstance(kind, tuple):
            # An enum's words belong to the scope around it, so each enum gets its own.
            field.type, field.type_name = _Field.TYPE_ENUM, f"Of_{name}.Word"
            enum = message.nested_type.add(name=f"Of_{name}").enum_type.add(name="Word")
            for value, word in enumerate(kind):
                enum.value.add(name=word, number=value)
        elif isinstance(kind, type):
            field.type = _SCALARS[kind]
        else:
            field.type = _SCALARS[type(kind)]
            field.default_value = str(kind).lower() if isinstance(kind, bool) else str(kind)
