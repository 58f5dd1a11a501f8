"""One generation, from its claim to its end: the I/O around `Recovery`."""

import asyncio
import shlex
import time
from contextlib import closing, suppress
from dataclasses import replace
from typing import NoReturn

from paceline.base.errors import BadBatch, InputError
from paceline.base.events import Event, announce
from paceline.base.tasks import cancel, first
from paceline.base.values import Json
from paceline.bus.membership import MemberGone
from paceline.checkpoint.best_step import BestStep, figures_in
from paceline.checkpoint.checks_record import Disagreement
from paceline.checkpoint.folder_lease import RENEW_SECONDS
from paceline.checkpoint.run_folder import SUMMARY, GenerationClaim, Summary
from paceline.checkpoint.stream_step_boundaries import recorded_cuts
from paceline.collective.audit import ComputedWrongly
from paceline.config.data_source import HELD_OUT
from paceline.config.job import AnyJob, Job, ScriptJob
from paceline.wire.message import Message, Outgoing
from paceline.wire.messages.members import Ending
from paceline.wire.messages.shards import Fence, Position
from paceline_coordinator.admission import Admissions
from paceline_coordinator.checkpoint_commit import Committer
from paceline_coordinator.export import export
from paceline_coordinator.job_state import Controls, JobState
from paceline_coordinator.members import Members
from paceline_coordinator.modes.mode import mode_of
from paceline_coordinator.pin_run_inputs import Pinner
from paceline_coordinator.protocol.actions import Ask, GroupBroken, MemberLost, Regroup, SkipBatch
from paceline_coordinator.protocol.pinned_run import PinnedRun
from paceline_coordinator.protocol.recovery import Recovery
from paceline_coordinator.protocol.recovery_history import RecoveryHistory, RestoreFailed
from paceline_coordinator.protocol.script_steering import ScriptSteering
from paceline_coordinator.restore_point import find_restore_point
from paceline_coordinator.run_folder_io import FolderThread
from paceline_coordinator.script_loop import steer_script
from paceline_coordinator.training_loop import TrainingLoop, open_metrics

_WATCH_SECONDS = 1.0
_HALT_SECONDS = 5.0
"""How long a halt waits for surviving shards to be found, so that their steps can be saved."""


