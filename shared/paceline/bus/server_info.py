"""What a Redis server says of itself, and whether a job can use it."""

from dataclasses import dataclass
from typing import Any, Self

from redis import exceptions
from redis.asyncio import Redis

OLDEST_MAJOR_VERSION = 7

_SET_POLICY = "Set `maxmemory-policy noeviction` in its configuration, or with CONFIG SET."


@dataclass(frozen=True)
class ServerInfo:
    name: str
    version: str
    mode: str
    eviction: str | None = None
    """None if this user may not ask."""
    memory_limit: int = 0

    @classmethod
    async def ask(cls, redis: Redis) -> Self:
        try:
            return cls.from_info(await redis.info())
        except exceptions.ResponseError as error:  # An ACL or a provider may withhold INFO, but never HELLO.
            if str(error).startswith("BUSY"):
                raise
            reply = await redis.execute_command("HELLO", 2)
        words = [each.decode() if isinstance(each, bytes) else each for each in reply]
        hello = dict(zip(words[::2], words[1::2], strict=True))
        return cls(hello["server"].title(), hello["version"], hello["mode"])

    @classmethod
    def from_info(cls, info: dict[str, Any]) -> Self:
        name = "valkey" if "valkey_version" in info else "redis"
        return cls(
            name=name.title(),
            version=str(info[f"{name}_version"]),
            mode=info.get("server_mode") or info.get("redis_mode", "standalone"),
            eviction=info.get("maxmemory_policy"),
            memory_limit=info.get("maxmemory", 0),
        )

    @property
    def refusal(self) -> str | None:
        """Why no job should start on it. Like `warning`, it continues a sentence that opens "Redis at X"."""
        if int(self.version.partition(".")[0]) < OLDEST_MAJOR_VERSION:
            return (
                f"is too old: version {self.version}. Use Redis {OLDEST_MAJOR_VERSION}.0 or newer, or Valkey."
            )
        if self.mode == "sentinel":
            return "is a sentinel. Write PACELINE_REDIS_URL as redis+sentinel://HOST:PORT,HOST:PORT/NAME."
        if self.eviction not in ("noeviction", None) and self.memory_limit:
            return (
                f"has the eviction policy {self.eviction}, so it would drop a job's streams when it is full. "
                + _SET_POLICY
            )
        return None

    @property
    def warning(self) -> str | None:
        if self.eviction is None:
            return "hides its eviction policy, which must be noeviction. Allow this user the command INFO."
        if self.eviction != "noeviction":
            return (
                f"has the eviction policy {self.eviction}, which is safe only while it has no maxmemory. "
                + _SET_POLICY
            )
        return None
