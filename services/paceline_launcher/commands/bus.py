"""`paceline bus`: JSON lines to and from messages.

A line is a message's fields with its `type`. Bytes are written {"base64": "…"}, or for sending also
{"utf8": "…"}. An array's `data` may be replaced by `values`, a nested list.
"""

import asyncio
import base64
import json
import sys
from contextlib import suppress
from typing import Any

import numpy as np

from paceline.base.errors import InputError, MessageError
from paceline.base.terminal import echo
from paceline.base.values import Json
from paceline.bus.access import Access
from paceline.checkpoint.run_folder import open_run
from paceline.launch.local_run import access_of
from paceline.wire.array import Array
from paceline.wire.codec import from_fields, to_fields
from paceline.wire.message import Message


def send(
    stream: str, /, *, job_id: str | None = None, run: str | None = None, reply_to: str | None = None
) -> None:
    """
    Args:
        run: A running job's folder, in place of PACELINE_REDIS_URL and --job-id.
        reply_to: The stream to which answers should go.
    """

    async def send_lines() -> None:
        async with _access(job_id, run).bus() as bus:
            for number, line in enumerate(sys.stdin.buffer, 1):
                if line.strip():
                    await bus.send(stream, _parse(line, number), reply_to=reply_to)

    asyncio.run(send_lines())


def tail(
    stream: str, /, *, job_id: str | None = None, run: str | None = None, count: int | None = None
) -> None:
    """
    Args:
        run: A running job's folder, in place of PACELINE_REDIS_URL and --job-id.
        count: Exit after this many.
    """

    async def print_lines() -> None:
        async with _access(job_id, run).bus() as bus:
            printed = 0
            async for delivery in bus.follow(stream):
                echo(json.dumps(_for_json(to_fields(delivery.message))), flush=True)
                if (printed := printed + 1) == count:
                    return

    asyncio.run(print_lines())


def _access(job_id: str | None, run: str | None) -> Access:
    if run is None:
        return Access.from_environment(job_id)
    if access := access_of(open_run(run)):
        return access
    raise InputError(f"{run} is not running")


def _parse(line: bytes, number: int) -> Message:
    try:
        fields = json.loads(line, object_hook=_from_json)
        if not isinstance(fields, dict):
            raise MessageError('a message is an object, such as {"type": "Stop"}')
        return from_fields(fields)
    except (MessageError, TypeError, ValueError, OverflowError) as error:
        raise InputError(f"line {number}: {error}") from None


def _from_json(fields: Json) -> Any:
    if fields.keys() == {"base64"}:
        return base64.b64decode(fields["base64"], validate=True)
    if fields.keys() == {"utf8"}:
        return str(fields["utf8"]).encode()
    if fields.keys() - {"shape"} == {"dtype", "values"}:
        values = np.array(fields["values"], dtype=fields["dtype"])
        return Array.from_numpy(values.reshape(fields.get("shape", values.shape)))
    return fields


def _for_json(value: Any) -> Any:
    if isinstance(value, bytes | memoryview):
        return {"base64": base64.b64encode(value).decode()}
    if isinstance(value, list | tuple):
        return [_for_json(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == Array.model_fields.keys() and not value["dtype"].startswith("complex"):
        with suppress(TypeError):  # numpy lacks some dtypes, such as bfloat16.
            return {
                "dtype": value["dtype"],
                "shape": value["shape"],
                "values": Array(**value).to_numpy().tolist(),
            }
    return {key: _for_json(item) for key, item in value.items()}
