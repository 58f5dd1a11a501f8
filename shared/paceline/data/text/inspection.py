"""What `paceline-loader inspect` says about text."""

from collections import Counter
from itertools import groupby
from operator import itemgetter

import numpy as np

from paceline.config.data import DataConfig
from paceline.data.chunk import Chunk
from paceline.data.rows import NumpyArray, NumpyBatch, Rows
from paceline.data.text.labels import text_classes
from paceline.data.text.token_cells import NO_LABEL
from paceline.data.text.tokenizer_engine import TokenizerEngine
from paceline.data.text.vocabulary import Vocabulary, load_vocabulary


class TextMeasurer:
    def __init__(self, config: DataConfig) -> None:
        self._config = config
        self._vocabulary = load_vocabulary(config.tokenizer)
        self._engine = TokenizerEngine(self._vocabulary, fast=config.tokenizer_engine == "auto")
        self._lengths: list[NumpyArray] = [np.zeros(0, np.int64)]
        self._tokens = self._rows = 0

    def add(self, chunk: Chunk, rows: Rows) -> None:
        runs = rows.ragged["runs"]
        pieces = np.delete(runs.values, runs.offsets[1:] - 1)
        if not all(isinstance(record, str) for record in chunk.records):  # A conversation is one piece.
            self._lengths.append(pieces)
        else:
            self._lengths.append(self._engine.encode(chunk.records, chunk.seed).lengths)
        self._tokens += int(pieces.sum())
        self._rows += len(rows)

    def facts(self) -> dict[str, str]:
        config, vocabulary, lengths = self._config, self._vocabulary, np.concatenate(self._lengths)
        facts = {"tokenizer": f"{vocabulary.name}, {vocabulary.size:,} ids, by {self._engine.name}"}
        if self._rows:
            least, median, high, most = np.percentile(lengths, [0, 50, 95, 100]).round().astype(int).tolist()
            fill = self._tokens / (self._rows * config.max_length)
            facts["lengths"] = f"{least:,} to {most:,} tokens; median {median:,}; 95% are at most {high:,}"
            facts["tokens"] = f"{self._tokens:,}"
            facts["fill"] = f"{fill:.1%} of rows of {config.max_length}, under {config.packing}"
        return facts


class FieldsMeasurer:
    def __init__(self, config: DataConfig) -> None:
        self._config, self._labels = config, Counter[int]()
        self._lengths: list[int] = []

    def add(self, chunk: Chunk, rows: Rows) -> None:
        self._labels.update(rows.dense["labels"].tolist() if "labels" in rows.dense else ())
        self._lengths += rows.ragged["ids"].lengths.tolist()

    def facts(self) -> dict[str, str]:
        facts = {"tokenizer": load_vocabulary(self._config.tokenizer).name}
        if lengths := sorted(self._lengths):
            facts["lengths"] = (
                f"{lengths[0]:,} to {lengths[-1]:,} tokens; median {lengths[len(lengths) // 2]:,}"
            )
        if names := text_classes(self._config):
            facts["classes"] = _shorten(
                ", ".join(f"{at} {name} ({self._labels[at]:,})" for at, name in enumerate(names)), 800
            )
        return facts


def describe_fields(config: DataConfig, batch: NumpyBatch) -> str:
    """Two answers are shown as two rows."""
    ids, mask = (batch[name].reshape(-1, batch[name].shape[-1]) for name in ("input_ids", "attention_mask"))
    labels = batch["labels"].reshape(ids.shape) if config.label is None else np.full_like(ids, NO_LABEL)
    lines = [describe_rows(config, {"input_ids": ids, "attention_mask": mask, "labels": labels})]
    lines += [f"labels  {batch['labels'].tolist()}"] * (config.label is not None)
    return "\n".join(
        [
            *lines,
            *(
                f"{name}  {batch[name].dtype} {list(batch[name].shape)}"
                for name in config.extra_columns or ()
            ),
        ]
    )


def describe_rows(config: DataConfig, batch: NumpyBatch) -> str:
    vocabulary = load_vocabulary(config.tokenizer)
    lines = ["(What has labels is in ⟦ ⟧, and each special token in « ».)"]
    for ids, mask, labels in zip(batch["input_ids"], batch["attention_mask"], batch["labels"], strict=True):
        tokens = zip(ids[mask == 1].tolist(), (labels[mask == 1] != NO_LABEL).tolist(), strict=True)
        text = ""
        for has_labels, run in groupby(tokens, itemgetter(1)):
            spelt = _spell(vocabulary, [token for token, _ in run])
            text += f"⟦{spelt}⟧" if has_labels else spelt
        lines.append(f"[{mask.sum()} tokens, {(labels != NO_LABEL).sum()} labels] {_shorten(text, 800)!r}")
    return "\n".join(lines)


def _spell(vocabulary: Vocabulary, ids: list[int]) -> str:
    texts: list[str] = []
    for is_special, run in groupby(ids, vocabulary.markers.__contains__):
        if is_special:
            texts += (f"«{vocabulary.markers[token]}»" for token in run)
        else:
            texts.append(_shorten(vocabulary.decode(run), 200))
    return "".join(texts)


def _shorten(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most * 2 // 3]} … {text[-most // 4 :]}"
