"""The ranks of one machine divide the reading and encoding, though each needs every chunk to find its rows.

A lane's chunks are made by the process that serves its slot, in a thread, for whoever asks. A chunk is a
pure function of the settings, so a process that gets no answer makes the same one itself. The sockets are
in Linux's abstract namespace, and leave nothing behind.
"""

import logging
import os
import socket
import struct
import sys
import threading
from collections import OrderedDict
from contextlib import suppress
from importlib.metadata import version
from typing import NamedTuple

import msgpack

from paceline.base.digest import digest
from paceline.base.errors import PacelineError
from paceline.base.values import Json
from paceline.config.data import DataConfig
from paceline.data.formats.base import all_files
from paceline.data.order.plan import ChunkTask
from paceline.data.pipeline import ChunkMaker, MadeChunk
from paceline.data.record_counts import RecordCounts
from paceline.data.rows import Rows

log = logging.getLogger(__name__)

_PATIENCE_SECONDS = 20.0
_CHUNKS_KEPT = 8
"""For ranks that lag."""
_CREDENTIALS = struct.Struct("iII")


class Slot(NamedTuple):
    """The slot that a process serves, and how many there are."""

    own: int
    slots: int


def chunk_maker(config: DataConfig, seed: int, listing: Json, slot: Slot | None) -> ChunkMaker:
    """A user's own source may be tied to its thread, or differ between ranks."""
    is_plain = not config.is_endless and all(file.format != "own" for file in all_files(listing))
    if slot and is_plain and sys.platform == "linux":
        return SharingChunkMaker(config, seed, listing, slot)
    return ChunkMaker(config, seed, listing)


class SharingChunkMaker(ChunkMaker):
    def __init__(self, config: DataConfig, seed: int, listing: Json, slot: Slot) -> None:
        super().__init__(config, seed, listing)
        self._key = digest(version("paceline"), sys.prefix, config.fingerprint(seed), listing)
        self._slots, self._process = min(slot.slots, listing["lanes"]), os.getpid()
        self._not_asked = {slot.own % self._slots}
        self._lock = threading.Lock()
        self._kept: OrderedDict[str, bytes] = OrderedDict()
        self._listener = socket.socket(socket.AF_UNIX)
        try:
            self._listener.bind(self._address(slot.own))
        except OSError:  # There are more processes than lanes, and another serves this slot.
            self._listener.close()
            self._not_asked.clear()
        else:
            self._listener.listen()
            threading.Thread(target=self._serve, name="paceline-chunks", daemon=True).start()

    def make(self, task: ChunkTask) -> MadeChunk[Rows]:
        packed, counts, after = msgpack.unpackb(self._ask(task) or self._make_packed(task))
        return MadeChunk(rows := Rows.unpack(packed), len(rows), RecordCounts(**counts), after)

    def close(self) -> None:
        """It takes no lock, since a collection of garbage may call it in any thread."""
        if self._listener.fileno() < 0:
            super().close()
        elif os.getpid() == self._process:
            self._listener.shutdown(socket.SHUT_RDWR)

    def _address(self, lane: int) -> str:
        """Anyone can list it, and so a request holds the key itself."""
        return f"\0paceline-chunks-{digest(os.getuid(), self._key, self._slots)}-{lane % self._slots}"

    def _make_packed(self, task: ChunkTask) -> bytes:
        with self._lock:
            if (name := digest(task.epoch, task.lane, task.state)) not in self._kept:
                made = super().make(task)
                self._kept[name] = msgpack.packb([made.content.pack(), made.counts.to_json(), made.after])
                if len(self._kept) > _CHUNKS_KEPT:
                    self._kept.popitem(last=False)
            return self._kept[name]

    def _ask(self, task: ChunkTask) -> bytes | None:
        if task.lane % self._slots in self._not_asked:
            return None
        with socket.socket(socket.AF_UNIX) as server:
            try:
                server.settimeout(_PATIENCE_SECONDS)
                server.connect(self._address(task.lane))
                _check_same_user(server)
                _send(server, msgpack.packb([self._key, task.epoch, task.lane, task.state]))
                return _receive(server)
            except TimeoutError:
                log.warning("another rank has not made a chunk in %.0f s; making it here", _PATIENCE_SECONDS)
                self._not_asked.add(task.lane % self._slots)
            except OSError as error:
                log.debug("no other rank has made a chunk of lane %d: %s", task.lane, error)
        return None

    def _serve(self) -> None:
        """If a chunk fails, whoever has asked meets the same error."""
        with self._lock, suppress(PacelineError):
            _ = self.encoder  # Or the ranks would load their tokenizers one after another.
        with suppress(OSError), self._listener:
            while True:
                with self._listener.accept()[0] as client, suppress(OSError, PacelineError):
                    client.settimeout(_PATIENCE_SECONDS)
                    _check_same_user(client)
                    key, *place = msgpack.unpackb(_receive(client))
                    if key == self._key:
                        _send(client, self._make_packed(ChunkTask(0, *place)))
        with self._lock:
            super().close()


def _check_same_user(peer: socket.socket) -> None:
    _, user, _ = _CREDENTIALS.unpack(
        peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    )
    if user != os.getuid():
        raise PermissionError("it is another user's")


def _send(peer: socket.socket, data: bytes) -> None:
    peer.sendall(len(data).to_bytes(8))
    peer.sendall(data)


def _receive(peer: socket.socket) -> bytes:
    with peer.makefile("rb") as stream:
        size = int.from_bytes(stream.read(8))
        if not size or len(data := stream.read(size)) < size:
            raise ConnectionError("it has closed the connection")
    return data
