"""Stands in for PAI-DLC, on loopback. It checks each request's signature, and fails as it is told to."""

import hashlib
import hmac
import json
import re
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote, urlsplit

KEY_ID, KEY_SECRET = "dummy-key-id", "dummy-key-secret"


class DlcServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.jobs = {}
        self.logs = {}
        self.calls = []
        self.faults = defaultdict(list)
        """By action, what its next calls meet: throttle, error, refuse, miss, drop, or lose the reply."""
        self.first_status = "Creating"
        self.list_lag = 0
        """How many lists pass before a new job shows in them."""
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    @property
    def job(self):
        (only,) = self.jobs.values()
        return only

    def act(self, action, path, query, body):
        if action == "CreateJob":
            if missing := {"DisplayName", "JobType", "JobSpecs", "UserCommand"} - body.keys():
                return 400, {"Code": "InvalidParameter", "Message": f"{missing} is missing"}
            job_id = f"dlc{len(self.jobs):04}"
            self.jobs[job_id] = body | {"JobId": job_id, "Status": self.first_status, "Lag": self.list_lag}
            return 200, {"JobId": job_id}
        if action == "ListJobs":
            return 200, {"Jobs": self.listed(query)}
        if not (job := self.jobs.get(path[3])):
            return 404, {"Code": "NotFound", "Message": "no such job"}
        if action == "StopJob":
            job["Status"] = "Stopped"
        if action == "GetPodLogs":
            return 200, {"Logs": self.logs[path[5]][-int(query.get("MaxLines", 2000)) :]}
        return 200, job | {"Pods": [{"PodId": pod} for pod in self.logs]}

    def listed(self, query):
        found = [job for job in self.jobs.values() if query["DisplayName"] in job["DisplayName"]]
        for job in found:
            job["Lag"] -= 1
        # Names match loosely, so a whole page of other people's jobs comes first.
        size, page = int(query["PageSize"]), int(query["PageNumber"])
        alike = [{"JobId": f"other{n}", "DisplayName": f"{query['DisplayName']}-{n}"} for n in range(size)]
        return (alike + [job for job in found if job["Lag"] < 0])[(page - 1) * size : page * size]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url, raw = urlsplit(self.path), self.rfile.read(int(self.headers.get("content-length", 0)))
        query, action = dict(parse_qsl(url.query, keep_blank_values=True)), self.headers["x-acs-action"]
        if not self.is_signed(url.path, query, raw):
            return self.answer(400, {"Code": "SignatureDoesNotMatch", "Message": "the signature is wrong"})
        self.server.calls.append(action)
        fault = self.server.faults[action].pop(0) if self.server.faults[action] else None
        if fault == "throttle":
            return self.answer(400, {"Code": "Throttling.User", "Message": "slow down"}, retry_after=5)
        if fault == "error":
            return self.answer(503, {"Code": "ServiceUnavailable", "Message": "try later"})
        if fault == "miss":
            return self.answer(404, {"Code": "NotFound", "Message": "no such job"})
        if fault == "refuse":
            return self.answer(
                400, {"Code": "InvalidParameter", "Message": f"no such spec in {raw.decode()}"}
            )
        if fault != "drop":
            answer = self.server.act(action, url.path.strip("/").split("/"), query, json.loads(raw or "{}"))
            if fault != "lose":
                self.answer(*answer)
        return None

    do_POST = do_GET

    def is_signed(self, path, query, raw):
        """By ACS3-HMAC-SHA256, worked out here and not with the SDK's code."""
        pattern = r"ACS3-HMAC-SHA256 Credential=(.+),SignedHeaders=(.+),Signature=(\w+)"
        key, names, signature = re.fullmatch(pattern, self.headers["authorization"]).groups()
        parts = [
            self.command,
            path,
            "&".join(f"{name}={quote(value, safe='~')}" for name, value in sorted(query.items())),
            "".join(f"{name}:{self.headers[name].strip()}\n" for name in names.split(";")),
            names,
            hashlib.sha256(raw).hexdigest(),
        ]
        text = "ACS3-HMAC-SHA256\n" + hashlib.sha256("\n".join(parts).encode()).hexdigest()
        return (key, signature) == (
            KEY_ID,
            hmac.new(KEY_SECRET.encode(), text.encode(), "sha256").hexdigest(),
        )

    def answer(self, status, fields, retry_after=None):
        body = json.dumps(fields | {"RequestId": "request"}).encode()
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body)))
        if retry_after:
            self.send_header("x-acs-retry-after", str(retry_after))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
