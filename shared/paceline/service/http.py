"""A service's HTTP port. It is bound at once, but aiohttp is loaded only when the first caller comes."""

import asyncio
import socket
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

from paceline.base.address import Address
from paceline.base.errors import InputError
from paceline.base.tasks import until_ready

if TYPE_CHECKING:
    from aiohttp.web import Application


def bind(address: Address, setting: str = "--http") -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        return socket.create_server(address, family=family)
    except OSError as error:
        raise InputError(f"cannot listen on {address}: {error.strerror}. Change {setting}.") from None


def url_of(listener: socket.socket, advertise: str | None = None) -> str:
    return f"http://{Address(*listener.getsockname()[:2]).advertised(advertise)}"


async def serve_on_demand(listener: socket.socket, build: Callable[[], "Application"]) -> NoReturn:
    """`build` runs in a thread, where its imports hold up no heartbeat."""
    listener.setblocking(False)
    await until_ready(listener.fileno())
    app = await asyncio.to_thread(build)
    from aiohttp import web

    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.2)
    await runner.setup()
    try:
        await web.SockSite(runner, listener).start()
        await asyncio.Future()
    finally:
        await runner.cleanup()
    raise AssertionError("unreachable")
