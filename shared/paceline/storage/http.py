"""Ranged reads over HTTP. Where a server ignores ranges, one response is kept open and read on."""

import base64
import re
import socket
import ssl
import time
from collections.abc import Callable, Mapping, MutableMapping
from email.utils import mktime_tz, parsedate_tz
from http.client import HTTPException, HTTPResponse
from typing import Any
from urllib.error import HTTPError
from urllib.parse import quote, unquote_to_bytes, urlsplit
from urllib.request import HTTPRedirectHandler, Request, build_opener

from paceline.base.errors import InputError
from paceline.storage.remote import TransientError
from paceline.storage.urls import with_secrets

_TIMEOUT = 30.0


class HttpRanges:
    def __init__(
        self,
        url: str,
        headers: Mapping[str, str] | None = None,
        explain: Callable[[int], str] | None = None,
        redirects: MutableMapping[str, str] | None = None,
    ) -> None:
        """`explain` words the error for a status that refuses the request.

        `redirects` remembers where a URL has led, for a server that limits how often it is asked.
        """
        self._name, parts = url, urlsplit(with_secrets(url))
        login, _, host = parts.netloc.rpartition("@")
        self._url = quote(parts._replace(netloc=host).geturl(), safe="%/:=&?~#+!$,;'@()*[]")
        self._headers = {"User-Agent": "paceline", **(headers or {})}
        if login:
            pair = unquote_to_bytes(login if ":" in login else f"{login}:")
            self._headers["Authorization"] = f"Basic {base64.b64encode(pair).decode()}"
        self._explain = explain or (lambda status: f"{url} answers with HTTP status {status}; check the URL")
        self._redirects = redirects
        self._stamp = ""
        self._response: HTTPResponse | None = None
        self._offset = 0
        self._end: int | None = None
        self._size: int | None = None

    def size(self) -> int | None:
        if self._size is None:
            self.read(0, 1)
        return self._size

    def stamp(self) -> str:
        self.size()
        return self._stamp

    def read(self, start: int, count: int) -> bytes:
        if self._size is not None and start >= self._size:
            return b""
        try:
            if self._response is None or start < self._offset or (self._end and start >= self._end):
                self._request(start, count)
            return self._read_on(start, count)
        except (OSError, HTTPException) as error:
            self.close()
            raise self._sort(error) from None

    def close(self) -> None:
        if self._response is not None:
            self._response.close()
            self._response = None

    def _request(self, start: int, count: int) -> None:
        self.close()
        try:
            response = self._response = self._open(f"bytes={start}-{start + count - 1}")
        except HTTPError as error:
            if error.code != 416:
                raise
            self._size = self._size or start
            return
        self._stamp = response.headers.get("ETag") or response.headers.get("Last-Modified", "")
        if response.status == 206:
            span, _, total = response.headers.get("Content-Range", "").removeprefix("bytes ").partition("/")
            first, _, last = span.partition("-")
            if not (first.isdigit() and last.isdigit() and int(first) <= start <= int(last)):
                raise HTTPException(f"asked for bytes from {start} on, and was sent {span!r}")
            self._offset, self._end = int(first), int(last) + 1
            self._size = int(total) if total.isdigit() else None
        else:
            self._offset = 0
            self._size = self._end = response.length

    def _open(self, span: str) -> HTTPResponse:
        if self._redirects is None:
            return self._get(self._url, span)
        if target := self._redirects.get(self._url):
            try:
                return self._get(target, span)
            except HTTPError as error:
                if error.code == 416 or is_passing(error.code):
                    raise  # Any other refusal means that the address has expired.
        response = self._get(self._url, span)
        self._redirects[self._url] = response.url
        return response

    def _get(self, url: str, span: str) -> HTTPResponse:
        request = Request(url, headers={**self._headers, "Range": span})
        if not _is_same_server(url, self._url):
            request.remove_header("Authorization")
        response: HTTPResponse = build_opener(_Redirects).open(request, timeout=_TIMEOUT)
        return response

    def _read_on(self, start: int, count: int) -> bytes:
        while self._response is not None:
            skipping = start - self._offset
            data = self._response.read(min(skipping, 1 << 20) or count)
            self._offset += len(data)
            if not data and self._offset < (self._end or 0):
                raise ConnectionError(f"the connection closed at byte {self._offset}")
            if not data or not skipping:
                return data
        return b""

    def _sort(self, error: Exception) -> Exception:
        if isinstance(error, HTTPError):
            if is_passing(error.code):
                return TransientError(str(error), pause_asked_for(error.code, dict(error.headers)))
            return InputError(self._explain(error.code))
        cause = getattr(error, "reason", None)
        unknown_host = isinstance(cause, socket.gaierror) and cause.errno == socket.EAI_NONAME
        if unknown_host or isinstance(cause, ssl.SSLCertVerificationError):
            return InputError(f"cannot reach {self._name}: {cause}")
        return TransientError(str(error) or type(error).__name__)


class _Redirects(HTTPRedirectHandler):
    """Keeps a token from following a redirect to another host."""

    def redirect_request(self, request: Request, *details: Any, **more: Any) -> Request | None:  # type: ignore[override]
        redirected = super().redirect_request(request, *details, **more)
        if redirected and not _is_same_server(redirected.full_url, request.full_url):
            redirected.remove_header("Authorization")
        return redirected


def is_passing(status: int) -> bool:
    return status >= 500 or status in (408, 425, 429)


def pause_asked_for(status: int, headers: Mapping[str, str]) -> float:
    """In seconds: by `Retry-After`, or by the `RateLimit` that the hub sends in its place."""
    named = {name.lower(): value.strip() for name, value in headers.items()}
    if (asked := named.get("retry-after", "")).isdecimal():
        return float(asked)
    if date := parsedate_tz(asked):
        return max(mktime_tz(date) - time.time(), 0.0)
    reset = re.search(r"\bt=(\d+)", named.get("ratelimit", ""))
    return float(reset[1]) if reset and status == 429 else 0.0


def _is_same_server(one: str, other: str) -> bool:
    return urlsplit(one)[:2] == urlsplit(other)[:2]