class GenerationRunner:
    def __init__(
        self,
        members: Members,
        disk: FolderThread,
        controls: Controls,
        state: JobState,
        history: RecoveryHistory,
    ) -> None:
        self.generation = 0
        self._members, self._disk, self._controls = members, disk, controls
        self._state, self._history = state, history
        self._training: TrainingLoop | None = None

    async def serve(self, job: AnyJob, *, is_checked: bool) -> Summary:
        """Until the job is finished or halted. Raises Regroup if another generation must take over.

        A job that is under way `is_checked` against its pins already, by this coordinator or an earlier one.
        """
        bus, store = self._members.bus, self._disk.folder.checkpoints
        bus_id = await bus.identity()
        claim = GenerationClaim.of_this_process(
            folder=self._disk.folder.location, job_id=bus.job_id, redis=bus.connection.address, bus=bus_id
        )
        self.generation = await self._claim(claim)
        try:
            return await first(self._work(job, bus_id, is_checked), self._watch(bus_id), self._renew(claim))
        except MemberGone as gone:
            raise MemberLost(gone.member, gone.left) from None
        except BadBatch as error:
            raise BadBatch(
                str(error).replace("replay RUN", f"replay {shlex.quote(self._disk.folder.location)}"),
                error.number,
            ) from None
        except RestoreFailed as failure:
            await self._disk.run(store.mark_damaged, failure.checkpoint, failure.cause)
            raise
        except ComputedWrongly as wrong:
            raise Regroup(await self._leave_out(wrong)) from None
        except SkipBatch as skip:
            await self._add_to_checks("skipped_batches", skip.number)
            raise
        except GroupBroken as reason:
            self._history.count_break(str(reason))
            raise

    @property
    def _position(self) -> Position:
        return self._training.steps.position if self._training else self._state.position or Position()

    async def is_newest(self) -> bool:
        return await self._disk.run(self._disk.folder.generations.newest) <= self.generation

    def summary(self, state: Ending, position: Position | None = None) -> Summary:
        position = position or self._position
        steps = self._training.steps if self._training else None
        results: Json = {split: steps and steps.results.get(split) for split in HELD_OUT}
        if steps and (best := steps.best.line):
            results = {split: figures_in(best, split) or None for split in HELD_OUT} | {
                "best_step": best["step"]
            }
        return Summary.at(position, state).model_copy(update=results)

    async def _claim(self, claim: GenerationClaim) -> int:
        folder = self._disk.folder
        while True:
            newest = await self._disk.run(folder.generations.newest)
            # Coordinators that share no lease would take generations from each other for ever.
            if (other := await self._disk.run(folder.live_generation)) and not other.shares_lease_with(claim):
                raise InputError(
                    f"{folder.location} is in use by job {other.job_id!r} on Redis at {other.redis}"
                )
            generation = 1 + max([newest, *(beat.generation for beat in self._members.membership.known())])
            if await self._disk.run(folder.generations.claim, generation, claim):
                self._members.service.admit(generation)
                return generation

    async def _renew(self, claim: GenerationClaim) -> NoReturn:
        folder = self._disk.folder
        while True:
            await asyncio.sleep(RENEW_SECONDS)
            with suppress(OSError):
                name = folder.generations.file(self.generation)
                await asyncio.to_thread(folder.files.write, name, claim.renew().dump(), durable=False)

    async def _watch(self, bus_id: str) -> NoReturn:
        while await self._members.bus.identity() == bus_id:
            if any(beat.generation > self.generation for beat in self._members.membership.known()):
                raise Regroup("a later generation has been claimed")
            await self._members.membership.changed(_WATCH_SECONDS)
        raise Regroup("Redis has lost its state")

    async def _work(self, job: AnyJob, bus_id: str, is_checked: bool) -> Summary:
        holders = "trainer" if isinstance(job, ScriptJob) else "params"
        if not (pinned := await first(self._pin(job, is_checked), self._halted(holders))):
            return self.summary("stopped", await self._disk.run(self._saved_position))
        return await first(self._recover_and_train(pinned[0], bus_id, holders), pinned[1].run())

    async def _pin(self, job: AnyJob, is_checked: bool) -> tuple[PinnedRun, Admissions]:
        members, disk = self._members, self._disk
        run = await Pinner(members, disk).pin(job, is_checked=is_checked)
        run = self._state.run = replace(run, checks=await disk.run(disk.folder.read_checks))
        await disk.run(disk.folder.discard_void_checkpoints)
        admissions = Admissions(members, disk, self._state, run, self.generation)
        await admissions.find_known_batch()
        return run, admissions

    async def _recover_and_train(self, run: PinnedRun, bus_id: str, holders: str) -> Summary:
        if not (recovery := await first(self._prepare(run, bus_id), self._halted(holders))):
            return self.summary("stopped", await self._disk.run(self._saved_position))
        await self._reopen()
        work = self._steer_script(recovery) if isinstance(run.job, ScriptJob) else self._train(run, recovery)
        return await first(work, self._watch_holders(recovery))

    async def _leave_out(self, wrong: ComputedWrongly) -> str:
        """The record comes first. Whichever coordinator reads it next goes back."""
        position = self._position
        hosts = {beat.member: beat.host for beat in self._members.membership.known()}
        place = {"batch": wrong.batch, "step": position.step + 1, "generation": self.generation}
        found = [
            Disagreement(
                member=each, host=hosts.get(each, ""), back_to=position.verified_step_of(each), **place
            )
            for each in wrong.trainers
        ]
        await self._add_to_checks("disagreements", *found)
        names = " and ".join(f"{each.member} on {each.host}" for each in found)
        return (
            f"{names} computed batch {wrong.batch} wrongly, and is left out. Its work since step "
            f"{min(each.back_to for each in found)} is unchecked, so the run goes back to before that"
        )

    async def _add_to_checks(self, field: str, *entries: object) -> None:
        checks = await self._disk.run(self._disk.folder.read_checks)
        checks = checks.model_copy(update={field: (*getattr(checks, field), *entries)})
        await self._disk.run(self._disk.folder.write_checks, checks)

    async def _prepare(self, run: PinnedRun, bus_id: str) -> Recovery:
        members, disk, store = self._members, self._disk, self._disk.folder.checkpoints
        restore = await disk.run(find_restore_point, disk.folder, run, self._history.damaged)
        if not (disk.folder.files.local_path("") or self._state.recent_lines):
            restore = replace(restore, has_later_metrics=False)
        fence = Fence(generation=self.generation, coordinator=members.service.member)
        recovery = mode_of(run.train).recovery(run, fence, bus_id, restore, self._history, members.membership)
        await self._recover(recovery)
        if recovery.has_loaded and restore.checkpoint:
            await disk.run(store.unmark, restore.checkpoint)
            for checkpoint in restore.replaces:
                await disk.run(store.discard, checkpoint)
        return recovery

    async def _recover(self, recovery: Recovery) -> None:
        asking: dict[asyncio.Task[Message], Ask] = {}
        try:
            while True:
                asking |= {asyncio.create_task(self._ask(ask)): ask for ask in await self._advance(recovery)}
                if recovery.is_ready:
                    return
                change = asyncio.create_task(self._members.membership.changed(_WATCH_SECONDS))
                try:
                    await asyncio.wait([change, *asking], return_when=asyncio.FIRST_COMPLETED)
                finally:
                    change.cancel()
                for task in [task for task in asking if task.done()]:
                    recovery.on_message(asking.pop(task), task.result())
        finally:
            await cancel(*asking)

    async def _watch_holders(self, recovery: Recovery) -> NoReturn:
        while True:
            await self._advance(recovery)
            await self._members.membership.changed(_WATCH_SECONDS)

    async def _advance(self, recovery: Recovery) -> list[Ask]:
        """Carry out all its actions but the requests, which are returned."""
        actions = recovery.advance(time.monotonic())
        self._state.shards = recovery.shards or self._state.shards
        for event in (action for action in actions if isinstance(action, Event)):
            announce(event)
        await self._members.bus.send_all(action for action in actions if isinstance(action, Outgoing))
        return [action for action in actions if isinstance(action, Ask)]

    async def _ask(self, ask: Ask) -> Message:
        if ask.member is None:
            return await self._members.ask_a_trainer(ask.request, ask.expect)
        return await self._members.bus.request(ask.member, ask.request, ask.expect, resend=1)

    async def _reopen(self) -> None:
        if not await self.is_newest():
            raise Regroup("a later generation has been claimed")
        await self._disk.run(self._disk.folder.files.remove, SUMMARY)
        await self._disk.run(self._disk.folder.files.reserve, SUMMARY)

    async def _steer_script(self, recovery: Recovery) -> Summary:
        steering = ScriptSteering(recovery)
        try:
            await steer_script(steering, self._members, self._controls, self._state)
        finally:
            self._history.step = steering.position.step
        return (
            Summary.model_validate(steering.summary) if steering.summary else await self._hand_over(recovery)
        )

    async def _train(self, run: PinnedRun, recovery: Recovery) -> Summary:
        members, disk, start = self._members, self._disk, recovery.position
        is_endless = isinstance(run.job, Job) and run.job.data.is_endless
        cuts = await disk.run(recorded_cuts, disk.folder.files, start.step) if is_endless else ()
        with closing(await open_metrics(members.bus, disk, self._state, start.step)) as metrics:
            best = await disk.run(BestStep.of, disk.folder, run.train)
            frozen = await disk.run(disk.folder.checkpoints.frozen_files)
            committer = Committer(disk.folder, run, self.generation, metrics, best, frozen)
            is_known = recovery.has_loaded or not run.delta_seconds
            last_delta = start.version if is_known else await disk.run(committer.find_last_delta, start.step)
            parts = members, disk, self._controls, self._state, recovery, metrics, committer
            self._training = TrainingLoop(*parts, last_delta=last_delta, cuts=cuts)
            steps = self._training.steps
            try:
                await self._training.run()
            finally:
                self._history.step = steps.position.step
            await disk.run(metrics.publish)
        if steps.is_finished and not members.service.leaving.is_set():
            if steps.position.step == run.train.steps != run.job.train.steps:
                cause = "its learning rate has decayed to 0 (optimizer.decay_steps)"
                announce(Event(f"the run ends here, since {cause}"))
            if best.is_out_of_patience:
                cause = f"{run.train.keep_best} has stopped improving (train.patience)"
                announce(Event(f"the run ends here, since {cause}"))
            step = best.step or steps.position.step
            sha256 = await export(members, disk, recovery, step, is_last=step == steps.position.step)
            return self.summary("succeeded").model_copy(update={"weights_sha256": sha256})
        return await self._hand_over(recovery)

    async def _hand_over(self, recovery: Recovery) -> Summary:
        """The holders have a checkpoint of their last step."""
        await self._members.bus.send_all(dismissals := recovery.dismissals())
        if self._controls.halting.is_set():
            return self.summary("stopped")
        leaving = ", ".join(member for member, _ in dismissals)
        raise Regroup(f"{leaving} is leaving" if leaving else "the job is changing its size")

    async def _halted(self, holders: str) -> None:
        await self._controls.halting.wait()
        if any(beat.generation for beat in self._members.membership.live(holders)):
            await asyncio.sleep(_HALT_SECONDS)

    def _saved_position(self) -> Position:
        store = self._disk.folder.checkpoints
        sound = [each for each in store.committed() if each not in self._history.damaged]
        return store.open(sound[0])[0].position if sound else Position()
