"""The dashboard over HTTP: one page, and the JSON API behind it.

Browsers poll, and nothing is kept for any of them, so a slow one holds up only itself. All reading is done
on one thread, so that any number of them take at most one core.
"""

import asyncio
import hmac
import ipaddress
import json
import math
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

import orjson
from aiohttp import web
from aiohttp.typedefs import Handler

from paceline.base.errors import InputError, PacelineError
from paceline.base.values import Json
from paceline.base.worker_thread import WorkerThread
from paceline.dashboard.run_view import RunView

T = TypeVar("T")
ActionHandler = Callable[[Json], Awaitable[None]]
"""Takes the request's body. Raises InputError if that is wrong, or JobError if it cannot act now."""

_PAGE = Path(__file__).with_name("page")
PRESENCE_SECONDS = 20
_MOST_POINTS = 4000
_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' blob: data:; frame-ancestors 'none'; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


class ApiError(Exception):
    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class DashboardApp:
    def __init__(
        self,
        runs: Sequence[RunView],
        host: str,
        token: str | None,
        actions: Mapping[str, ActionHandler],
        presence_seconds: float = PRESENCE_SECONDS,
    ) -> None:
        """`host` is the address that the server is bound to."""
        self._runs, self._token, self._actions = runs, token, actions
        self._presence_seconds, self.watched_at = presence_seconds, -math.inf
        self._is_loopback = is_loopback(host)
        self._thread = WorkerThread("dashboard")
        self._files = {path.name: path for path in _PAGE.iterdir() if path.suffix in _TYPES}
        self._files["plotly.min.js"] = _plotly_script()

    def add_to(self, app: web.Application) -> None:
        app.middlewares.append(_json_errors_and_headers)
        app.router.add_get("/", self._page)
        app.router.add_get("/static/{name}", self._static)
        app.router.add_get("/api/v1/runs", self._list_runs)
        app.router.add_get("/api/v1/{part:overview|marks|checkpoints|samples|settings}", self._part)
        app.router.add_get("/api/v1/presence", self._presence)
        app.router.add_get("/api/v1/curves", self._curves)
        app.router.add_get("/api/v1/samples/{name}", self._sample)
        app.router.add_post("/api/v1/actions/{name}", self._action)

    async def _page(self, request: web.Request) -> web.StreamResponse:
        """The page holds no data of the run, so it is served without the token too, and asks for one."""
        status = 200 if self._needs_no_token(request) or self._has_token(request) else 401
        return web.Response(body=(_PAGE / "index.html").read_bytes(), status=status, content_type="text/html")

    async def _static(self, request: web.Request) -> web.StreamResponse:
        if not (path := self._files.get(request.match_info["name"])):
            raise web.HTTPNotFound
        return web.FileResponse(path, headers={"Content-Type": f"{_TYPES[path.suffix]}; charset=utf-8"})

    async def _list_runs(self, request: web.Request) -> web.Response:
        self._authorize_read(request)
        locations = [run.folder.location.rstrip("/") for run in self._runs]
        names = _short_names(locations)
        runs = [{"name": name, "location": each} for name, each in zip(names, locations, strict=True)]
        return _json({"runs": runs, "actions": list(self._actions)})

    async def _presence(self, request: web.Request) -> web.Response:
        """It is held open, so that even a hidden tab notices at once when this server goes."""
        self._authorize_read(request)
        await asyncio.sleep(self._presence_seconds)
        return _json({})

    async def _part(self, request: web.Request) -> web.Response:
        method = request.match_info["part"].replace("marks", "events")
        return _json(await self._read(getattr(self._requested_run(request), method)))

    async def _curves(self, request: web.Request) -> web.Response:
        run, points = self._requested_run(request), _query_number(request, "points") or 1000
        first, last = _query_number(request, "first"), _query_number(request, "last")
        return _json(await self._read(run.curves, first, last, min(points, _MOST_POINTS)))

    async def _sample(self, request: web.Request) -> web.Response:
        name = request.match_info["name"]
        if (data := await self._read(self._requested_run(request).sample, name)) is None:
            raise ApiError(404, f"there is no sample {name!r}")
        kind = "image/png" if name.endswith(".png") else "text/plain; charset=utf-8"
        return web.Response(body=data, headers={"Content-Type": kind})

    async def _action(self, request: web.Request) -> web.Response:
        self._require_token(request)
        if not (action := self._actions.get(request.match_info["name"])):
            raise ApiError(404, f"there is no such action; there are {list(self._actions)}")
        body = None
        with suppress(orjson.JSONDecodeError):
            body = orjson.loads(await request.read() or b"{}")
        if not isinstance(body, dict):
            raise ApiError(400, "the body must be a JSON object")
        await action(body)
        return _json({"accepted": True}, 202)

    def _requested_run(self, request: web.Request) -> RunView:
        self._authorize_read(request)
        if (number := _query_number(request, "run") or 0) >= len(self._runs):
            raise ApiError(404, f"there is no run {number}; see /api/v1/runs")
        return self._runs[number]

    def _authorize_read(self, request: web.Request) -> None:
        if not self._needs_no_token(request):
            self._require_token(request)
        self.watched_at = time.monotonic()

    def _needs_no_token(self, request: web.Request) -> bool:
        """Another site can point its own name at loopback, so the name that was asked for counts too."""
        with suppress(ValueError):
            return self._is_loopback and is_loopback(request.url.host or "")
        return False

    def _has_token(self, request: web.Request) -> bool:
        bearer = request.headers.get("Authorization", "").removeprefix("Bearer ")
        given = (bearer or request.query.get("token", "")).encode(errors="replace")
        return self._token is not None and hmac.compare_digest(given, self._token.encode())

    def _require_token(self, request: web.Request) -> None:
        if self._token is None:
            raise ApiError(403, "this needs a token, and the job has none; start it with PACELINE_SECRET set")
        if not self._has_token(request):
            raise ApiError(401, "this needs the job's token, which `paceline status` prints")

    async def _read(self, function: Callable[..., T], *arguments: Any) -> T:
        try:
            return await self._thread.run(function, *arguments)
        except (OSError, PacelineError) as error:
            raise ApiError(503, f"cannot read the run folder: {error}") from None


