"""A server's real process, and a job on a stream for it to follow."""

import csv
import json
import os
import sys
from contextlib import contextmanager, suppress
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from tests.ports import free_port
from tests.system.harness import running, wait_until


def rows_of(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def send(client, stream, rows):
    with client.pipeline(transaction=False) as commands:
        for row in rows:
            commands.xadd(stream, row)
        commands.execute()


class Server:
    def __init__(self, process, port):
        self.process, self.url = process, f"http://127.0.0.1:{port}"

    def ask(self, route, body=None, **headers):
        """The status and the text."""
        try:
            with urlopen(Request(f"{self.url}/{route}", body, headers), timeout=30) as reply:
                return reply.status, reply.read().decode()
        except HTTPError as error:
            return error.code, error.read().decode()

    def predict(self, records, **headers):
        status, text = self.ask("predict", json.dumps({"records": records}).encode(), **headers)
        assert status == 200, text
        return json.loads(text)

    def until_step(self, step):
        def has_it():
            assert self.process.poll() is None
            with suppress(OSError):
                return (json.loads(self.ask("healthz")[1])["step"] or 0) >= step

        wait_until(has_it, f"the server's step {step}")


@contextmanager
def serving(folder, **env):
    command = [
        sys.executable,
        "-m",
        "paceline_server",
        "serve",
        folder,
        f"--http=127.0.0.1:{(port := free_port())}",
    ]
    with running(command, env=os.environ | env) as process:
        yield Server(process, port)
