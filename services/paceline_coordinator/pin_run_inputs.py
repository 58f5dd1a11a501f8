"""Pins a run's files, model and defaults at its first launch, and holds later launches to them."""

import logging
from collections.abc import Iterable

from paceline.base.errors import InputError
from paceline.base.values import Json
from paceline.checkpoint.run_folder import Pins
from paceline.config.data import Split
from paceline.config.data_source import HELD_OUT
from paceline.config.job import AnyJob, Job, ScriptJob
from paceline.config.locations import PINNED_CODE, PINNED_TOKENIZER
from paceline.config.optimizer import OptimizerConfig
from paceline.config.resolve import check_sources_unchanged, digest_sources, resolve
from paceline.data.feed.feed import survey
from paceline.model.warm_start_checks import check_same_meaning
from paceline.service.resume import resume
from paceline.service.script_pins import pin_script
from paceline.storage.folder import inside
from paceline.wire.messages.model import AskSources, Describe, Described, Sources
from paceline.wire.messages.scripts import DescribeScript, ScriptDescribed
from paceline_coordinator.members import Members
from paceline_coordinator.modes.mode import mode_of
from paceline_coordinator.protocol.pinned_run import PinnedRun
from paceline_coordinator.run_folder_io import FolderThread

log = logging.getLogger(__name__)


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
        await self._disk.run(folder.pin, job, pins)
        assert job.optimizer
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
        log.info("the model has %s trained parameters", f"{trained:,}")
        return model
