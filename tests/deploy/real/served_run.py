"""A run for a deployed server, and a caller on another machine."""

import json
import sys
import tempfile
from pathlib import Path

from paceline import load_model
from tests.server.harness import rows_of
from tests.system.harness import paceline
from tests.system.test_sparse_tables import write_job

_CALL = """
import http.client, json, sys
host, port, route, body, token = sys.argv[1:]
caller = http.client.HTTPConnection(host, port)
try:
    caller.request("POST" if body else "GET", route, body, {"Authorization": "Bearer " + token})
    reply = caller.getresponse()
    print(json.dumps([reply.status, reply.read().decode()]))
except ConnectionError:
    print([0])
"""


def served_run(out):
    """Trains it from files that are gone afterwards. Returns a record, and the answer for it."""
    with tempfile.TemporaryDirectory() as folder:
        paceline("run", write_job(Path(folder)), f"out={out}")
        record = rows_of(Path(folder) / "valid.csv")[0]
    return record, {"step": 40, "predictions": load_model(out).predict([record])}


def call(caller, host, port, route, record=None, token=""):
    """The status, and then the text. The status is 0 while nothing listens."""
    body = json.dumps({"records": [record]}) if record else ""
    return json.loads(caller.run(sys.executable, "-c", _CALL, host, port, route, body, token))
