"""The `paceline-server` command."""

import os
from typing import Annotated

from cyclopts import Parameter

from paceline.base.address import Address
from paceline.base.errors import InputError
from paceline.launch.model_commands.cli_flags import Device
from paceline.service.command import new_app, run_app
from paceline.service.http import bind
from paceline.service.logs import LOG_FORMAT, LogFormat, start_logging

app = new_app(
    "paceline-server", "Answers POST /predict with a run's model, and follows the run as it trains."
)
TOKEN = "PACELINE_TOKEN"


@app.command
def serve(
    run: str,
    /,
    *,
    http: str = "127.0.0.1:8000",
    device: Device = None,
    log_format: Annotated[LogFormat, Parameter(env_var=LOG_FORMAT)] = "text",
) -> None:
    """Serve a run folder or an exported model, until SIGTERM or Ctrl-C.

    Args:
        http: HOST:PORT to listen on. Beyond loopback, callers must send the value of PACELINE_TOKEN.
    """
    from ipaddress import ip_address

    token, listener = os.environ.get(TOKEN), bind(Address.parse(http))
    if not (token or ip_address(listener.getsockname()[0]).is_loopback):
        raise InputError(f"{http} is open to other machines; set {TOKEN} to a secret that callers must send")
    start_logging("server", "server", form=log_format)
    import uvloop

    from paceline_server.service import serve_run

    uvloop.run(serve_run(run, listener, token, device))


def main() -> None:
    run_app(app)
