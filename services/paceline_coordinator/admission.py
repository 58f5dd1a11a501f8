"""Has every trainer and shard repeat the run's known computations before it gets work.

The first to answer sets the bits that the others must match, in this launch and in every later one.
"""

import asyncio
import time
from contextlib import suppress
from typing import NoReturn

from paceline.base.errors import JobError
from paceline.base.events import Event, announce, warn
from paceline.base.tasks import cancel
from paceline.bus.membership import MemberGone
from paceline.checkpoint.checks_record import ArithmeticChange
from paceline.checkpoint.run_folder import KNOWN_BATCH
from paceline.config.job import Job
from paceline.data.feed.feed import Feed
from paceline.data.feed.fetch import BatchGone, Fetcher
from paceline.service.admission import ACCEPT, differences
from paceline.wire.messages.admission import Admit, Admitted, Arithmetic, ShutOut
from paceline.wire.messages.members import Heartbeat
from paceline_coordinator.job_state import JobState
from paceline_coordinator.members import Members
from paceline_coordinator.protocol.actions import Regroup
from paceline_coordinator.protocol.pinned_run import PinnedRun
from paceline_coordinator.run_folder_io import FolderThread

_PATIENCE_SECONDS = 60.0
"""How long a job whose members are all left out waits for another, if one has worked before."""


class Admissions:
    def __init__(
        self, members: Members, disk: FolderThread, state: JobState, run: PinnedRun, generation: int
    ) -> None:
        self._members, self._disk, self._state, self._run = members, disk, state, run
        self._plan, self._checks, self._batch = run.plan(generation, []), run.checks, b""
        self._began, self._usable_at = time.monotonic(), dict[str, float]()
        members.membership.set_faulty(each.member for each in run.checks.disagreements)

    async def find_known_batch(self) -> None:
        """The run's first, which its folder keeps, so that a resume need not read the data's start."""
        job, files, members = self._run.job, self._disk.folder.files, self._members
        if not (isinstance(job, Job) and job.train.promises_same_bits) or job.train.shards_the_model:
            return
        if stored := await self._disk.run(files.read, KNOWN_BATCH):
            self._batch = stored
            return
        listing = self._run.pins.listings["train"]
        if job.data.is_endless:
            announce(Event("waiting for the first records"))
        async with Feed(
            members.bus,
            members.membership,
            job.data,
            job.seed,
            "train",
            listing,
            epochs=1,
            batches_per_step=job.train.batches_per_step,
        ) as feed:
            if first := await feed.next():
                try:
                    self._batch = (await Fetcher(members.bus, job.data).fetch_rows([first.ref]))[0].pack()
                except BatchGone as error:
                    raise Regroup(str(error)) from None
        await self._disk.run(files.write, KNOWN_BATCH, self._batch)

    async def run(self) -> NoReturn:
        membership, asking = self._members.membership, dict[str, asyncio.Task[bool]]()
        try:
            while True:
                asking = {member: task for member, task in asking.items() if not task.done() or task.result()}
                for beat in (each for each in membership.live() if each.ready):
                    if beat.member in membership.faulty:
                        await self._members.bus.send(
                            beat.member, ShutOut(reason="it has computed a batch wrongly")
                        )
                    elif beat.on_trial and beat.member not in asking:
                        asking[beat.member] = asyncio.create_task(self._admit(beat))
                self._check_someone_is_left(time.monotonic())
                await membership.changed(0.25)
        finally:
            await cancel(*asking.values())

    async def _admit(self, beat: Heartbeat) -> bool:
        """Returns whether it has answered. One that starts itself again falls silent meanwhile."""
        with suppress(MemberGone):
            while True:
                is_accepted = beat.service in self._state.accepting
                expected = Arithmetic() if is_accepted else self._checks.expected_of(beat.service)
                order = Admit(
                    generation=self._plan.generation,
                    plan=self._plan,
                    expected=expected,
                    batch=self._batch if beat.service == "trainer" else b"",
                )
                answer = await self._members.ask(beat.member, order, Admitted)
                if answer.problem:
                    warn(f"{beat.member} on {beat.host} is left out: {answer.problem}")
                    return True
                await self._expect(beat.service, answer.arithmetic)
                if answer.arithmetic.bits.keys() <= expected.bits.keys():
                    return True
        return False

    async def _expect(self, service: str, found: Arithmetic) -> None:
        before, is_accepted = self._checks, service in self._state.accepting
        self._state.accepting.discard(service)
        self._checks = before.expecting(service, found, replace=is_accepted) if found.bits else before
        if is_accepted and (text := differences(found, before.expected_of(service))):
            step = await self._disk.run(self._disk.folder.checkpoints.last_sound_step)
            warn(f"the arithmetic of the {service} changes after step {step}: {text}")
            changes = (*self._checks.arithmetic_changes, ArithmeticChange(after_step=step, differences=text))
            self._checks = self._checks.model_copy(update={"arithmetic_changes": changes})
        if self._checks != before:
            await self._disk.run(self._disk.folder.write_checks, self._checks)

    def _check_someone_is_left(self, now: float) -> None:
        membership, replicas = self._members.membership, self._run.job.replicas
        needs_shards = self._run.tables or not self._run.train.trainers_hold_weights
        for service, expected in {
            "trainer": replicas.trainer,
            **({"params": replicas.params} if needs_shards else {}),
        }.items():
            left_out = [beat for beat in membership.live(service) if beat.left_out]
            enough = 1 if service == "trainer" else replicas.params
            if len(membership.working(service)) >= enough:
                self._usable_at[service] = now
            if not left_out or len(membership.staying(service)) >= enough:
                continue
            is_everyone = len(membership.live(service)) >= (expected or 1) and service not in self._usable_at
            if is_everyone or now - self._usable_at.get(service, self._began) > _PATIENCE_SECONDS:
                way = "" if left_out[0].member in membership.faulty else f" {ACCEPT}"
                who, why = f"{left_out[0].member} on {left_out[0].host}", left_out[0].left_out
                raise JobError(f"no {service} is left that computes this run's bits. For {who}, {why}.{way}")
