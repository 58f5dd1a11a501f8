"""`Loader`: batches from raw files for your own training loop. They are the batches that a job would get."""

import copy
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, get_args

import torch
from torch.utils.data import IterableDataset, get_worker_info

from paceline.base.errors import InputError
from paceline.base.url_secrets import add_secrets, known_secrets
from paceline.base.values import Json
from paceline.client.loader.frameworks import Framework, calling_framework
from paceline.client.loader.shared_chunks import Slot, chunk_maker
from paceline.client.loader.state import check_contents, describe_contents, pack_state, unpack_state
from paceline.client.loader.worker_pool import run_in_workers
from paceline.config.data import DataConfig, Split
from paceline.data.counting import count_records
from paceline.data.kinds import kind_of
from paceline.data.listing.list_files import check_split, check_unchanged, list_files
from paceline.data.listing.reading_rules import check_rules
from paceline.data.order.batch_cutter import RankShare
from paceline.data.order.cursor import counts_at, ends_epoch, start_of_epoch
from paceline.data.order.lanes import Lanes
from paceline.data.order.plan_selection import make_plan
from paceline.data.pipeline import Stream, run_maker
from paceline.data.record_counts import RecordCounts
from paceline.data.rows import Rows
from paceline.wire.cursor import Cursor

if TYPE_CHECKING:
    from paceline.client.loader.remote import RemoteServices

Tensors = dict[str, torch.Tensor]


