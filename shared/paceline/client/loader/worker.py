"""A Loader's worker process. It answers requests on one socket, and ends when that closes.

The first request holds the settings. After it, `{"task": ...}` reads a chunk and `{"chunk": ...}` encodes
one. A worker that is told to encode what it reads answers twice: with the lane's state, then the rows.
"""

import gc
import sys
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

import msgpack

from paceline.base.errors import JobError, PacelineError
from paceline.base.values import Json
from paceline.client.loader.shared_chunks import Slot, chunk_maker
from paceline.config.data import DataConfig
from paceline.data.chunk import Chunk
from paceline.data.order.plan import ChunkTask
from paceline.data.pipeline import encode_chunk


class _ChunkWorker:
    def __init__(self, settings: Json) -> None:
        config, slot = DataConfig.parse(settings["config"]), settings["slot"] and Slot(*settings["slot"])
        self._maker = chunk_maker(config, settings["seed"], settings["listing"], slot)

    def answer(self, request: Json) -> Iterator[Json]:
        if "chunk" in request:
            rows, counts = encode_chunk(self._maker.encoder, Chunk.unpack(request["chunk"]))
        elif request["encode"]:
            rows, _, counts, after = self._maker.make(ChunkTask(0, *request["task"]))
            yield {"after": after, "chunk": None}
        else:
            chunk, after = self._maker.lanes.read(*request["task"])
            yield {"after": after, "chunk": chunk.pack()}
            return
        yield {"rows": rows.pack(), "tally": counts.to_json()}


def serve(connection: Connection) -> None:
    def receive() -> Any:
        return msgpack.unpackb(connection.recv_bytes())

    worker = _ChunkWorker(receive())
    gc.freeze()  # Or each full collection would scan all that was imported.
    while True:
        request = receive()
        try:
            for reply in worker.answer(request):
                connection.send_bytes(msgpack.packb(reply))
        except Exception as error:
            known = error if isinstance(error, PacelineError) else JobError(traceback.format_exc())
            connection.send_bytes(msgpack.packb({"error": [known.exit_status, str(known)]}))


if __name__ == "__main__":
    try:
        serve(Connection(int(sys.argv[1])))
    except (EOFError, ConnectionError):
        sys.exit(0)
