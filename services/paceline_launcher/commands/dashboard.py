"""`paceline dashboard`: the page, for runs that need not be running."""

import secrets
import sys

from aiohttp import web

from paceline.base.address import Address
from paceline.base.errors import InputError
from paceline.base.terminal import echo
from paceline.checkpoint.run_folder import open_run
from paceline.dashboard.run_view import RunView
from paceline.dashboard.token import link_to, token_of
from paceline.dashboard.web_app import DashboardApp, is_loopback
from paceline.service.http import bind, url_of


def dashboard(run: str, /, *more: str, http: str = "127.0.0.1") -> None:
    """
    Args:
        run: A run folder.
        more: Others to compare it with. By default, the run that it was forked from.
        http: HOST or HOST:PORT to serve the page at. Beyond loopback it needs the token in the printed link.
    """
    folders = [open_run(location) for location in (run, *more)]
    if not more and (parent := folders[0].read_parent()):
        try:
            folders.append(open_run(parent.run))
        except InputError as error:
            echo(f"the run that this was forked from is not shown: {error}", file=sys.stderr)
    views = list(map(RunView, folders))
    listener, secret = bind(Address.parse(http)), secrets.token_hex(32)
    host, app = listener.getsockname()[0], web.Application()
    DashboardApp(views, host, token_of(secret), {}).add_to(app)
    echo(f"dashboard: {link_to(url_of(listener), None if is_loopback(host) else secret)}", flush=True)
    web.run_app(app, sock=listener, print=None, access_log=None, shutdown_timeout=0.2)
