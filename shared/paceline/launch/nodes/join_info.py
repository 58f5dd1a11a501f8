"""How the nodes of a job find its head, which is the one that runs Redis and the coordinator.

They need its URL, which is public, and the job's secret. Redis's password is derived from that secret,
so whoever learns the password has not learnt the secret.
"""

import hashlib
import hmac
import os
import zlib
from typing import NamedTuple, Self
from urllib.parse import urlsplit

from paceline.base.address import Address
from paceline.base.errors import InputError
from paceline.bus import keys
from paceline.bus.access import Access

SECRET = "PACELINE_SECRET"
REDIS_URL = "PACELINE_REDIS_URL"
REDIS_PORT = 6379
HTTP_PORT = 8080
"""These two are for containers, each of which has all ports to itself."""


class JoinInfo(NamedTuple):
    head: Address
    job_id: str

    @classmethod
    def parse(cls, url: str) -> Self:
        if not url.startswith("paceline://") or "@" in url or not Address.parse(url).port:
            raise InputError("give the URL that `paceline run --listen` printed: paceline://HOST:PORT/ID")
        job_id = urlsplit(url).path.strip("/")
        keys.prefix(job_id)
        return cls(Address.parse(url), job_id)

    @property
    def listen(self) -> str:
        """Where a node listens for the others."""
        return self.head.host if self.head.host.startswith("127.") else "0.0.0.0"

    def access(self, secret: str) -> Access:
        url = os.environ.get(REDIS_URL) or f"redis://:{redis_password(secret)}@{self.head}"
        return Access(url, self.job_id, secret)

    def __str__(self) -> str:
        return f"paceline://{self.head}/{self.job_id}"


def sign(secret: str, purpose: str, content: bytes = b"") -> str:
    return hmac.new(secret.encode(), f"{purpose}\0".encode() + content, hashlib.sha256).hexdigest()


def redis_password(secret: str) -> str:
    return sign(secret, "redis")


def port_for(job_id: str) -> int:
    """For a machine that jobs share. It lies below the ports that systems hand out by themselves."""
    return 20_000 + zlib.crc32(job_id.encode()) % 10_000


def container_command(name: str, service: str) -> list[str]:
    """For a container that runs one service, on a network where the head goes by the job's name."""
    join_info = JoinInfo(Address(name, REDIS_PORT), name)
    return ["paceline", "node", str(join_info), "--service", service, "--http", f"0.0.0.0:{HTTP_PORT}"]
