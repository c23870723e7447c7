"""A message is one line of JSON: an object with its dataclass's fields, and its class's name as "type"."""

import dataclasses
import functools
import json
import types
import typing
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:

    def dataclass_transform(**_: Any) -> Any:
        return lambda cls: cls


@dataclass_transform(frozen_default=True)
class Message:
    """Each subclass is a frozen dataclass."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True)(cls)


def encode(message: Any) -> bytes:
    fields = {"type": type(message).__name__, **vars(message)}
    # A file's name may hold bytes that are not UTF-8, and JSON may not.
    return json.dumps(fields, ensure_ascii=False, default=vars).encode(errors="replace")


def decode(line: str | bytes, union: Any) -> Any:
    """Read one of the messages in `union`."""
    fields = json.loads(line)
    classes = {each.__name__: each for each in typing.get_args(union)}
    return _build(classes[fields.pop("type")], fields)


_hints = functools.cache(typing.get_type_hints)


def _build(hint: Any, value: Any) -> Any:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if value is None:
        return None
    if origin in (typing.Union, types.UnionType):
        return _build(arguments[0], value)
    if origin is list:
        return [_build(arguments[0], each) for each in value]
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        hints = _hints(hint)
        return hint(**{name: _build(hints[name], each) for name, each in value.items()})
    return value
