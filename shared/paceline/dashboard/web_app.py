"""The dashboard over HTTP: one page, and the JSON API behind it.

Browsers poll, and nothing is kept for any of them, so a slow one holds up only itself. All reading is done
on one thread, so that any number of them take at most one core.
"""

import asyncio
import hmac
import ipaddress
import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

import orjson
from aiohttp import web
from aiohttp.typedefs import Handler

from paceline.base.errors import InputError, PacelineError
from paceline.base.values import Json
from paceline.dashboard.run_view import RunView

T = TypeVar("T")
Action = Callable[[Json], Awaitable[None]]
"""It takes the request's body, and raises InputError if that is wrong, or JobError if now is no time."""

_PAGE = Path(__file__).with_name("page")
_MOST_POINTS = 4000
_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' blob: data:; frame-ancestors 'none'; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


class Refusal(Exception):
    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class Site:
    def __init__(
        self, runs: Sequence[RunView], host: str, token: str | None, actions: Mapping[str, Action]
    ) -> None:
        """`host` is the address that the server is bound to."""
        self._runs, self._token, self._actions = runs, token, actions
        self._is_loopback = is_loopback(host)
        self._thread = ThreadPoolExecutor(1, "dashboard")
        self._files = {path.name: path for path in _PAGE.iterdir() if path.suffix in _TYPES}
        self._files["plotly.min.js"] = _plotly_script()

    def add_to(self, app: web.Application) -> None:
        app.middlewares.append(_answer_plainly)
        app.router.add_get("/", self._page)
        app.router.add_get("/static/{name}", self._static)
        app.router.add_get("/api/v1/runs", self._list_runs)
        app.router.add_get("/api/v1/{part:overview|marks|checkpoints|samples}", self._part)
        app.router.add_get("/api/v1/curves", self._curves)
        app.router.add_get("/api/v1/samples/{name}", self._sample)
        app.router.add_post("/api/v1/actions/{name}", self._act)

    async def _page(self, request: web.Request) -> web.StreamResponse:
        """It holds nothing of the run. Without the token it comes all the same, and asks for one."""
        status = 200 if self._is_open(request) or self._has_token(request) else 401
        return web.Response(body=(_PAGE / "index.html").read_bytes(), status=status, content_type="text/html")

    async def _static(self, request: web.Request) -> web.StreamResponse:
        if not (path := self._files.get(request.match_info["name"])):
            raise web.HTTPNotFound
        return web.FileResponse(path, headers={"Content-Type": f"{_TYPES[path.suffix]}; charset=utf-8"})

    async def _list_runs(self, request: web.Request) -> web.Response:
        self._admit(request)
        locations = [run.folder.location.rstrip("/") for run in self._runs]
        runs = [
            {"name": name, "location": each} for name, each in zip(_short(locations), locations, strict=True)
        ]
        return _json({"runs": runs, "actions": list(self._actions)})

    async def _part(self, request: web.Request) -> web.Response:
        return _json(await self._read(getattr(self._run(request), request.match_info["part"])))

    async def _curves(self, request: web.Request) -> web.Response:
        run, points = self._run(request), min(_number(request, "points") or 1000, _MOST_POINTS)
        return _json(
            await self._read(run.curves, _number(request, "first"), _number(request, "last"), points)
        )

    async def _sample(self, request: web.Request) -> web.Response:
        name = request.match_info["name"]
        if (data := await self._read(self._run(request).sample, name)) is None:
            raise Refusal(404, f"there is no sample {name!r}")
        kind = "image/png" if name.endswith(".png") else "text/plain; charset=utf-8"
        return web.Response(body=data, headers={"Content-Type": kind})

    async def _act(self, request: web.Request) -> web.Response:
        self._require_token(request)
        if not (action := self._actions.get(request.match_info["name"])):
            raise Refusal(404, f"there is no such action; there are {list(self._actions)}")
        body = None
        with suppress(orjson.JSONDecodeError):
            body = orjson.loads(await request.read() or b"{}")
        if not isinstance(body, dict):
            raise Refusal(400, "the body must be a JSON object")
        await action(body)
        return _json({"accepted": True}, 202)

    def _run(self, request: web.Request) -> RunView:
        self._admit(request)
        if (number := _number(request, "run") or 0) >= len(self._runs):
            raise Refusal(404, f"there is no run {number}; see /api/v1/runs")
        return self._runs[number]

    def _admit(self, request: web.Request) -> None:
        if not self._is_open(request):
            self._require_token(request)

    def _is_open(self, request: web.Request) -> bool:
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
            raise Refusal(403, "this needs a token, and the job has none; start it with PACELINE_SECRET set")
        if not self._has_token(request):
            raise Refusal(401, "this needs the job's token, which `paceline status` prints")

    async def _read(self, function: Callable[..., T], *arguments: Any) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)
        except (OSError, PacelineError) as error:
            raise Refusal(503, f"cannot read the run folder: {error}") from None


@web.middleware
async def _answer_plainly(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        response = await handler(request)
    except Refusal as refusal:
        response = _json({"error": str(refusal)}, refusal.status)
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


def _number(request: web.Request, name: str) -> int | None:
    if (text := request.query.get(name)) is not None and not (text.isdecimal() and len(text) < 16):
        raise InputError(f"{name} must be a whole number, not {text[:40]!r}")
    return None if text is None else int(text)


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _short(locations: Sequence[str]) -> list[str]:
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
