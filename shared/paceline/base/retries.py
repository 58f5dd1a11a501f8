"""Retries with exponential back-off, for threads and for asyncio."""

import math
import random
from collections.abc import Callable
from typing import Any

import tenacity


class RetryLater(Exception):
    """Another try may succeed. The other side may have asked for a pause, in seconds."""

    def __init__(self, message: str, retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


def backoff(earlier: int, first_pause: float, longest_pause: float) -> float:
    """The pause that follows so many earlier ones."""
    return min(first_pause * 2.0 ** min(earlier, 64), longest_pause)


def retry_policy(
    on: type[BaseException] | tuple[type[BaseException], ...],
    *,
    first_pause: float,
    longest_pause: float,
    tries: float = math.inf,
    give_up_after: float = math.inf,
    on_failure: Callable[[BaseException, float], object] = lambda error, pause: None,
) -> dict[str, Any]:
    """The arguments of `tenacity.Retrying` or `AsyncRetrying`. Times are in seconds.

    Giving up raises the last error. `on_failure` is told of each other one, and of the pause that follows.
    """
    jitter = random.SystemRandom()  # A retry must not move a script's own random state.

    def wait(state: tenacity.RetryCallState) -> float:
        error = state.outcome and state.outcome.exception()
        asked = error.retry_after if isinstance(error, RetryLater) else 0.0
        pause = backoff(state.attempt_number - 1, first_pause, longest_pause)
        return max(pause * jitter.uniform(0.75, 1.25), asked)

    def before_sleep(state: tenacity.RetryCallState) -> None:
        if state.outcome and (error := state.outcome.exception()):
            on_failure(error, state.upcoming_sleep)

    too_late = tenacity.stop_after_delay(give_up_after)
    return {
        "retry": tenacity.retry_if_exception_type(on),
        "wait": wait,
        "stop": lambda state: state.attempt_number >= tries or too_late(state),
        "before_sleep": before_sleep,
        "reraise": True,
    }
