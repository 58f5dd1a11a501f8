"""Shows a run: one live line on a terminal, and plain lines anywhere else."""

import io
import logging
import sys
import time
from typing import Any, Self

from rich.console import Console
from rich.live import Live
from rich.text import Text

from paceline.base.terminal import printable
from paceline.base.values import Json
from paceline.config.train import TrainConfig
from paceline.dashboard.throughput import Throughput
from paceline.dashboard.token import link_to
from paceline.model.metrics import spell_figure

log = logging.getLogger(__name__)

_PLAIN_SECONDS = 5.0


class _UnfailingOutput(io.FileIO):
    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)


def ignore_output_errors() -> None:
    """Drop what cannot be printed from now on. The Ctrl-C that asks for a checkpoint also ends a `tee`."""
    if isinstance(before := sys.stdout, io.TextIOWrapper) and before is sys.__stdout__:
        before.flush()
        output = io.BufferedWriter(_UnfailingOutput(before.fileno(), "w", closefd=False))
        sys.stdout = io.TextIOWrapper(output, before.encoding, before.errors, line_buffering=True)


def describe_step(throughput: Throughput, train: TrainConfig) -> str:
    """The newest line of the metrics, for people."""
    line = throughput.line
    parts = [f"step {line['step']}" + (f"/{train.steps}" if train.steps else "")]
    if train.epochs:
        parts.append(f"epoch {line['epoch'] + 1}/{train.epochs}")
    if line["loss"] is not None:
        parts.append(f"loss {line['loss']:.4f}")
    if (rate := throughput.rate(throughput.unit)) is not None:
        parts.append(f"{rate:,.0f} {throughput.unit}/s")
    if (left := throughput.seconds_left()) is not None:
        parts.append(f"{duration(left)} left")
    parts += [
        f"{name.replace('_', ' ', 1)} {spell_figure(line[name])}"
        for name in line
        if name.startswith("validation_")
    ]
    return printable("  ".join(parts))


class Display:
    def __init__(self, train: TrainConfig) -> None:
        self._console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._live = Live(console=self._console, auto_refresh=False, transient=True)
        self._throughput = Throughput(train)
        self._train = train
        self._drawn = self._printed = -_PLAIN_SECONDS

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def say(self, text: str) -> None:
        log.info("%s", text)
        self._console.print(printable(text))

    def show_dashboard(self, url: str, secret: str) -> None:
        log.info("dashboard: %s", url)
        self._console.print(f"dashboard: {link_to(url, secret)}")

    def show_step(self, line: Json, total_steps: int | None = None) -> None:
        self._throughput.observe(line, total_steps)
        if total_steps != self._train.steps and total_steps:
            self._train = self._train.model_copy(update={"steps": total_steps})
        text = describe_step(self._throughput, self._train)
        now, is_live = time.monotonic(), self._console.is_terminal
        is_milestone = "validation_loss" in line or line["step"] in (1, self._train.steps)
        if is_milestone or (not is_live and now - self._printed >= _PLAIN_SECONDS):
            self._printed = now
            self.say(text)
        if is_live and now - self._drawn >= 0.1:
            self._drawn = now
            self._live.update(Text(text, style="bold", no_wrap=True, overflow="ellipsis"), refresh=True)


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"
