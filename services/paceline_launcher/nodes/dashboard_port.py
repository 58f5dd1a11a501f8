"""The dashboard's port. The launcher holds it, so that a page outlasts restarts, the end and a resume."""

import socket
from contextlib import suppress
from select import select
from typing import TYPE_CHECKING

from paceline.base.address import Address
from paceline.base.errors import InputError
from paceline.base.tasks import at_most
from paceline.checkpoint.launch_record import newest_launch
from paceline.checkpoint.run_folder import RunFolder
from paceline.dashboard.overview import read_overview
from paceline.dashboard.token import token_of
from paceline.service.http import bind, serve_on_demand

if TYPE_CHECKING:
    from aiohttp.web import Application

_LAST_SECONDS = 2.5


def bind_dashboard(address: Address, folder: RunFolder) -> socket.socket:
    """Unless a port is named, that of the run's last launch, if it is free."""
    with suppress(InputError, OSError):
        if not address.port and (launch := newest_launch(folder)) and launch.dashboard:
            return bind(address._replace(port=Address.parse(launch.dashboard).port))
    return bind(address, "watch.dashboard")


async def show_the_end(listener: socket.socket, folder: RunFolder, secret: str | None) -> None:
    """For a moment, and only if a page is open. A hidden tab looks each time its `presence` is answered."""

    def build() -> "Application":
        from aiohttp.web import Application

        from paceline.dashboard.run_view import RunView
        from paceline.dashboard.web_app import DashboardApp

        token, app = token_of(secret) if secret else None, Application()
        DashboardApp([RunView(folder)], listener.getsockname()[0], token, {}, presence_seconds=0).add_to(app)
        return app

    with suppress(OSError):
        if read_overview(folder).is_watched or select([listener], [], [], 0)[0]:
            app = build()
            async with at_most(_LAST_SECONDS):
                await serve_on_demand(listener, lambda: app)
