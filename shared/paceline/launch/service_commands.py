"""The command lines of the services, which the library runs and never imports."""

import json
import sys

from paceline.base.url_secrets import conceal_all

LAUNCHER = "launcher"
"""The launcher's name as a service. It is also the member id of a job's head."""
ERROR_FILE_FLAG = "--error-file"
"""Names the file in which a command leaves an error that a restart cannot mend."""


def command_of(service: str, *arguments: object) -> list[str]:
    """-P keeps a file in the working folder, such as tokenize.py, from standing in for a module."""
    return [
        sys.executable,
        "-P",
        "-m",
        f"paceline_{service}",
        *(conceal_all(str(each)) for each in arguments),
    ]


def override(key: str, text: str) -> str:
    """A KEY=VALUE setting whose value stays a string, whatever it looks like."""
    return f"{key}={json.dumps(text, ensure_ascii=False)}"
