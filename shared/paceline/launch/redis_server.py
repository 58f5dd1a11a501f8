"""A private Redis: on a Unix socket in a folder of its own, with a password, and nothing kept on disk."""

import secrets
import socket
import subprocess
import tempfile
import time
from pathlib import Path
from urllib.parse import quote

from paceline.base.address import Address
from paceline.base.errors import JobError
from paceline.launch.redis_binary import find_server

_START_SECONDS = 30
_LONGEST_SOCKET_PATH = 100


def private_folder() -> Path:
    """A new folder that only this user can enter, with a path short enough to hold a Unix socket."""
    fits = len(tempfile.gettempdir().encode()) < _LONGEST_SOCKET_PATH - 40
    return Path(tempfile.mkdtemp(prefix="paceline-", dir=None if fits else "/tmp"))


class PrivateRedis:
    """The settings of a server. Whoever runs `command` owns the process, and may run it again."""

    def __init__(self, folder: Path, listen: Address | None = None, password: str | None = None) -> None:
        """With `listen`, other machines can reach it too."""
        self.socket = folder / "redis.sock"
        self.log = folder / "redis.log"
        password = password or secrets.token_hex(16)
        network = f"bind {listen.host}\nport {listen.port}" if listen else "port 0"
        settings = folder / "redis.conf"
        settings.touch(mode=0o600)
        settings.write_text(
            f'{network}\nunixsocket "{self.socket}"\nunixsocketperm 700\nrequirepass {password}\n'
            f'save ""\nappendonly no\nmaxmemory-policy noeviction\ndir "{folder}"\n'
        )
        self.command = [str(find_server()), str(settings)]
        self.environment = {"LC_ALL": "C"}
        """The server refuses to start under a locale that is not installed, as ssh often passes on."""
        self.url = f"unix://:{password}@{quote(str(self.socket))}"

    def accepts_connections(self) -> bool:
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(str(self.socket)) == 0

    def wait_for(self, process: "subprocess.Popen[bytes]") -> None:
        """Until a server that was just started, with its output in `log`, accepts connections."""
        deadline = time.monotonic() + _START_SECONDS
        while not self.accepts_connections():
            if process.poll() is not None or time.monotonic() > deadline:
                raise JobError(f"Redis did not start:\n{self.log.read_text()[-1000:]}")
            time.sleep(0.01)
