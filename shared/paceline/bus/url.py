"""The URL of a job's Redis. No error repeats any of it that could be a password.

redis://USER:PASSWORD@HOST:PORT/DB                      and rediss:// for TLS
unix://USER:PASSWORD@/PATH
redis+sentinel://USER:PASSWORD@HOST:PORT,HOST:PORT/NAME/DB    and rediss+sentinel://
"""

import ssl
from dataclasses import dataclass, field
from typing import Any, Self
from urllib.parse import parse_qsl, unquote, urlsplit

from redis.asyncio.connection import parse_url

from paceline.base.address import Address
from paceline.base.errors import InputError, suggest

SCHEMES = ("redis", "rediss", "unix", "redis+sentinel", "rediss+sentinel")

_PORT, _SENTINEL_PORT = 6379, 26379
_OPTIONS = ("db", "username", "password", "client_name")
_TLS_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_TLS_OPTIONS = (*_TLS_FILES, "ssl_ca_data", "ssl_ca_path", "ssl_cert_reqs", "ssl_check_hostname")
_SENTINEL_OPTIONS = ("sentinel_username", "sentinel_password")


@dataclass(frozen=True)
class RedisUrl:
    address: str
    """Where the server is, without credentials."""
    hosts: tuple[Address, ...]
    """The server, or its sentinels. A Unix socket has none."""
    primary: str | None
    """The name under which the sentinels know the server."""
    has_tls: bool
    settings: dict[str, Any] = field(repr=False)
    """For the client's connections to the server."""
    sentinel_settings: dict[str, Any] = field(repr=False)

    @classmethod
    def parse(cls, url: str) -> Self:
        if url.partition("://")[0].lower() not in SCHEMES:
            raise _url_error(f"it must start with one of {', '.join(f'{each}://' for each in SCHEMES)}")
        try:
            return cls._parse(url)
        except InputError:
            raise
        except ValueError:
            raise _url_error(
                "write it as redis://USER:PASSWORD@HOST:PORT/DB, with /?#@ in PASSWORD percent-encoded"
            ) from None

    @classmethod
    def _parse(cls, url: str) -> Self:
        parts = urlsplit(url)
        scheme, _, has_sentinels = parts.scheme.partition("+")
        credentials, _, places = parts.netloc.rpartition("@")
        after_host = parts.path + parts.query.partition("=")[0] + parts.fragment
        if scheme != "unix" and "@" in after_host:  # Part of a password would be taken for the host.
            raise ValueError
        listed = places.split(",") if has_sentinels else [places] if scheme != "unix" else []
        hosts = tuple(_parse_host(each, _SENTINEL_PORT if has_sentinels else _PORT) for each in listed)
        _check_options(dict(parse_qsl(parts.query)), scheme == "rediss", bool(has_sentinels))
        primary, _, database = parts.path[1:].partition("/") if has_sentinels else ("", "", parts.path[1:])
        if has_sentinels and not primary:
            raise _url_error(
                "name the primary after its sentinels, as in redis+sentinel://HOST:26379/mymaster"
            )
        if hosts and database and not database.isdigit():
            raise ValueError
        place = hosts[0] if hosts else ""
        settings = dict(parse_url(f"{scheme}://{credentials}@{place}/{database}?{parts.query}"))
        login = {name.partition("_")[2]: settings.pop(name, None) for name in _SENTINEL_OPTIONS}
        tls = {name: value for name, value in settings.items() if name in _TLS_OPTIONS}
        address = f"{places}/{primary}" if primary else places or parts.path
        return cls(address, hosts, unquote(primary) or None, scheme == "rediss", settings, login | tls)


def _parse_host(text: str, default_port: int) -> Address:
    parts = urlsplit(f"//{text}")
    return Address(parts.hostname or "localhost", parts.port or default_port)


def _check_options(options: dict[str, str], has_tls: bool, has_sentinels: bool) -> None:
    """Any other would undo the client's settings, or fail only once it connects."""
    known = (*_OPTIONS, *(_TLS_OPTIONS if has_tls else ()), *(_SENTINEL_OPTIONS if has_sentinels else ()))
    for name in options.keys() - known:
        if name in _TLS_OPTIONS:
            raise _url_error(f"{name} needs TLS, which is rediss:// with two s")
        raise _url_error(f"it has no option {name!r}. {suggest(name, known)}")
    if options.get("ssl_cert_reqs", "required") not in ("required", "optional", "none"):
        raise _url_error("ssl_cert_reqs is required, optional or none")
    authority, certificate, key = map(options.get, _TLS_FILES)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT) if authority or certificate or key else None
    try:
        if context and authority:
            context.load_verify_locations(authority)
        if context and (certificate or key):
            context.load_cert_chain(certificate or "", key, password="")
    except OSError as error:
        files = ", ".join(f"{name}={options[name]}" for name in _TLS_FILES if name in options)
        raise _url_error(f"cannot use {files} as PEM files: {error}") from None


def _url_error(why: str) -> InputError:
    return InputError(f"PACELINE_REDIS_URL is not a Redis URL: {why}")
