"""Turns a chunk of text records into packed rows.

The rows hold `ids`, padded; `runs`, the lengths of a row's pieces and last of all of its padding; and, if
the data has responses, `targets`, which says of each id whether it gets a label.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from paceline.base.errors import InputError
from paceline.config.data import DataConfig
from paceline.data.chunk import Chunk
from paceline.data.order.shuffle import derive_seed
from paceline.data.record_counts import RecordCounts
from paceline.data.rows import NumpyArray, Ragged, Rows, offsets_of
from paceline.data.text.cells import texts_of
from paceline.data.text.packing import Packing, lay_out
from paceline.data.text.tokenizer_engine import TokenizerEngine
from paceline.data.text.vocabulary import Vocabulary, fits_pin, load_vocabulary


class TextEncoder:
    def __init__(self, config: DataConfig) -> None:
        self._config = config
        self._vocabulary = load_vocabulary(config.tokenizer)
        self._dtype = np.uint16 if self._vocabulary.size <= 1 << 16 else np.uint32
        self._is_fast = config.tokenizer_engine == "auto"
        sources = [*config.sources("train"), *config.sources("validation"), *config.sources("test")]
        self._has_responses = any(source.has_responses for source in sources)
        self._chat = self._plain_chats = None
        has_template = self._has_responses and self._vocabulary.chat_template
        if has_template or any(source.messages_column for source in sources):
            from paceline.data.text.chat_labels import Chat
            from paceline.data.text.plain_chats import PlainChats

            self._chat = Chat(self._vocabulary)
            self._plain_chats = PlainChats(self._vocabulary, self._chat, fast=self._is_fast)
        else:
            _ = self._engine

    @cached_property
    def _engine(self) -> TokenizerEngine:
        """It takes a second to load, and conversations have their own."""
        return TokenizerEngine(self._vocabulary, fast=self._is_fast)

    def encode(self, chunk: Chunk) -> tuple[Rows, RecordCounts]:
        config = self._config
        check_pin(self._vocabulary, chunk)
        if self._has_responses or not {str}.issuperset(map(type, chunk.records)):
            documents, targets, owners, counts = self._tokenize_one_by_one(chunk)
        else:
            documents = self._frame(self._engine.encode(chunk.records, chunk.seed))
            targets, owners, counts = None, range(len(documents)), RecordCounts()
        lengths = documents.lengths
        if config.packing == "pad":
            over = lengths[lengths > config.max_length] - config.max_length
            counts += RecordCounts(counts={"cut_documents": len(over), "cut_tokens": int(over.sum())})
        seed = derive_seed(chunk.seed, "rows") if config.shuffle else None
        layout = lay_out(lengths, config.packing, config.max_length, seed)
        counts += chunk.count_tokens(
            owners, lengths.clip(max=config.max_length) if config.packing == "pad" else lengths
        )
        if config.mix_by == "tokens" and chunk.sources:
            row_ends = offsets_of(layout.lengths)[offsets_of(layout.pieces_per_row)]
            counts += RecordCounts(row_tokens=np.diff(row_ends).tolist())
        return self._fill_rows(layout, documents.values, targets), counts

    def encode_response(self, record: Any) -> list[tuple[NumpyArray, NumpyArray]] | str:
        """The ids of a conversation or a pair and which of them get labels, or why it is bad."""
        parts = [np.array(self._vocabulary.encode(text), np.uint32) for text in _plain_texts(record)]
        return self._tokenize_record(record, parts)

    def _fill_rows(self, layout: Packing, ids: NumpyArray, targets: NumpyArray | None) -> Rows:
        """A row's padding is one more run, copied from a stretch of it that follows the chunk's tokens."""
        width = self._config.max_length
        ends = offsets_of(layout.pieces_per_row)
        padding = width - np.diff(offsets_of(layout.lengths)[ends])
        starts = np.insert(layout.starts, ends[1:], len(ids))
        runs = np.insert(layout.lengths, ends[1:], padding)

        def gather(values: NumpyArray, filler: int) -> NumpyArray:
            source = b"".join([values.data, np.full(width, filler, values.dtype).data])
            begins, stops = (np.array([starts, starts + runs]) * values.itemsize).tolist()
            pieces = [source[begin:stop] for begin, stop in zip(begins, stops, strict=True)]
            return np.frombuffer(b"".join(pieces), values.dtype).reshape(-1, width)

        dense = {"ids": gather(ids, self._vocabulary.pad_id)}
        if targets is not None:
            dense["targets"] = gather(targets, False)
        return Rows(dense, {"runs": Ragged.of(runs.astype(np.uint32), layout.pieces_per_row + 1)})

    def _frame(self, texts: Ragged) -> Ragged:
        """Put the beginning token, if there is one, and the end of text around each text's ids."""
        bos_id = self._vocabulary.bos_id
        offsets = offsets_of(texts.lengths + (1 if bos_id is None else 2))
        ids = np.empty(offsets[-1], self._dtype)
        inner = np.ones(len(ids), np.bool_)
        ids[offsets[1:] - 1], inner[offsets[1:] - 1] = self._vocabulary.eos_id, False
        if bos_id is not None:
            ids[offsets[:-1]], inner[offsets[:-1]] = bos_id, False
        ids[inner] = texts.values
        return Ragged(ids, offsets)

    def _tokenize_one_by_one(
        self, chunk: Chunk
    ) -> tuple[Ragged, NumpyArray | None, Sequence[int], RecordCounts]:
        """With each document's record. A conversation that does not fit in a row is left out and counted."""
        texts = [text for record in chunk.records for text in _plain_texts(record)]
        encoded = self._engine.encode(texts, chunk.seed) if texts else None
        parts = iter(np.split(encoded.values, encoded.offsets[1:-1]) if encoded is not None else ())
        kept: list[tuple[NumpyArray, NumpyArray]] = [(np.zeros(0, self._dtype), np.zeros(0, np.bool_))]
        refused: dict[int, str] = {}
        overlong, owners = 0, []
        plain = self._plain_chats.encode(chunk.records, chunk.seed) if self._plain_chats else {}
        for index, record in enumerate(chunk.records):
            result = plain.get(index) or self._tokenize_record(
                record, [next(parts) for _ in _plain_texts(record)]
            )
            is_conversation = isinstance(record, dict) and ("messages" in record or "prompt" in record)
            if isinstance(result, str):
                refused[index] = result
            elif is_conversation and any(len(ids) > self._config.max_length for ids, _ in result):
                overlong += 1
            else:
                kept += result
                owners += [index] * len(result)
        ids, targets = (np.concatenate(arrays) for arrays in zip(*kept, strict=True))
        documents = Ragged.of(self._narrow(ids), np.array([len(ids) for ids, _ in kept[1:]], np.int64))
        counts = chunk.count_bad(refused, self._config.cache_dir) + RecordCounts(
            counts={"overlong_conversations": overlong}
        )
        return documents, targets if self._has_responses or not targets.all() else None, owners, counts

    def _tokenize_record(
        self, record: Any, parts: list[NumpyArray]
    ) -> list[tuple[NumpyArray, NumpyArray]] | str:
        """Its ids and which of them get labels, or why it is bad. `parts` are the ids of its plain texts."""
        vocabulary = self._vocabulary
        match record:
            case {"messages": _} if self._chat is None:
                return "it is a conversation, and the job sets no messages_column"
            case {"messages": _} if self._chat:
                return self._chat.encode(record)
            case {"ids": stored}:
                ids = np.frombuffer(stored, "<u4")
                return [(ids, np.frombuffer(record.get("targets", b"\1" * len(ids)), np.bool_))]
        bos = [] if vocabulary.bos_id is None else [vocabulary.bos_id]
        eos = [vocabulary.eos_id]
        if not parts:  # Text with special tokens may have these two already.
            parts = [np.array(vocabulary.encode_marked(text), np.uint32) for text in texts_of(record)]
            bos = [] if parts[0][:1].tolist() == bos else bos
            eos = [] if texts_of(record)[-1].rstrip().endswith(vocabulary.decode(eos)) else eos
        ids = np.concatenate([np.array(bos, np.uint32), *parts, np.array(eos, np.uint32)])
        return [(ids, np.arange(len(ids)) >= (len(bos) + len(parts[0]) if len(parts) == 2 else 0))]

    def _narrow(self, ids: NumpyArray) -> NumpyArray:
        """With no tokenizer set, a file's ids may be any."""
        if (largest := ids.max(initial=0)) < self._vocabulary.size:
            return ids.astype(self._dtype)
        if self._config.tokenizer:
            raise InputError(
                f"the data holds the id {largest:,}, and the tokenizer {self._vocabulary.name} has only "
                f"{self._vocabulary.size:,}. Set `tokenizer` to the one that made it."
            )
        return ids


def check_pin(vocabulary: Vocabulary, chunk: Chunk) -> None:
    if chunk.pin and not fits_pin(vocabulary.digest, chunk.pin):
        raise InputError(
            f"the tokenizer {vocabulary.name} is not the one that this run started with; "
            "give every machine the same files"
        )


def _plain_texts(record: Any) -> list[str]:
    """Those that the engine encodes, many at a time."""
    is_plain = isinstance(record, str) or record.keys() == {"prompt", "completion"}
    return texts_of(record) if is_plain else []
