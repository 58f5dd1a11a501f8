"""Real Redis servers on loopback, set up as operators do: with ACL users, TLS, replicas and sentinels."""

import secrets
import subprocess
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from urllib.parse import quote

import redis
import trustme
from redis.backoff import NoBackoff
from redis.retry import Retry

from paceline.launch.redis_binary import find_server
from tests.ports import free_port
from tests.system.harness import wait_until

ACL_RULES = "~paceline:* +@read +@write +@scripting +@connection -@dangerous +time +info"
"""As docs/operations.md gives them."""
PRIMARY = "jobs"


def write_certificates(folder, authority=None, name="127.0.0.1"):
    """A folder for PACELINE_TLS, or for Redis."""
    folder.mkdir(parents=True, exist_ok=True)
    authority = authority or trustme.CA()
    issued = authority.issue_cert(name)
    authority.cert_pem.write_to_path(folder / "ca.crt")
    issued.cert_chain_pems[0].write_to_path(folder / "tls.crt")
    issued.private_key_pem.write_to_path(folder / "tls.key")
    return folder


@dataclass
class Running:
    port: int
    process: subprocess.Popen
    admin: redis.Redis


class Servers(ExitStack):
    """All that it starts have the same users, and end with it."""

    def __init__(self, folder, *, tls=False, binary=None):
        super().__init__()
        self.folder, self.binary = folder, binary or find_server()
        self.certificates = write_certificates(folder / "redis-tls") if tls else None
        self.admin_password, self.password = secrets.token_hex(8), f"p/@#?{secrets.token_hex(8)}"

    def start(self, *settings):
        user = f'user paceline on ">{self.password}" {ACL_RULES}'
        return self._start([user, f"masterauth {self.admin_password}", 'save ""', *settings])

    def start_with_sentinels(self, count=3, down_after_ms=1000):
        """Returns a primary, its replica and the sentinels, once they could fail over."""
        primary = self.start("repl-diskless-sync-delay 0")
        replica = self.start(f"replicaof 127.0.0.1 {primary.port}")
        wait_until(lambda: replica.admin.info()["master_link_status"] == "up", "the replica")
        settings = [
            f"sentinel monitor {PRIMARY} 127.0.0.1 {primary.port} {count // 2 + 1}",
            f"sentinel auth-pass {PRIMARY} {self.admin_password}",
            f"sentinel down-after-milliseconds {PRIMARY} {down_after_ms}",
            f"sentinel failover-timeout {PRIMARY} 3000",
        ]
        sentinels = [self._start(settings, "--sentinel") for _ in range(count)]

        def is_ready(sentinel):
            state = sentinel.admin.sentinel_master(PRIMARY)
            return (state["num-slaves"], state["num-other-sentinels"]) == (1, count - 1)

        wait_until(lambda: all(map(is_ready, sentinels)), "the sentinels")
        return primary, replica, sentinels

    def url(self, server):
        return self._url("", [server], "", [])

    def sentinel_url(self, sentinels):
        return self._url("+sentinel", sentinels, PRIMARY, [f"sentinel_password={self.admin_password}"])

    def _url(self, suffix, servers, path, options):
        scheme = "rediss" if self.certificates else "redis"
        if self.certificates:
            options.append(f"ssl_ca_certs={self.certificates}/ca.crt")
        hosts = ",".join(f"127.0.0.1:{server.port}" for server in servers)
        login = f"paceline:{quote(self.password, safe='')}"
        return f"{scheme}{suffix}://{login}@{hosts}/{path}?{'&'.join(options)}"

    def _start(self, settings, *flags):
        port = free_port()
        (folder := self.folder / f"redis-{port}").mkdir()
        common = ["bind 127.0.0.1", f"requirepass {self.admin_password}", f"logfile {folder}/log"]
        (folder / "redis.conf").write_text("\n".join([*common, *self._listening(port), *settings, ""]))
        process = subprocess.Popen([self.binary, folder / "redis.conf", *flags], cwd=folder)
        self.callback(process.wait)
        self.callback(process.kill)
        tls = {"ssl": True, "ssl_ca_certs": self.certificates / "ca.crt"} if self.certificates else {}
        admin = redis.Redis(
            "127.0.0.1", port, password=self.admin_password, protocol=2, retry=Retry(NoBackoff(), 0), **tls
        )
        self.callback(admin.close)

        def answers():
            assert process.poll() is None, (folder / "log").read_text()
            with suppress(redis.ConnectionError):
                return admin.ping()

        wait_until(answers, "Redis")
        return Running(port, process, admin)

    def _listening(self, port):
        if not self.certificates:
            return [f"port {port}"]
        files = {"cert": "tls.crt", "key": "tls.key", "ca-cert": "ca.crt"}
        paths = [f"tls-{kind}-file {self.certificates / name}" for kind, name in files.items()]
        return ["port 0", f"tls-port {port}", "tls-replication yes", "tls-auth-clients no", *paths]
