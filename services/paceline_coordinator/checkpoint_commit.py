"""Turns the shards' files into a checkpoint. It blocks, and so runs on the run folder's thread."""

from contextlib import suppress

from paceline.base.events import Event, announce, warn
from paceline.checkpoint.best_step import BestStep
from paceline.checkpoint.deltas import DeltaManifest
from paceline.checkpoint.metrics_log import MetricsLog
from paceline.checkpoint.run_folder import RunFolder
from paceline.checkpoint.shard_file import DamagedCheckpoint
from paceline.checkpoint.store import CheckpointId, Manifest
from paceline.wire.messages.model import ShardFile
from paceline_coordinator.modes.mode import mode_of
from paceline_coordinator.protocol.actions import Commit, Regroup
from paceline_coordinator.protocol.pinned_run import PinnedRun

_MOST_BASES = 100


class Committer:
    def __init__(
        self,
        folder: RunFolder,
        run: PinnedRun,
        generation: int,
        metrics: MetricsLog,
        best: BestStep,
        frozen: tuple[ShardFile, ...],
    ) -> None:
        self.frozen = frozen
        """The files with the frozen parameters, once a checkpoint has written them."""
        self.best = best
        self._folder = folder
        self._run = run
        self._generation = generation
        self._metrics = metrics
        self._versions_saved: list[str] = []
        """Of the checkpoints since the last delta."""

    def find_last_delta(self, step: int) -> str:
        """Its version. Shards that do not know it write all their rows."""
        folder, last = self._folder, None
        with suppress(OSError, DamagedCheckpoint):
            opened = filter(None, map(folder.deltas.open, reversed(folder.deltas.listed())))
            last = next((manifest for manifest, _ in opened if manifest.step <= step), None)
            for checkpoint in folder.checkpoints.committed()[:1]:
                if checkpoint.step >= (last.step if last else 0):
                    self._versions_saved = [folder.checkpoints.open(checkpoint)[0].position.version]
        return last.version if last else ""

    def commit(self, commit: Commit | None) -> str | None:
        """Publish the metrics, which must reach as far as any checkpoint, and then commit.

        Returns what went wrong, if anything did.
        """
        try:
            if self._folder.generations.newest() > self._generation:
                raise Regroup("a later generation has been claimed")
            if commit and commit.since is not None:
                return commit.problem or self._write_delta(commit, commit.since)
            self._metrics.publish()
            if commit and not commit.problem:
                self._write_manifest(commit)
                return None
            problem = commit.problem if commit else None
        except OSError as error:
            problem = str(error)
        if commit and commit.since is None:
            with suppress(OSError):
                self._folder.checkpoints.discard(CheckpointId(commit.position.step, self._generation))
        return problem

    def _write_delta(self, commit: Commit, since: str) -> str | None:
        position, bases = commit.position, (since, *self._versions_saved)
        manifest = DeltaManifest(
            step=position.step, version=position.version, bases=bases, files=commit.files
        )
        self._folder.deltas.commit(CheckpointId(position.step, self._generation), manifest)
        self._versions_saved = []
        return None

    def _write_manifest(self, commit: Commit) -> None:
        store, run, position = self._folder.checkpoints, self._run, commit.position
        manifest = Manifest(
            position=position,
            optimizer=run.stepper,
            tensors=run.tensors,
            tables=run.tables,
            files=tuple({file.name: file for file in (*commit.files, *self.frozen)}.values()),
        )
        store.commit(CheckpointId(position.step, self._generation), manifest)
        self.frozen = tuple(file for file in manifest.files if file.is_frozen)
        self._versions_saved = [*self._versions_saved[-_MOST_BASES:], position.version]
        announce(Event(f"checkpoint of step {position.step} committed", "checkpoint", position.step))
        try:
            keep = run.job.train.keep_checkpoints  # More epochs go on from the one before a short step.
            is_short = mode_of(run.train).updates.was_cut_short(position, run.job.train)
            self._folder.prune(
                max(keep, 2) if is_short else keep,
                self._generation,
                position,
                self.best.steps_to_keep(position),
            )
            store.prune_frozen(self.frozen, self._generation)
            self._folder.deltas.prune(CheckpointId(position.step, self._generation))
        except OSError as error:
            warn(f"cannot delete older checkpoints now: {error}")
