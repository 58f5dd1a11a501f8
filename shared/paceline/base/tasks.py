"""Structured concurrency, in the few shapes that the services use."""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

T = TypeVar("T")


async def first(*coroutines: Coroutine[Any, Any, T]) -> T:
    """Run all until one returns or raises, then cancel the rest and wait for them to end."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task in done).result()
    finally:
        await cancel(*tasks)


async def together(*coroutines: Coroutine[Any, Any, T]) -> list[T]:
    """Run all to their ends. If one raises, cancel the rest, wait for them, and raise that error itself."""
    if len(coroutines) == 1:
        return [await coroutines[0]]
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel(*tasks)


@asynccontextmanager
async def at_most(seconds: float | None) -> AsyncIterator[None]:
    """Give up on the block after this long, and go on."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            yield


async def cancel(*tasks: "asyncio.Task[Any]") -> None:
    """Cancel tasks, and return when they have ended."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def until_ready(descriptor: int, *, writable: bool = False) -> None:
    """Wait until it can be read, or written."""
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    (loop.add_writer if writable else loop.add_reader)(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        (loop.remove_writer if writable else loop.remove_reader)(descriptor)