@web.middleware
async def _json_errors_and_headers(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        response = await handler(request)
    except ApiError as error:
        response = _json({"error": str(error)}, error.status)
    except web.HTTPClientError as error:
        response = _json({"error": error.reason.lower()}, error.status)
    except PacelineError as error:
        response = _json({"error": str(error)}, 400 if isinstance(error, InputError) else 409)
    if response.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    response.headers.update(_HEADERS)
    return response


def _json(content: Json, status: int = 200) -> web.Response:
    try:
        body = orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY)
    except orjson.JSONEncodeError:  # A file's name need not be UTF-8.
        body = json.dumps(content).encode()
    return web.Response(body=body, status=status, content_type="application/json")


def _query_number(request: web.Request, name: str) -> int | None:
    if (text := request.query.get(name)) is not None and not (text.isdecimal() and len(text) < 16):
        raise InputError(f"{name} must be a whole number, not {text[:40]!r}")
    return None if text is None else int(text)


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _short_names(locations: Sequence[str]) -> list[str]:
    """As many of their last parts as it takes to tell them apart."""
    for count in range(1, max(each.count("/") for each in locations) + 2):
        names = ["/".join(each.split("/")[-count:]) for each in locations]
        if len(set(names)) == len(set(locations)):
            break
    return names


def _plotly_script() -> Path:
    """Found without importing plotly, which is slow."""
    spec = find_spec("plotly")
    if not (spec and spec.origin):
        raise InputError("the dashboard needs the plotly package; install it with pip")
    return Path(spec.origin).with_name("package_data") / "plotly.min.js"
