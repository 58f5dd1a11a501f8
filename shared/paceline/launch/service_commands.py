"""The command lines of the services, which the library runs and never imports."""

import sys

from paceline.base.url_secrets import conceal_all

LAUNCHER = "launcher"
"""Its service. It is also the member id of a job's head."""


def command_of(service: str, *arguments: object) -> list[str]:
    """-P keeps a file in the working folder, such as tokenize.py, from standing in for a module."""
    return [
        sys.executable,
        "-P",
        "-m",
        f"paceline_{service}",
        *(conceal_all(str(each)) for each in arguments),
    ]
