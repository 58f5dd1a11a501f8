"""Pins a run's files, model and defaults at its first launch, and holds later launches to them."""

import math
from collections.abc import Iterable
from pathlib import Path

from paceline.base.errors import InputError
from paceline.base.events import Event, announce
from paceline.base.scratch_folder import scratch_folder
from paceline.base.slow_wait_warning import warning_if_slow
from paceline.base.user_code import names_code
from paceline.base.values import Json
from paceline.checkpoint.run_folder import Pins
from paceline.config.data import Split
from paceline.config.data_source import HELD_OUT
from paceline.config.job import AnyJob, Job, ScriptJob
from paceline.config.locations import PINNED_CODE, PINNED_TOKENIZER, file_of
from paceline.config.lr_schedule import allow_own_schedule
from paceline.config.optimizer import OptimizerConfig
from paceline.config.resolve import check_sources_unchanged, digest_sources, resolve
from paceline.data.feed.feed import Feed, survey
from paceline.model.warm_start_checks import check_same_meaning
from paceline.service.resume import resume
from paceline.service.script_identity import pin_script
from paceline.storage.folder import inside
from paceline.wire.messages.model import AskSources, Describe, Described, Sources
from paceline.wire.messages.scripts import DescribeScript, ScriptDescribed
from paceline_coordinator.members import Members
from paceline_coordinator.modes.mode import mode_of
from paceline_coordinator.protocol.pinned_run import PinnedRun
from paceline_coordinator.run_folder_io import FolderThread


class Pinner:
    def __init__(self, members: Members, disk: FolderThread) -> None:
        self._members, self._disk = members, disk

    async def pin(self, job: AnyJob, *, is_checked: bool) -> PinnedRun:
        if isinstance(job, ScriptJob):
            return await self._pin_script(job, is_checked)
        folder, tokenizer = self._disk.folder, {}
        if pins := await self._disk.run(folder.read_pins):
            job, pins = await self._disk.run(resume, job, folder, pins)
            if not is_checked:
                tokenizer = (await self._survey(job, pins.listings))[1]
                await self._keep_copies(pins, tokenizer, replace=False)
        else:
            listings, tokenizer = await self._survey(job, {})
            pins = Pins(listings=listings, model=await self._describe(job))
            job = resolve(job, None, pins.model.default_optimizer)
            if job.train.init_from:
                spec = tokenizer.get("tokenizer.json")
                await self._disk.run(check_same_meaning, job.train.init_from, job, listings, spec)
            await self._keep_copies(pins, tokenizer, replace=True)
        assert job.optimizer
        if job.optimizer.lacks_length:
            counted = job.optimizer.model_dump() | {"decay_steps": await self._count_steps(job, pins)}
            job = job.model_copy(update={"optimizer": OptimizerConfig.parse(counted)})
        assert job.optimizer
        if names_code(job.optimizer.schedule):
            await self._disk.run(self._load_schedule, job.optimizer.schedule)
        await self._disk.run(folder.pin, job, pins)
        tensors = job.optimizer.configure(pins.model.tensors)
        stepper, tensors = mode_of(job.train).stepping(job, job.optimizer.short_name, tensors)
        return PinnedRun(job, job.optimizer, pins, tensors, stepper)

    async def _pin_script(self, job: ScriptJob, is_checked: bool) -> PinnedRun:
        folder = self._disk.folder
        pins = await self._disk.run(folder.read_pins)
        if not (is_checked and pins):
            script = await self._members.ask_a_trainer(DescribeScript(), ScriptDescribed, or_on_trial=True)
            where = job.model_dump(
                include={"script", "working_folder"}
            )  # A worker may have a copy elsewhere.
            await self._disk.run(pin_script, folder, script.model_copy(update={"job": script.job | where}))
            pins = await self._disk.run(folder.read_pins)
        assert pins and pins.job
        pinned = ScriptJob.parse(pins.job)
        return PinnedRun(
            job.model_copy(update={"train": pinned.train, "seed": pinned.seed}),
            OptimizerConfig(),
            pins,
            (),
            "",
        )

    async def _survey(
        self, job: Job, pinned: dict[Split, Json]
    ) -> tuple[dict[Split, Json], dict[str, bytes]]:
        """Each split's listing, and the tokenizer's files."""
        splits: list[Split] = ["train", *filter(job.data.has_split, HELD_OUT)]
        bus, membership = self._members.bus, self._members.membership
        found = {
            each: await survey(bus, membership, job.data, job.seed, each, pinned=pinned.get(each))
            for each in splits
        }
        return {split: each.listing for split, each in found.items()}, found["train"].tokenizer

    async def _count_steps(self, job: Job, pins: Pins) -> int:
        """Of all its epochs. Only packed rows and mixes differ in number from one epoch to the next."""
        data, epochs, count = job.data, job.train.epochs or 1, 0
        varies = data.shuffle and (data.mix or (data.kind == "text" and data.packing != "pad"))
        feed = Feed(
            *(self._members.bus, self._members.membership, data, job.seed, "train", pins.listings["train"]),
            epochs=epochs if varies or data.mix_by == "tokens" else 1,
            batches_per_step=job.train.batches_per_step,
        )
        with warning_if_slow("the count of the batches, which optimizer.decay_steps would spare"):
            async with feed:
                while cut := await feed.next_cut():
                    count, counted = count + 1, cut.epoch + 1
                    await feed.release(cut)
        steps = math.ceil(count * epochs // counted / job.train.batches_per_step)
        announce(Event(f"the schedule spans the {steps:,} steps of train.epochs"))
        return steps

    def _load_schedule(self, spec: str) -> None:
        """From the run's copy, since the user's file may be on another machine."""
        name = Path(file_of(spec)).name
        with scratch_folder() as scratch:
            (scratch / name).write_bytes(self._disk.folder.files.read(f"{PINNED_CODE}/{name}") or b"")
            allow_own_schedule(str(scratch / Path(spec).name))

    async def _keep_copies(self, pins: Pins, tokenizer: dict[str, bytes], *, replace: bool) -> None:
        """The run's model is of use only with the code and the tokenizer that it was trained with."""
        files, sources = self._disk.folder.files, pins.model.identity.sources

        async def lacks(folder: str, names: Iterable[str]) -> bool:
            return replace or not all(
                [await self._disk.run(files.exists, f"{folder}/{name}") for name in names]
            )

        copies = {PINNED_TOKENIZER: tokenizer if await lacks(PINNED_TOKENIZER, tokenizer) else {}}
        if sources and await lacks(PINNED_CODE, sources):
            code = (await self._members.ask_a_trainer(AskSources(), Sources, or_on_trial=True)).files
            check_sources_unchanged(digest_sources(code), sources)
            copies[PINNED_CODE] = code
        for folder, contents in copies.items():
            for name, data in contents.items():
                await self._disk.run(files.write, f"{folder}/{inside(name)}", data)

    async def _describe(self, job: Job) -> Described:
        model = await self._members.ask_a_trainer(Describe(), Described, or_on_trial=True)
        if model.identity.settings != job.fingerprint():
            raise InputError(
                "a trainer has another seed, [data], [model] or [tables] than the coordinator. "
                "Give them the same job file, and each job its own --job-id."
            )
        trained = sum(tensor.count for tensor in model.tensors if tensor.role == "trained")
        announce(Event(f"the model has {trained:,} trained parameters"))
        return model