class Loader(IterableDataset[Tensors]):
    """An exactly resumable sequence of batches, each a dict of tensors.

    Iterating gives the rest of the current epoch, and then the next epoch. An epoch's last batch may be
    short, unless `drop_last=True`.

    Args:
        path: Files, folders, globs or URLs. Every other key of a job's `[data]` is a keyword too.
        split: "train", "validation" or "test". With `dataset`, any other name is the repository's own.
        workers: Processes that read and encode ahead. With 0 that happens in the calling thread.
        prefetch: How many chunks, of about a mebibyte, each worker may be ahead.
        pin_memory: Give page-locked tensors, if there is an accelerator to copy them to.
        shard_rank, num_shards: This process's share. By default, torch.distributed's rank and world size.
    """

    def __init__(
        self,
        path: str | Path | Sequence[str | Path] | None = None,
        *,
        seed: int = 0,
        split: str = "train",
        workers: int = 0,
        prefetch: int = 3,
        pin_memory: bool = False,
        shard_rank: int | None = None,
        num_shards: int | None = None,
        **data: Any,
    ) -> None:
        if split not in get_args(Split) and (data.get("dataset") or data.get("preset")):
            data["split"], split = split, "train"
        config = DataConfig.parse({"path": path, **data}).anchored(Path.cwd())
        options = workers, prefetch, pin_memory, shard_rank, num_shards
        self._set_up(config, seed, check_split(split), None, *options)

    @classmethod
    def from_job(cls, job: str | Path, *overrides: str, split: Split = "train", **options: Any) -> Self:
        """The very batches that a job trains on, in order. `options` are those after `split` above."""
        from paceline.checkpoint.run_folder import RunFolder
        from paceline.config.load import load_job
        from paceline.service.resume import follow_moves

        loaded = load_job(Path(job), overrides)
        run = RunFolder(loaded.out)
        listing = started = None
        if (pins := run.read_pins()) and (started := run.read_job(pins)):
            started, pins = follow_moves(started, pins, loaded)
            is_same = started.data.result_settings() == loaded.data.result_settings()
            if listing := pins.listings.get(split) if is_same else None:
                check_unchanged(listing, loaded.data)
                check_rules(loaded.data, listing)
        loader = cls.__new__(cls)
        loader._set_up(loaded.data, loaded.seed, check_split(split), listing, **options)
        loader._batches_per_step = (started or loaded).train.batches_per_step
        return loader

    @classmethod
    def connect(
        cls, url: str, job: str | Path, *, job_id: str = "default", split: Split = "train", **options: Any
    ) -> Self:
        """The same batches, made by the loader and tokenizer services that serve `job` on the Redis at `url`.

        This machine needs the job file, but neither the data nor the tokenizer. It waits for the services.
        """
        from paceline.bus.access import Access
        from paceline.client.loader.remote import RemoteServices
        from paceline.config.load import load_data

        seed, config = load_data(Path(job))
        services = RemoteServices(Access(url, job_id), config, seed)
        loader = cls.__new__(cls)
        loader._set_up(config, seed, split, services.request_listing(check_split(split)), **options)
        loader._services = services
        return loader

    def _set_up(
        self,
        config: DataConfig,
        seed: int,
        split: Split,
        listing: Json | None,
        workers: int = 0,
        prefetch: int = 3,
        pin_memory: bool = False,
        shard_rank: int | None = None,
        num_shards: int | None = None,
    ) -> None:
        if workers < 0 or prefetch < 1:
            raise InputError(
                f"workers should be at least 0 and prefetch at least 1, not {workers} and {prefetch}"
            )
        self.config, self.seed = config, seed
        self._named_shard = shard_rank, num_shards
        self._shard = _find_shard(*self._named_shard)
        self._framework = Framework()
        self._taken: Cursor | None = None  # The position that a framework which reads ahead has come to.
        self._is_restored = False
        self._batches_per_step: int | None = None
        self._workers, self._prefetch = workers, prefetch
        self._pin_memory = pin_memory and torch.cuda.is_available()
        self._listing = listing or list_files(config, split)
        self._kind = kind_of(config)
        self._cursor = start_of_epoch(0, self._listing["lanes"])
        self._stream: Stream | None = None
        self._services: RemoteServices | None = None
        self._ahead: tuple[Cursor, Rows] | None = None
        self._skipped: list[RecordCounts] = []  # Bad records that only this rank knows of.
        self._close_stream: Callable[[], object] | None = None

    @property
    def epoch(self) -> int:
        return int((self._taken or self._cursor)["epoch"])

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`, unless the position is already within it."""
        if epoch < self.epoch and calling_framework().divides:
            return  # accelerate counts from 0 again after a resume.
        if epoch != self.epoch:
            self._skipped = self._skipped if epoch else []
            counts = counts_at(self._cursor) if epoch else None
            self._move_to(start_of_epoch(epoch, self._listing["lanes"], counts))

    def __iter__(self) -> Iterator[Tensors]:
        # As a generator this runs at the first batch. Lightning calls it before it has settled on the epoch.
        framework = calling_framework()
        if get_worker_info() is not None:
            # This is a copy in a DataLoader's worker.
            self._stream, self._ahead, self._workers, self._pin_memory = None, None, 0, False
            framework = self._framework if framework == Framework() else framework
        loader = copy.copy(self) if framework.evaluates or framework.counts_steps else self
        if loader._taken or framework.divides != loader._framework.divides:
            loader._move_to(loader._taken or loader._cursor)
        loader._framework = framework
        loader._check_fits(framework)
        loader.set_epoch(max(loader.epoch, framework.epoch))
        for _ in count() if framework.counts_steps else [0]:
            for batch in map(loader._to_tensors, loader._rest_of_epoch()):
                yield from self._rows_of(batch) if framework.wants_rows else [batch]

    def get_batch(self) -> Tensors:
        """The next batch, going on into the next epoch when this one ends."""
        self._taken = None
        return self._to_tensors(self._advance())

    def size(self) -> int:
        """The number of records in the split, over all ranks.

        Raises InputError where that would take reading more than a quick count allows.
        """
        if self._services:
            raise InputError("the number of records is unknown, since the files are with the services")
        return count_records(self.config, self._listing)

    def report(self) -> Json:
        """What the first epoch has held so far: `records`, `skipped_records`, `bad_records` and more."""
        return sum(self._skipped, counts_at(self._cursor)).full_report()

    def state_dict(self) -> Json:
        """The position after the last batch given. It is the same on every rank, and fit for JSON."""
        return pack_state(self.config, self.seed, self._listing, self._taken or self._cursor) | self._contents

    def load_state_dict(self, state: Json) -> None:
        """Go to a saved position. Workers, ranks and `batch_size` may differ from when it was saved."""
        listing, cursor = unpack_state(state, self.config, self.seed, self._listing)
        if not self._services:
            check_contents(state, self.config, listing)
            check_rules(self.config, listing)
        self._listing = listing
        self._move_to(cursor)
        self._skipped, self._is_restored = [], True

    def close(self) -> None:
        """Stop any workers and close files. The position stays, and reading on starts them again."""
        if self._close_stream:
            self._close_stream()
        self._stream = self._ahead = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> Json:
        # A spawned worker of a DataLoader cannot see which framework asks.
        context = {"_urls": known_secrets(), "_framework": calling_framework()}
        return vars(self) | dict.fromkeys(("_stream", "_ahead", "_close_stream")) | context

    def __setstate__(self, state: Json) -> None:
        add_secrets(state.pop("_urls"))  # A fork server may be older than this Loader.
        vars(self).update(state)

    @cached_property
    def _contents(self) -> Json:
        return {} if self._services else describe_contents(self._listing)

    def _move_to(self, cursor: Cursor) -> None:
        self.close()
        self._cursor, self._taken = cursor, None

    def _check_fits(self, framework: Framework) -> None:
        if framework.divides and (self._named_shard[1] or 1) > 1:
            raise InputError("accelerate divides the batches among its processes itself; remove num_shards")
        if self.config.multi_valued and (framework.wants_rows or framework.batches_per_step > 1):
            raise InputError("accelerate cannot divide bags of keys; iterate over the Loader, unprepared")
        if framework.lost_position and not self._is_restored:
            raise InputError(
                "Lightning saves no position of a Loader within a DataLoader, so this resume would get other "
                "batches. Give it the Loader itself, as in trainer.fit(model, loader)."
            )

    def _rest_of_epoch(self) -> Iterator[Rows]:
        """A DataLoader asks its workers in turn, so each gives its share and the order is kept."""
        worker, per_step = get_worker_info(), self._framework.batches_per_step
        epoch, number = self._cursor["epoch"], 0
        while self._has_more_of(epoch):
            self._taken = self._cursor if self._framework.reads_ahead else None
            step = [self._advance()]
            while len(step) < per_step and self._has_more_of(epoch):
                step.append(self._advance())
            # Only whole steps show where the framework stands.
            for rows in step + [step[0].between(0, 0) for _ in range(len(step), per_step)]:
                if worker is None or number % worker.num_workers == worker.id:
                    yield rows
                number += 1
        self._taken = None
        if self.epoch == epoch:
            self._cursor = self._cursor | start_of_epoch(
                epoch + 1, self._listing["lanes"], counts_at(self._cursor)
            )

    def _has_more_of(self, epoch: int) -> bool:
        return not ends_epoch(self._cursor) and self._peek()[0]["epoch"] == epoch

    def _rows_of(self, batch: Tensors) -> Iterator[Tensors]:
        """transformers keeps packed documents apart only where there is no mask."""
        left_out = ("bag_", "attention_mask") if self.config.is_packed else "bag_"
        kept = {name: tensor for name, tensor in batch.items() if not name.startswith(left_out)}
        return (dict(zip(kept, row, strict=True)) for row in zip(*kept.values(), strict=True))

    def _open(self) -> Stream:
        # Frameworks start torch.distributed after their data has been made.
        if self._named_shard == (None, None) and self._shard.ranks == 1:
            self._shard = _find_shard(None, None)
        shard = RankShare() if self._framework.divides else self._shard
        if self._services is not None:
            return self._services.stream(self._listing, self._cursor, shard)
        plan = make_plan(
            self.config, self._listing, self._cursor, shard=shard, batches_per_step=self._batches_per_step
        )
        data = self.config, self.seed, self._listing
        # Only a picture is sure to be one row. Other records must be encoded to find a rank's rows.
        if shard.ranks > 1 and self.config.kind == "image":
            from paceline.data.image.rank_pipeline import run_for_rank

            lanes = Lanes(*data)
            threads = 0 if self.config.transform else self._workers  # It draws from the global generators.
            return run_for_rank(self.config, lanes, plan, threads, self._prefetch, self._skipped)
        if self._workers:
            return run_in_workers(*data, plan, self._workers, self._prefetch, shard)
        return run_maker(chunk_maker(*data, Slot(*shard) if shard.ranks > 1 else None), plan)

    def _peek(self) -> tuple[Cursor, Rows]:
        if self._stream is None:
            self._stream = self._open()
            self._close_stream = weakref.finalize(self, self._stream.close)
        if self._ahead is None:
            try:
                self._ahead = next(self._stream)
            except BaseException:
                self.close()
                raise
        return self._ahead

    def _advance(self) -> Rows:
        self._cursor, rows = self._peek()
        self._ahead = None
        return rows

    def _to_tensors(self, rows: Rows) -> Tensors:
        tensors = {name: torch.from_numpy(array) for name, array in self._kind.collate(rows).items()}
        return {name: each.pin_memory() for name, each in tensors.items()} if self._pin_memory else tensors


def _find_shard(rank: int | None, ranks: int | None) -> RankShare:
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    if ranks is None:
        ranks = torch.distributed.get_world_size() if distributed else 1
    if rank is None and ranks > 1 and not distributed:
        raise InputError("num_shards is set, so set shard_rank too, or start torch.distributed first")
    if rank is None:
        rank = torch.distributed.get_rank() if ranks > 1 else 0
    if not 0 <= rank < ranks:
        raise InputError(f"shard_rank should be at least 0 and below num_shards ({ranks}), not {rank}")
    return RankShare(rank, ranks)
