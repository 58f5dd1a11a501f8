"""The I/O around `ScriptSteering`."""

import asyncio
import time

from paceline.base.events import Event, announce
from paceline.base.tasks import at_most
from paceline.service.spans import note_step
from paceline.wire.message import Message
from paceline_coordinator.job_state import Controls, JobState
from paceline_coordinator.members import Members
from paceline_coordinator.protocol.script_steering import ScriptSteering

_TICK_SECONDS = 0.1


async def steer_script(
    steering: ScriptSteering, members: Members, controls: Controls, state: JobState
) -> None:
    """Until the script has ended, or is halted with a checkpoint."""
    news = asyncio.Event()

    def on_message(message: Message) -> None:
        saved = steering.saved_step
        steering.on_message(message)
        note_step(steering.position.step)
        if (step := steering.saved_step) > saved:
            announce(Event(f"checkpoint of step {step} committed", "checkpoint", step))
        state.position = steering.position
        news.set()

    members.listener, state.position = on_message, steering.position
    try:
        while not (steering.summary or steering.is_halted):
            news.clear()
            steering.halting = controls.halting.is_set()
            steering.wants_checkpoint |= controls.wants_checkpoint
            controls.wants_checkpoint = False
            await members.bus.send_all(steering.advance(time.monotonic()))
            async with at_most(_TICK_SECONDS):
                await news.wait()
    finally:
        members.listener = None
