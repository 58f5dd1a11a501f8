"""Loopback servers: one for plain files, with faults to order, and one that answers as the hub does."""

import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c" * 40


class FileHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_file(self.server.files.get(unquote(urlsplit(self.path).path)[1:]))

    def send_file(self, data):
        server = self.server
        server.tokens.append(self.headers.get("Authorization"))
        fault = server.faults.pop(0) if server.faults else None
        if isinstance(fault, dict):
            self.answer(429, **fault)
            return
        if data is None or fault == "busy":
            self.answer(404 if data is None else 503)
            return
        status, headers = 200, {}
        if server.ranges and (asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            start, stop = int(asked[1]), min(int(asked[2]) + 1, len(data))
            if start >= len(data):
                self.answer(416)
                return
            status, headers = 206, {"Content-Range": f"bytes {start}-{stop - 1}/{len(data)}"}
            data = data[start:stop]
        server.bytes_sent += len(data)
        self.answer(status, data[: len(data) // 2] if fault == "drop" else data, len(data), **headers)

    def answer(self, status, body=b"", length=None, **headers):
        self.send_response(status)
        if self.server.lengths:
            self.send_header("Content-Length", str(len(body) if length is None else length))
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class HubHandler(FileHandler):
    """`server.repositories` maps an id to its `files` and, optionally, its `card` and `gated`."""

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        asked = re.fullmatch(r"(/api)?/datasets/([^/]+/[^/]+)(?:/(revision|tree|resolve)/[^/]+/?(.*))?", path)
        self.server.asked.append(path)
        repository = asked and self.server.repositories.get(asked[2])
        if not repository:
            self.answer(404, **{"X-Error-Code": "RepoNotFound"})
        elif asked[3] == "tree":
            self.send_tree(repository["files"], asked[4])
        elif asked[3] != "resolve":
            self.answer(
                200, json.dumps({"id": asked[2], "sha": COMMIT, "cardData": repository.get("card")}).encode()
            )
        elif repository.get("gated") and self.headers.get("Authorization") != "Bearer hf_test":
            self.answer(401, **{"X-Error-Code": "GatedRepo"})
        else:
            self.server.store.files[asked[4]] = repository["files"].get(asked[4])
            self.answer(302, Location=f"{self.server.store.url}/{asked[4]}")

    def send_tree(self, files, folder):
        entries = [
            {"type": "file", "path": path, "size": len(data), "oid": COMMIT}
            for path, data in files.items()
            if not folder or path.startswith(f"{folder}/")
        ]
        if entries:
            self.answer(200, json.dumps(entries).encode())
        else:
            self.answer(404, **{"X-Error-Code": "EntryNotFound"})


@contextmanager
def serving(handler=FileHandler):
    server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
    server.url = f"http://127.0.0.1:{server.server_port}"
    server.files, server.faults, server.tokens, server.asked = {}, [], [], []
    server.ranges, server.lengths, server.bytes_sent = True, True, 0
    server.handle_error = lambda *_: None  # A reader that has what it wants hangs up.
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
