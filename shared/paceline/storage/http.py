"""A file over HTTP, read by ranges. Where a server ignores ranges, one response is kept open and read on.

urllib3 keeps connections alive between reads. Its own retries are off, since they do not cover a body that
breaks off. So are its redirects, since each hop may need another proxy.
"""

import logging
import os
import re
import socket
import ssl
from collections.abc import Callable, Mapping, MutableMapping
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from string import punctuation
from urllib.parse import quote, unquote_to_bytes, urljoin, urlsplit
from urllib.request import getproxies, proxy_bypass

import urllib3
from urllib3 import BaseHTTPResponse, exceptions

from paceline.base.errors import InputError
from paceline.storage.remote import RemoteFile, TransientError
from paceline.storage.urls import with_secrets

_MOST_REDIRECTS = 10
_RANGE_NOT_SATISFIABLE = 416
_is_reading = ContextVar("is_reading", default=False)
"""While it is set urllib3 logs nothing, since it would show URLs with their secrets."""
for _logger in ("urllib3.connection", "urllib3.connectionpool"):
    logging.getLogger(_logger).addFilter(lambda _: not _is_reading.get())


class HttpFile(RemoteFile):
    _response: BaseHTTPResponse | None = None

    def __init__(
        self,
        name: str,
        expected_size: int | None,
        *,
        url: str | None = None,
        token: str | None = None,
        explain: Callable[[int], str] | None = None,
        redirects: MutableMapping[str, str] | None = None,
    ) -> None:
        """`explain` words the error for a status that refuses the request.

        `redirects` remembers where a URL has led, for a server that limits how often it is asked.
        """
        super().__init__(name, expected_size)
        self._url, login = _split_login(url or with_secrets(name))
        bearer = {"authorization": f"Bearer {token}"} if token else {}
        self._authorization = bearer or urllib3.make_headers(basic_auth=login)
        self._explain = explain or (lambda status: f"{name} answers with HTTP status {status}; check the URL")
        self._redirects = redirects
        self._offset = 0
        self._end: int | None = None

    def close(self) -> None:
        self._close_response()
        super().close()

    def _fetch_metadata(self) -> None:
        self._fetch(0, 1)

    def _fetch(self, start: int, count: int) -> bytes:
        if self._size is not None and start >= self._size:
            return b""
        was_reading = _is_reading.set(True)
        try:
            if self._response is None or start < self._offset or (self._end and start >= self._end):
                self._request(start, count)
            return self._read_response(start, count)
        except (exceptions.HTTPError, OSError) as error:
            self._close_response()
            _connection_pool.cache_clear()  # The idle connections may have died too.
            raise self._classify(error) from None
        finally:
            _is_reading.reset(was_reading)

    def _request(self, start: int, count: int) -> None:
        self._close_response()
        headers = {"User-Agent": "paceline", "Range": f"bytes={start}-{start + count - 1}"}
        known_target = (self._redirects or {}).get(self._url)
        response = self._get(known_target or self._url, headers)
        if known_target and response.status >= 300 and response.status != _RANGE_NOT_SATISFIABLE:
            response = self._get(self._url, headers)  # The address has expired.
        if response.status == _RANGE_NOT_SATISFIABLE:
            self._size = self._size or start
            return
        if response.status >= 300:
            raise InputError(self._explain(response.status))
        self._response = response
        self._version = response.headers.get("ETag") or response.headers.get("Last-Modified", "")
        if response.status == 206:
            span, _, total = response.headers.get("Content-Range", "").removeprefix("bytes ").partition("/")
            first, _, last = span.partition("-")
            if not (first.isdigit() and last.isdigit() and int(first) <= start <= int(last)):
                raise exceptions.ProtocolError(f"asked for bytes from {start} on, and was sent {span!r}")
            self._offset, self._end = int(first), int(last) + 1
            self._size = int(total) if total.isdigit() else None
        else:
            self._offset = 0
            self._size = self._end = response.length_remaining

    def _get(self, url: str, headers: dict[str, str]) -> BaseHTTPResponse:
        """Follows redirects. Credentials go only to the file's own server. A refusal is returned closed."""
        for _ in range(_MOST_REDIRECTS + 1):
            credentials = self._authorization if urlsplit(url)[:2] == urlsplit(self._url)[:2] else {}
            response = _connection_pool(_proxy_for(url), os.getpid()).urlopen(
                "GET", url, redirect=False, headers=headers | credentials, preload_content=False
            )
            if response.status < 300:
                if self._redirects is not None:
                    self._redirects[self._url] = url
                break
            response.close()
            raise_if_transient(response.status, response.headers)
            if not (target := response.get_redirect_location()):
                break
            url = urljoin(url, quote(target, punctuation, "latin-1"))
        return response

    def _read_response(self, start: int, count: int) -> bytes:
        while self._response is not None:
            skipping = start - self._offset
            data = self._response.read(min(skipping, 1 << 20) or count, decode_content=False)
            self._offset += len(data)
            if not data and self._offset < (self._end or 0):
                raise ConnectionError(f"the connection closed at byte {self._offset}")
            if not data or not skipping:
                return data
        return b""

    def _close_response(self) -> None:
        if self._response is not None:
            self._response.close()
            self._response = None

    def _classify(self, error: Exception) -> Exception:
        if isinstance(error, exceptions.LocationValueError):  # Its text may quote a secret.
            return InputError(f"cannot reach {self._name}: it, its redirect or its proxy is no HTTP URL")
        cause = error.__cause__ or error.__context__
        is_unknown_host = isinstance(cause, socket.gaierror) and cause.errno == socket.EAI_NONAME
        if is_unknown_host or isinstance(cause, ssl.SSLCertVerificationError):
            return InputError(f"cannot reach {self._name}: {cause}")
        return TransientError(str(error))


def raise_if_transient(status: int, headers: Mapping[str, str]) -> None:
    """The pause is that of `Retry-After`, or of the `RateLimit` that the hub sends in its place."""
    if status >= 500 or status in (408, 425, 429):
        reset = re.search(r"\bt=(\d+)", headers.get("RateLimit", ""))
        pause = float(reset[1]) if reset and status == 429 else 0.0
        with suppress(exceptions.InvalidHeader):
            pause = urllib3.Retry().parse_retry_after(headers.get("Retry-After", ""))
        raise TransientError(f"HTTP status {status}", pause) from None


@cache
def _connection_pool(proxy: str | None, pid: int) -> urllib3.PoolManager:
    """`pid` keeps a forked child off its parent's connections."""
    if not proxy:
        return urllib3.PoolManager(maxsize=8, timeout=30, retries=False)
    url, login = _split_login(proxy if "://" in proxy else f"http://{proxy}")
    headers = urllib3.make_headers(proxy_basic_auth=login)
    return urllib3.ProxyManager(url, proxy_headers=headers, maxsize=8, timeout=30, retries=False)


def _proxy_for(url: str) -> str | None:
    parts = urlsplit(url)
    return None if proxy_bypass(parts.netloc) else getproxies().get(parts.scheme)


def _split_login(url: str) -> tuple[str, str | None]:
    """The URL without its login, and the login as USER:PASSWORD, with a character for each byte."""
    parts = urlsplit(url)
    login, _, host = parts.netloc.rpartition("@")
    pair = unquote_to_bytes(login if ":" in login else f"{login}:").decode("latin-1")
    return parts._replace(netloc=host).geturl(), pair if login else None
