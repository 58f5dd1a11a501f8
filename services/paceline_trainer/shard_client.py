"""A trainer's view of all shards in one generation.

Where a shard shares its memory, the model reads the shard's own weights and nothing is pulled, except for a
tensor that is cut across shards. Otherwise weights are pulled straight into the memory that the model reads.

The gradients' memory belongs to one `ShardClient`. After any failure the trainer makes a new one, since a
frozen shard may yet wake up and read what was pushed to it.
"""

import asyncio
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import nullcontext

import torch

from paceline.base.errors import InputError
from paceline.base.tasks import together
from paceline.channel.memory import Segment, allocate
from paceline.service.service import Service
from paceline.service.spans import span
from paceline.tables.dense.half_precision import narrow
from paceline.tables.dense.layout import Layout, cut
from paceline.tables.dense.views import view
from paceline.tables.sparse.gradients import RowGradients
from paceline.tables.sparse.keys import Floats, Indices, Keys, split
from paceline.transport.links import Link, open_link
from paceline.transport.payloads import in_pieces
from paceline.wire.array import Array
from paceline.wire.codec import MAX_MESSAGE_BYTES
from paceline.wire.messages import parameters as requests
from paceline.wire.messages.parameters import Pull, PullChanges, PullRows, Push, PushedRows
from paceline.wire.messages.training import JobPlan
from paceline_trainer.overlap.buckets import LEAST_BYTES, Bucket, buckets_of

_TURN_BYTES = 16 << 20


class WeightsCopy:
    """A trainer's own copy of the weights. Frozen parameters never change, so they are pulled only once."""

    def __init__(self, memory: memoryview) -> None:
        self.memory = memory
        self.has_frozen = False


