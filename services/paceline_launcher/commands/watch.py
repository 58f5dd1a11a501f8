"""The subcommands that show what a run did."""

from pathlib import Path

from paceline.service.command import Overwrite


def dashboard(run: str, /, *more: str, http: str = "127.0.0.1") -> None:
    """Show runs from their folders, and compare their curves.

    Parameters
    ----------
    run
        A run folder.
    more
        Others to compare it with.
    http
        HOST or HOST:PORT to serve the page at. Beyond loopback it needs the token in the printed link.
    """
    from paceline_launcher.commands.dashboard import serve_runs

    serve_runs([run, *more], http)


def trace(
    run: str, /, *, steps: int = 5, to: Path = Path("trace.json"), overwrite: Overwrite = False
) -> None:
    """Write a run's latest steps, with all services on one timeline, in Chrome's trace format.

    Parameters
    ----------
    steps
        How many, up to 50.
    to
        The file to write.
    """
    from paceline_launcher.commands.trace import write_trace

    write_trace(run, steps, to, overwrite)


COMMANDS = (dashboard, trace)
