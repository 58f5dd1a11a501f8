"""Messages to bytes and back: one msgpack map with the protocol version `v`, a `type`, and the fields.

Decoding builds only plain values and the classes in `paceline.wire.messages`: no code arrives in a message.
"""

import pkgutil
from functools import cache
from importlib import import_module
from typing import Any

import msgpack
from pydantic import ValidationError

from paceline.base.errors import MessageError, suggest
from paceline.base.values import Json
from paceline.wire import messages
from paceline.wire.message import Message

PROTOCOL_VERSION = 1
MAX_MESSAGE_BYTES = 256 << 20


@cache
def message_types() -> dict[str, type[Message]]:
    modules = (
        import_module(f"{messages.__name__}.{m.name}") for m in pkgutil.iter_modules(messages.__path__)
    )
    return {
        name: value
        for module in modules
        for name, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, Message) and value is not Message
    }


def to_fields(message: Message) -> Json:
    return {"type": type(message).__name__, **message.model_dump()}


def from_fields(fields: Json) -> Message:
    name = str(fields.get("type"))
    if name not in message_types():
        raise MessageError(f"unknown message type {name!r}. {suggest(name, message_types())}")
    try:
        return message_types()[name].model_validate(fields)
    except ValidationError as error:
        problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors()[:3])
        raise MessageError(f"malformed {name} ({'; '.join(problems)})") from None


def encode(message: Message) -> bytes:
    encoded: bytes = msgpack.packb({"v": PROTOCOL_VERSION, **to_fields(message)})
    _check_size(encoded)
    return encoded


def decode(encoded: bytes | bytearray) -> Message:
    _check_size(encoded)
    try:
        fields: Any = msgpack.unpackb(encoded)
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise MessageError(f"not msgpack ({error or type(error).__name__})") from None
    if not isinstance(fields, dict):
        raise MessageError(f"a message is a map, not {type(fields).__name__}")
    if fields.get("v") != PROTOCOL_VERSION:
        raise MessageError(f"protocol version {fields.get('v')!r:.20}, where {PROTOCOL_VERSION} is spoken")
    return from_fields(fields)


def _check_size(encoded: bytes | bytearray) -> None:
    if len(encoded) > MAX_MESSAGE_BYTES:
        raise MessageError(f"a message of {len(encoded):,} bytes is over the limit of {MAX_MESSAGE_BYTES:,}")
