"""The server's tasks: answering requests, and following the run. It needs no Redis, and no running job."""

import asyncio
import gc
import logging
import signal
import socket
from contextlib import ExitStack
from typing import NoReturn

import torch
from aiohttp import web
from prometheus_client import Gauge

from paceline.base.errors import InputError, PacelineError
from paceline.base.tasks import first
from paceline.checkpoint.run_folder import PINS
from paceline.config.train import Device
from paceline.model.trained_run import as_trained, open_run_or_export
from paceline.service.http import url_of
from paceline.storage.urls import is_url
from paceline_server.batching import Batcher
from paceline_server.follower import Follower, ServedModel
from paceline_server.recorder import recording
from paceline_server.web_app import Routes

log = logging.getLogger(__name__)

_POLL_SECONDS, _REMOTE_POLL_SECONDS = 0.1, 1.0
_DRAIN_SECONDS = 5.0


async def serve_run(location: str, listener: socket.socket, token: str | None, device: Device | None) -> None:
    gc.freeze()  # Or a collection would go through all of torch, while requests wait.
    leaving, batcher = asyncio.Event(), Batcher()
    for each in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(each, leaving.set)
    routes, url = Routes(batcher, token), url_of(listener)
    runner = web.AppRunner(routes.application(), access_log=None, shutdown_timeout=_DRAIN_SECONDS)

    async def answer() -> None:
        await runner.setup()
        await web.SockSite(runner, listener, backlog=1024).start()
        log.info("listening at %s", url)
        await leaving.wait()
        await runner.cleanup()

    await first(answer(), batcher.run(), _follow(location, url, batcher, routes, device))


async def _follow(
    location: str, url: str, batcher: Batcher, routes: Routes, device: Device | None
) -> NoReturn:
    run, exported = await asyncio.to_thread(open_run_or_export, location)
    pause = _REMOTE_POLL_SECONDS if is_url(location) else _POLL_SECONDS
    while not await asyncio.to_thread(run.files.exists, PINS):
        await asyncio.sleep(pause)
    with ExitStack() as stack:
        trained = await asyncio.to_thread(stack.enter_context, as_trained(run))
        follower, trouble = Follower(trained, exported, device), ""
        routes.takes_pictures = trained.job.data.kind == "image"
        torch.set_num_threads(trained.job.train.threads or 1)
        _add_gauges(routes, batcher, follower)
        if not exported:
            stack.enter_context(recording(run, url, lambda: batcher.model.step if batcher.model else None))
        while True:
            try:
                news, trouble = await asyncio.to_thread(follower.news, batcher.model), ""
            except (PacelineError, OSError) as error:
                if isinstance(error, InputError) and not batcher.model:
                    raise
                if str(error) != trouble:
                    log.warning("cannot follow the run now: %s", error)
                news, trouble = [], str(error)
            if isinstance(news, ServedModel):
                batcher.model = news
                log.info("serving step %d of %s", news.step, location)
            elif news:
                await batcher.apply(news[0])
            else:
                await asyncio.sleep(pause)


def _add_gauges(routes: Routes, batcher: Batcher, follower: Follower) -> None:
    gauges = {
        "served_step": ("The step of the weights.", lambda: batcher.model.step if batcher.model else 0),
        "served_batches": ("How many batches requests have made.", lambda: batcher.batches),
        "refused_deltas": ("How many had a base that the server lacked.", lambda: follower.refused),
    }
    for name, (meaning, value) in gauges.items():
        Gauge(f"paceline_{name}", meaning, registry=routes.registry).set_function(value)
