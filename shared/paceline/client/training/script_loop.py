"""A script's loop over the steps: what happens before the first, between two, and after the last."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from typing import Any

import torch

from paceline.base.errors import BadBatch, InputError, JobError, PacelineError, PeerFault
from paceline.base.values import Json
from paceline.checkpoint.run_folder import REPLAY, RunFolder, Summary
from paceline.checkpoint.weights_file import check_exportable
from paceline.client.training.batches import Batches, StepData
from paceline.client.training.peers import BoundaryRequest, Peers, agree_on
from paceline.client.training.run_writer import RunWriter
from paceline.client.training.script_mistakes import (
    LOOP_LEFT_EARLY,
    check_alike,
    check_schedulers,
    is_left_in_order,
    place_in_script,
    watching_optimizers,
)
from paceline.client.training.script_state import ScriptState
from paceline.client.training.step import BatchLoop, Step
from paceline.client.training.step_runner import StepRunner
from paceline.collective.audit import skip_advice
from paceline.collective.group import Group
from paceline.config.job import ScriptJob
from paceline.model.determinism import use_deterministic_kernels
from paceline.model.metrics import finite_or_none
from paceline.service.script_identity import describe_script, with_length


class ScriptLoop:
    def __init__(self, job: ScriptJob, state: ScriptState, peers: Peers) -> None:
        self.total_steps: int | None = None
        self._job, self._state, self._peers, self._folder = job, state, peers, RunFolder(job.out)
        self._runner = StepRunner(job, state, peers)
        self._has_begun = False
        self._step: Step | None = None
        self._evaluations: dict[str, BatchLoop] = {}
        """Of the current step."""
        self._summary: Summary | None = None

    def set_length(self, steps: int | None, epochs: int | None) -> None:
        self._job = with_length(self._job, steps, epochs)
        train = self._job.train
        by_epochs = train.epochs and self._state.batches.total_steps(train.batches_per_step, train.epochs)
        self.total_steps = min(filter(None, (train.steps, by_epochs)), default=None)

    def run(self) -> Iterator[Step]:
        if self._has_begun:
            raise InputError(
                "a run has one loop over its steps; tell its phases apart by step.number or step.epoch"
            )
        self._has_begun, state = True, self._state
        self._writer = RunWriter(self._folder, self._job.train, state, self._peers)
        try:
            with (
                closing(state.batches),
                closing(self._writer),
                watching_optimizers(state, self._check_step),
            ):
                self._begin()
                while not self._is_over:
                    data = state.batches.next_step(self._job.train.batches_per_step)
                    resumed_at = place_in_script()
                    try:
                        yield self._begin_step(data)
                    except GeneratorExit:
                        if not is_left_in_order(resumed_at, place_in_script()):
                            raise
                        self._end_by_break(data)
                        return
                    self._end_step(data)
                    if not self._is_over:
                        self._between_steps()
                self._end()
        except BaseException as error:
            if not self._summary:
                self._peers.fail(self._failure(error))
            raise

    def evaluate(self, evaluation: BatchLoop, make: Callable[[], Batches], name: str) -> Iterator[Any]:
        yield from self._runner.evaluate(evaluation, make, is_shared=self._step is not None)
        if self._step:
            self._evaluations[name] = evaluation
        elif self._summary:
            self._state.results[name] = finite_or_none(evaluation.means)
            self._peers.end(self._summary.model_copy(update=self._results))

    @property
    def _is_over(self) -> bool:
        state, train = self._state, self._job.train
        is_long_enough = (train.steps and state.position.step >= train.steps) or (
            train.epochs and state.batches.epoch >= train.epochs
        )
        return bool(state.has_ended or is_long_enough or state.position.step == self._job.rerun_until)

    @property
    def _results(self) -> Json:
        return {name: self._state.results.get(name) for name in ("validation", "test")}

    def _begin(self) -> None:
        state = self._state
        if self._job.train.deterministic:
            use_deterministic_kernels(state.device)
        check_schedulers(state)
        state.note_declared()
        self._peers.find_arithmetic(state.device)
        exported = tuple(each for each in state.capture(with_tables=False).specs if each.saved_as)
        check_exportable(exported)
        self._peers.join(
            self._folder, describe_script(self._job, self._folder, exported, state.batches.identify()), state
        )
        for each in state.objects.values():
            if isinstance(
                each, torch.amp.GradScaler
            ):  # Its scale is made at its first batch, and a worker may have none.
                each.scale(torch.zeros((), device=state.device))
        self._joined_at, self._clock = state.position.step, time.monotonic()

    def _begin_step(self, data: StepData) -> Step:
        train, number = self._job.train, self._state.position.step + 1
        is_last = number == train.steps or (data.ends_epoch and data.epoch + 1 == train.epochs)

        def run(step: Step) -> Iterator[Any]:
            if step is not self._step:
                raise InputError(f"step {step.number} is over, and its batches are gone")
            return self._runner.train(step, data.batches, is_last=is_last)

        self._step, self._evaluations = (
            Step(run, self._state.position.step + 1, data.epoch, data.ends_epoch),
            {},
        )
        self._runner.begin_step()
        return self._step

    def _check_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self._runner.is_open:
            raise InputError(
                f"optimizer.step() belongs after the loop over the batches. If it is there, {LOOP_LEFT_EARLY}"
            )
        bad, step = self._runner.not_finite, self._state.position.step + 1
        if (
            not bad or hasattr(optimizer, "found_inf") or step == self._job.rerun_until
        ):  # A GradScaler sets that.
            return
        gradients = (each.grad for group in optimizer.param_groups for each in group["params"])
        if not all(each is None or each.isfinite().all() for each in gradients):
            way = skip_advice(bad, step, self._job.train.skip_batches, self._folder.location)
            raise BadBatch(f"the gradient is not finite in step {step}. {way}", bad[0])

    def _end_step(self, data: StepData) -> None:
        self._runner.check_closed()
        assert self._step
        state, before, now = self._state, self._state.position, time.monotonic()
        place = {"step": before.step + 1, "epoch": data.epoch, "batches": before.batches + data.batches}
        seconds, self._clock = before.seconds + now - self._clock, now
        line = {
            "step": 0,
            "loss": None,
            **finite_or_none(self._step.means),
            **place,
            "tokens": 0,
            "seconds": round(seconds, 4),
        }
        verified = {"": before.step + 1} if self._runner.audited else before.verified
        checked: Json = {"audited": before.audited + self._runner.audited, "verified": verified}
        for name, evaluation in self._evaluations.items():
            state.results[name] = finite_or_none(evaluation.means)
            line |= {f"{name}_{key}": value for key, value in state.results[name].items()}
        state.position, self._step = (
            before.model_copy(update=checked | place | {"seconds": seconds, "loss": line["loss"]}),
            None,
        )
        state.unsaved_lines.append(line)
        self._peers.publish(line, self.total_steps)

    def _between_steps(self) -> None:
        peers, writer, agreed = self._peers, self._writer, BoundaryRequest.TRAIN
        age = self._state.position.step - self._joined_at
        for group in peers.attempts():
            with suppress(PeerFault):
                peers.hold()
                writer.catch_up(group)
                own = peers.request, age.bit_count() == 1, writer.is_due, writer.has_written
                requests, comparing, due, written = zip(
                    *agree_on(group, "the end of a step", own), strict=True
                )
                saves = due[0] or BoundaryRequest.CHECKPOINT in requests or BoundaryRequest.STOP in requests
                if writer.is_writing and (saves or all(written) or BoundaryRequest.PAUSE in requests):
                    writer.end_checkpoint(group)
                if saves or (any(comparing) and group.peers):
                    self._compare_and_save(group, saves=saves)
                if saves and max(requests) >= BoundaryRequest.PAUSE:
                    writer.end_checkpoint(group, is_required=True)
                peers.commit()
                agreed = max(requests)
        if peers.request is BoundaryRequest.CHECKPOINT and agreed > BoundaryRequest.TRAIN:
            peers.request = BoundaryRequest.TRAIN
        if agreed >= BoundaryRequest.PAUSE:
            peers.wait_between_steps()

    def _compare_and_save(self, group: Group, *, saves: bool) -> None:
        capture = self._state.capture(with_tables=saves and not group.rank)
        if group.peers:
            check_alike(agree_on(group, "a checkpoint", capture.digests()), self._state.position.step)
        if saves:
            self._writer.begin_checkpoint(group, capture)

    def _end_by_break(self, data: StepData) -> None:
        try:
            if self._runner.made or self._runner.is_open:
                self._end_step(data)
            self._step, self._state.has_ended = None, True
            self._runner.repeat_admissions()
            self._end()
        except PacelineError as error:
            self._peers.fail(self._failure(error))
            self._peers.exit(error)

    def _end(self) -> None:
        peers, writer, position, sha256 = self._peers, self._writer, self._state.position, None
        for group in peers.attempts():
            with suppress(PeerFault):
                writer.catch_up(group)
                agree_on(group, "the end of the loop", None)
                if writer.is_writing:
                    writer.end_checkpoint(group)
                if agree_on(group, "the end of the loop", peers.saved_step != position.step)[0]:
                    self._compare_and_save(group, saves=True)
                    writer.end_checkpoint(group, is_required=True)
                sha256 = agree_on(group, "the end of the loop", None if group.rank else writer.write_model())[
                    0
                ]
                peers.hold_and_commit(group)
        self._summary = Summary.at(position, "succeeded").model_copy(
            update={"weights_sha256": sha256, **self._results}
        )
        if self._job.rerun_until and peers.is_main:
            self._folder.files.write(REPLAY, json.dumps(self._runner.replay).encode())
        self._summary = self._folder.with_findings(self._summary, self._job.train)
        peers.end(self._summary)
        if self._job.rerun_until:
            peers.skip_the_rest()

    def _failure(self, error: BaseException) -> Summary:
        cause = "the script left its loop by an exception, and not by `break`"
        summary = Summary.at(self._state.position, "failed")
        return summary.failed_with(error if isinstance(error, PacelineError) else JobError(cause))
