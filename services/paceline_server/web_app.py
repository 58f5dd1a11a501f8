"""The server's routes: POST /predict, and the probes that every service has."""

import base64
import hmac
import time
from contextlib import suppress
from ipaddress import ip_address
from typing import Any

import orjson
from aiohttp import web
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    generate_latest,
)

from paceline.base.errors import InputError
from paceline_server.batching import Batcher

_MOST_BYTES = 8 << 20
_MOST_REQUEST_RECORDS = 4096
_MOST_WAITING = 10_000
_FORM = 'send {"records": [{COLUMN: VALUE, …}, …]}'
_NOT_READY = "the run has no checkpoint yet"


class Routes:
    def __init__(self, batcher: Batcher, token: str | None) -> None:
        self.registry = registry = CollectorRegistry()
        self.takes_pictures = False
        self._batcher, self._token = batcher, token and f"Bearer {token}".encode()
        self._requests = Counter(
            "paceline_requests", "Answers to POST /predict.", ["status"], registry=registry
        )
        self._seconds = Histogram("paceline_request_seconds", "The time to each answer.", registry=registry)
        ProcessCollector(registry=registry)

    def application(self) -> web.Application:
        app = web.Application(client_max_size=_MOST_BYTES)
        app.router.add_post("/predict", self._predict)
        app.router.add_get("/healthz", self._healthz)
        app.router.add_get("/readyz", self._readyz)
        app.router.add_get("/metrics", self._metrics)
        return app

    async def _predict(self, request: web.Request) -> web.Response:
        began = time.perf_counter()
        try:
            status, answer = self._refusal(request) or await self._answer(request)
        except InputError as error:
            status, answer = 400, {"error": str(error)}
        except web.HTTPRequestEntityTooLarge:
            status, answer = _too_large()
        except Exception as error:
            status, answer = (
                500,
                {"error": f"the recipe has raised {type(error).__name__}; see the server's log"},
            )
        self._requests.labels(status).inc()
        self._seconds.observe(time.perf_counter() - began)
        return web.Response(body=orjson.dumps(answer), status=status, content_type="application/json")

    def _refusal(self, request: web.Request) -> tuple[int, Any] | None:
        if self._token:
            if not hmac.compare_digest(
                request.headers.get("Authorization", "").encode(errors="replace"), self._token
            ):
                return 401, {"error": "send the header `Authorization: Bearer TOKEN`, with PACELINE_TOKEN"}
        elif not _names_loopback(request.host):  # As a web page's request would, by way of its own DNS name.
            return 403, {"error": "with no PACELINE_TOKEN, the server answers only at localhost"}
        if (request.content_length or 0) > _MOST_BYTES:
            return _too_large()
        if not self._batcher.model:
            return 503, {"error": _NOT_READY}
        if self._batcher.waiting >= _MOST_WAITING:
            return 429, {"error": "too many requests are waiting; add servers"}
        return None

    async def _answer(self, request: web.Request) -> tuple[int, Any]:
        try:
            body = orjson.loads((await request.read()).removeprefix(b"\xef\xbb\xbf"))
        except orjson.JSONDecodeError as error:
            raise InputError(f"the body is not JSON ({error}); {_FORM}") from None
        if not (isinstance(body, dict) and isinstance(records := body.get("records"), list) and records):
            raise InputError(f"the body has no list of records; {_FORM}")
        if len(records) > _MOST_REQUEST_RECORDS:
            return _too_large()
        answer = await self._batcher.predict(
            list(map(_with_picture, records)) if self.takes_pictures else records
        )
        return 200, {"step": answer.step, "predictions": answer.predictions}

    async def _healthz(self, _: web.Request) -> web.Response:
        return web.json_response(
            {"service": "server", "step": self._batcher.model and self._batcher.model.step}
        )

    async def _readyz(self, _: web.Request) -> web.Response:
        reason = None if self._batcher.model else _NOT_READY
        return web.json_response({"ready": not reason, "reason": reason}, status=503 if reason else 200)

    async def _metrics(self, _: web.Request) -> web.Response:
        return web.Response(
            body=generate_latest(self.registry), headers={"Content-Type": CONTENT_TYPE_LATEST}
        )


def _too_large() -> tuple[int, Any]:
    return 413, {
        "error": f"a request holds at most {_MOST_REQUEST_RECORDS:,} records and {_MOST_BYTES >> 20} MiB"
    }


def _names_loopback(host: str) -> bool:
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    with suppress(ValueError):
        return name == "127.0.0.1" or ip_address(name).is_loopback
    return name == "localhost"


def _with_picture(record: Any) -> Any:
    try:
        return record | {"image": base64.b64decode(record["image"], validate=True)}
    except (TypeError, KeyError, ValueError):
        raise InputError("each record needs `image`, a picture's file in base64") from None
