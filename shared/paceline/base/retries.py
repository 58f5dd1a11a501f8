"""Retries with exponential back-off, for threads and for asyncio."""

import math
from collections.abc import Callable
from typing import Any

import tenacity


def retry_policy(
    on: type[BaseException] | tuple[type[BaseException], ...],
    *,
    first_pause: float,
    longest_pause: float,
    give_up_after: float = math.inf,
    on_failure: Callable[[BaseException], object] = lambda _: None,
) -> dict[str, Any]:
    """The arguments of `tenacity.Retrying` or `AsyncRetrying`. Times are in seconds.

    Giving up raises the last error. `on_failure` is told of each one that is followed by a pause.
    """

    def before_sleep(state: tenacity.RetryCallState) -> None:
        if state.outcome and (error := state.outcome.exception()):
            on_failure(error)

    return {
        "retry": tenacity.retry_if_exception_type(on),
        "wait": tenacity.wait_exponential(first_pause, longest_pause),
        "stop": tenacity.stop_after_delay(give_up_after),
        "before_sleep": before_sleep,
        "reraise": True,
    }
