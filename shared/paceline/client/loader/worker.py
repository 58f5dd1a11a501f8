"""A Loader's worker process. It answers requests on one socket, and ends when that closes.

The first request holds the settings. After it, `{"task": ...}` reads a chunk and `{"chunk": ...}` encodes
one. A worker that is told to encode what it reads answers twice, so that the lane can go on meanwhile.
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
from paceline.config.data import DataConfig
from paceline.data.base_kind import Encoder
from paceline.data.chunk import Chunk
from paceline.data.kinds import kind_of
from paceline.data.order.lanes import open_lanes
from paceline.data.pipeline import encode_chunk


class _ChunkWorker:
    def __init__(self, settings: Json) -> None:
        self._config = DataConfig.parse(settings["config"])
        self._lanes = open_lanes(self._config, settings["seed"], settings["listing"])
        self._encoder: Encoder | None = None

    def answer(self, request: Json) -> Iterator[Json]:
        if "task" in request:
            chunk, after = self._lanes.read(*request["task"])
            yield {"after": after, "chunk": None if request["encode"] else chunk.pack()}
            if not request["encode"]:
                return
        else:
            chunk = Chunk.unpack(request["chunk"])
        self._encoder = self._encoder or kind_of(self._config).encoder()
        rows, counts = encode_chunk(self._encoder, chunk)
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