class ShardClient:
    def __init__(
        self,
        plan: JobPlan,
        layout: Layout,
        own_copy: WeightsCopy,
        *,
        in_place: bool = False,
        wants_frozen: bool = True,
    ) -> None:
        """With `in_place`, shared weights are read where they are, and cannot be written to."""
        self.plan = plan
        self.gradients = Segment(layout.moving_size)
        self._pieces = layout.pieces if wants_frozen else layout.moving_pieces
        self._wants_frozen = wants_frozen
        self._own_copy = own_copy
        self._in_place = in_place
        self._parts = cut(layout, len(plan.shards)) if plan.shards else []
        self._links: list[Link] = []
        self._copies: list[tuple[int, Link]] = []
        self.buckets: list[Bucket] = []
        """Empty where a transfer would gain nothing from running beside the model."""

    @property
    def carrier(self) -> str:
        return " and ".join(sorted({link.carrier for link in self._links}))

    async def connect(self, service: Service, step: int) -> None:
        plan, ref = self.plan, self.gradients.ref
        share = requests.Share(generation=plan.generation, step=step, gradients=ref) if ref else None
        for shard in plan.shards:
            self._links.append(await open_link(service.bus, shard, service.secret, plan.transport, share))
        for copy in plan.copies:
            link = await open_link(service.bus, copy.endpoint, service.secret, plan.transport, share)
            self._copies.append((copy.index, link))
        if len(self.gradients.memory) > LEAST_BYTES and any(link.is_tcp for _, link in self._holders):
            self.buckets = [bucket for each in enumerate(self._parts) for bucket in buckets_of(*each)]

    def close(self) -> None:
        for _, link in self._holders:
            link.close()

    def weights(self) -> dict[str, torch.Tensor]:
        """Flat tensors that hold the weights after each `pull`."""
        own = {piece.tensor.name: view(self._own_copy.memory, piece) for piece in self._pieces}
        return own | self.shared_weights()

    def shared_weights(self) -> dict[str, torch.Tensor]:
        """Those of them that lie in a shard's memory."""
        return {
            piece.tensor.name: view(link.weights, piece)
            for link, part in self._each()
            if self._in_place and link.weights is not None
            for piece in (part.pieces if self._wants_frozen else part.moving_pieces)
            if piece.is_whole
        }

    async def pull(self, step: int, on_arrival: Callable[[Bucket], None] | None = None) -> None:
        """With `on_arrival`, it goes bucket by bucket."""

        async def pull_part(shard: int) -> None:
            link, part = self._links[shard], self._parts[shard]
            if not on_arrival:
                await self._pull(link, part, step, 0, part.size)
                return
            for bucket in (each for each in self.buckets if each.shard == shard):
                await self._pull(link, part, step, bucket.start, bucket.stop)
                on_arrival(bucket)

        await together(*map(pull_part, range(len(self._links))))
        self._own_copy.has_frozen |= self._wants_frozen and self._links[-1].weights is None

    async def pull_averages(self, step: int) -> dict[str, torch.Tensor]:
        """The moving average of each trained parameter."""
        memory = allocate(len(self.gradients.memory))
        for link, part in (each for each in self._each() if each[1].moving_size):
            pull = Pull(
                generation=self.plan.generation, step=step, start=0, stop=part.moving_size, averaged=True
            )
            await link.pull(pull, memory[part.offset : part.offset + part.moving_size])
        return {
            each.tensor.name: view(memory, each).view(each.tensor.shape)
            for each in self._pieces
            if each.is_trained
        }

    async def version(self) -> int:
        """In `async` mode, how many batches are in the weights on every shard."""
        nothing = Pull(generation=self.plan.generation, start=0, stop=0)
        answers = await together(*(link.ask(nothing, requests.Pulled) for link in self._links))
        return min(answer.version for answer in answers)

    async def pull_newest(self) -> int:
        """In `async` mode. Returns the version that the weights have at least."""
        version = await self.version()
        await self.pull(0)
        return version

    async def pull_changes(self, step: int, table: str, since: int) -> list[tuple[Keys, Floats]] | None:
        """Each shard's changed rows, or None if one cannot tell."""
        request = PullChanges(generation=self.plan.generation, step=step, table=table, since=since)
        changes = []
        for answer in await together(*(link.ask(request, requests.PulledChanges) for link in self._links)):
            if answer.keys is None or answer.values is None:
                return None
            keys = answer.keys.checked("uint64", -1)
            changes.append((keys, answer.values.to_numpy().copy()))
        return changes

    async def pull_rows(self, step: int, table: str, keys: Keys, training: bool, out: Floats) -> None:
        async def pull(link: Link, places: Indices | slice) -> None:
            if len(wanted := keys[places]):
                _check_fits(len(wanted) * (16 + out.strides[0]))
                request = PullRows(
                    generation=self.plan.generation,
                    step=step,
                    table=table,
                    keys=Array.from_numpy(wanted),
                    training=training,
                )
                pulled = await link.ask(request, requests.PulledRows)
                out[places] = pulled.values.checked("float32", len(wanted), -1)

        with span("rows") if training else nullcontext():
            await together(*map(pull, self._links, split(keys, len(self._links))))

    async def upload(self, step: int, bucket: Bucket) -> None:
        """Send these gradients over TCP ahead of the next `push`. Then all buckets must be."""
        upload = requests.Upload(
            generation=self.plan.generation, step=step, upload="next", offset=bucket.start
        )
        data = self._gradients_of(self._parts[bucket.shard])[bucket.start : bucket.stop]
        links = [link for index, link in self._holders if index == bucket.shard and link.is_tcp and data]
        await together(*(link.upload(upload, data) for link in links))

    async def push(self, push: Push, rows: Mapping[str, RowGradients]) -> None:
        pushes = list(self._cut(push, rows))
        await together(*(link.push(*pushes[index]) for index, link in self._holders))

    async def write(self, values: memoryview, only: Container[str] = ()) -> None:
        async def write_part(link: Link, part: Layout) -> None:
            async def write_piece(start: int, stop: int) -> None:
                data = bytes(values[part.offset + start : part.offset + stop])
                write = requests.Write(generation=self.plan.generation, offset=start, data=data)
                await link.ask(write, requests.Accepted)

            ranges = [(each.offset, each.end) for each in part.pieces if each.tensor.name in only]
            for start, stop in ranges if only else [(0, part.size)]:
                await in_pieces(start, stop, write_piece)

        await together(*(write_part(link, self._parts[index]) for index, link in self._holders))

    @property
    def _holders(self) -> list[tuple[int, Link]]:
        """Every copy of every shard, with that shard's index."""
        return [*enumerate(self._links), *self._copies]

    def _each(self) -> list[tuple[Link, Layout]]:
        return list(zip(self._links, self._parts, strict=True))

    def _cut(self, push: Push, rows: Mapping[str, RowGradients]) -> Iterator[tuple[Push, memoryview]]:
        """The message and the dense gradients for each shard."""
        places = {table: split(each.keys, len(self._parts)) for table, each in rows.items()}
        for shard, part in enumerate(self._parts):
            own = {table: _pushed(each.at(places[table][shard])) for table, each in rows.items()}
            _check_fits(sum(len(array.data) for each in own.values() for _, array in each))
            dense = self._gradients_of(part)
            yield (
                push.model_copy(update={"rows": own}),
                narrow(part, dense, push.narrow) if push.narrow else dense,
            )

    def _gradients_of(self, part: Layout) -> memoryview:
        return self.gradients.memory[part.offset : part.offset + part.moving_size]

    async def _pull(self, link: Link, part: Layout, step: int, start: int, stop: int) -> None:
        """`start` and `stop` lie between pieces."""
        own = self._own_copy.memory[part.offset : part.offset + part.size]
        if not self._wants_frozen or (self._own_copy.has_frozen and link.weights is None):
            stop = min(stop, part.moving_size)
        if link.weights is not None:
            for piece in part.pieces:
                if start <= piece.offset < stop and not (self._in_place and piece.is_whole):
                    await _copy_in_turns(
                        own[piece.offset : piece.end], link.weights[piece.offset : piece.end]
                    )
        elif start < stop:
            pull = Pull(generation=self.plan.generation, step=step, start=start, stop=stop)
            await link.pull(pull, own[start:stop])


async def _copy_in_turns(target: memoryview, source: memoryview) -> None:
    """A whole model would hold up the event loop, and so the heartbeats."""
    for at in range(0, len(target), _TURN_BYTES):
        target[at : at + _TURN_BYTES] = source[at : at + _TURN_BYTES]
        await asyncio.sleep(0)


def _check_fits(size: int) -> None:
    if size > MAX_MESSAGE_BYTES - (1 << 20):
        raise InputError(
            f"the batch has {size >> 20} MiB of sparse rows for one shard, and a message holds "
            f"{MAX_MESSAGE_BYTES >> 20}. Raise replicas.params, or lower data.batch_size."
        )


def _pushed(gradients: RowGradients) -> PushedRows:
    return PushedRows(**{name: Array.from_numpy(array) for name, array in gradients._asdict().items()})
