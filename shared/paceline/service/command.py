"""The outer shell of every command: its exit status, and errors without a traceback."""

import gc
import io
import logging
import os
import signal
import sys
from importlib.metadata import version
from typing import Annotated, NoReturn

from cyclopts import App, CycloptsError, Parameter

from paceline.base.errors import InputError, PacelineError
from paceline.base.terminal import echo
from paceline.service.interrupts import repeat_lost_interrupts
from paceline.service.logs import Warnings

Overwrite = Annotated[bool, Parameter(help="Replace files that are there already.")]


def new_app(name: str, summary: str) -> App:
    return App(
        name=name,
        help=summary,
        version=lambda: version("paceline"),
        default_parameter=Parameter(negative=()),
        result_action="return_int_as_exit_code_else_zero",
    )


def run_app(app: App) -> NoReturn:
    # Imports make millions of lasting objects, which the default settings would scan again and again.
    gc.set_threshold(50_000, 20, 20)
    repeat_lost_interrupts()
    if logging.lastResort:
        logging.lastResort.setFormatter(Warnings())
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A sample or a path may not fit the locale.
    try:
        status = app(exit_on_error=False)
        sys.stdout.flush()
    except CycloptsError:
        status = InputError.exit_status
    except PacelineError as error:
        echo(f"error: {error}", file=sys.stderr)
        status = error.exit_status
    except BrokenPipeError:
        # The reader, such as `head`, has what it wanted. Python would complain again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 128 + signal.SIGPIPE
    sys.exit(status)
