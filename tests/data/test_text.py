"""Tokenizing and packing."""

import json
import random

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from paceline.base.errors import InputError
from paceline.data.chunk import Chunk
from paceline.data.kinds import kind_of
from paceline.data.rows import Rows
from paceline.data.text.packing import lay_out
from paceline.data.text.tokenizer_engine import FastTokenizer, TokenizerEngine
from paceline.data.text.vocabulary import load_vocabulary
from tests.data.samples import documents, plain, settings

GPT2 = "openai-community/gpt2"
END, NO = 256, -100
A, B, C = b"abc"


def batch_of(records, **keys):
    kind = kind_of(settings(path="unused", shuffle=False, **keys))
    rows, counts = kind.encoder().encode(Chunk(records))
    return plain(kind.collate(Rows.unpack(rows.pack()))), counts.counts


def test_best_fit_splits_long_documents_and_no_label_crosses_an_edge():
    batch, _ = batch_of(["aaaaaa", "b", "ccc"], max_length=5)
    assert batch == {
        "input_ids": [[A, A, A, A, A], [A, END, B, END, END], [C, C, C, END, END]],
        "attention_mask": [[1, 1, 1, 1, 1], [1, 1, 1, 1, 0], [1, 1, 1, 1, 0]],
        "position_ids": [[0, 1, 2, 3, 4], [0, 1, 0, 1, 0], [0, 1, 2, 3, 0]],
        "labels": [[NO, A, A, A, A], [NO, END, NO, END, NO], [NO, C, C, END, NO]],
    }


def test_concat_runs_documents_together():
    batch, _ = batch_of(["aa", "bb"], max_length=4, packing="concat")
    assert batch["labels"] == [[A, A, END, B], [B, END, NO, NO]]
    assert batch["position_ids"] == [[0, 1, 2, 3]] * 2


def test_pad_gives_each_document_a_row_and_reports_what_it_cut():
    batch, counts = batch_of(["a", "bbbbbb"], max_length=4, packing="pad")
    assert batch["input_ids"] == [[A, END, END, END], [B, B, B, B]]
    assert batch["labels"] == [[A, END, NO, NO], [B, B, B, B]]
    assert counts == {"cut_documents": 1, "cut_tokens": 3}


@pytest.mark.parametrize("packing", ["best_fit", "concat"])
def test_packing_keeps_every_token_once_and_fills_its_rows(packing):
    rng = random.Random(0)
    lengths = np.array([int(rng.lognormvariate(5, 1)) + 1 for _ in range(1000)])
    layout = lay_out(lengths, packing, 512, seed=1)
    tokens = np.concatenate(
        [np.arange(n) + start for start, n in zip(layout.starts, layout.lengths, strict=True)]
    )
    filled = np.add.reduceat(layout.lengths, np.cumsum(layout.pieces_per_row) - layout.pieces_per_row)
    assert np.array_equal(np.sort(tokens), np.arange(lengths.sum()))
    assert filled.max() == 512
    assert filled.mean() > 0.995 * 512


def test_the_fast_engine_gives_the_ids_of_tokenizers_on_odd_text():
    vocabulary = load_vocabulary(GPT2)
    texts = [*documents(50), "a <|endoftext|> b", "", "\n\n  x", "ab" * 100_000, "many words " * 30_000]
    expected = list(map(vocabulary.encode, texts))
    for fast, name in [(True, "fastokens"), (False, "tokenizers")]:
        engine = TokenizerEngine(vocabulary, fast=fast)
        ids = engine.encode(texts)
        assert engine.name == name
        assert [ids[index : index + 1].values.tolist() for index in range(len(texts))] == expected
        assert vocabulary.eos_id not in ids.values


@pytest.mark.parametrize("marked", [False, True])
def test_texts_that_are_split_at_their_digits_beforehand_give_the_same_ids(marked):
    vocabulary, rng = load_vocabulary("HuggingFaceTB/SmolLM2-135M-Instruct"), random.Random(0)
    parts = [*"017 \n.a½Ⅷ٣三\U0001d7d8\U0001f600", "  ", "'s", "<|im_end|>"]
    texts = ["".join(rng.choices(parts, k=rng.randrange(9))) for _ in range(3000)]
    engine = TokenizerEngine(vocabulary, marked=marked)
    assert engine._fast.needs_split_digits and engine._agrees(texts)


def test_a_chunk_on_which_the_fast_engine_disagrees_goes_to_tokenizers(caplog):
    class Wrong:
        def encode_batch_flat(self, texts, split_special_tokens):
            return bytes(4 * len(texts)), np.arange(len(texts) + 1, dtype=np.uint64).tobytes()

    vocabulary = load_vocabulary(GPT2)
    engine = TokenizerEngine(vocabulary, fast=False)
    engine._fast = FastTokenizer(Wrong(), False)
    assert engine.encode(["two words"]).values.tolist() == vocabulary.encode("two words")
    assert "fastokens failed its check" in caplog.text


def test_a_marker_stays_text_where_the_model_itself_holds_it(tmp_path):
    pieces = [("?", 0.0), ("</s>", 0.0), *((char, -5.0) for char in "</s>a")]
    tokenizer = Tokenizer(models.Unigram(pieces, unk_id=0))
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    batch, _ = batch_of(["a</s>"], tokenizer=str(tmp_path), max_length=6)
    assert batch["input_ids"] == [[6, 2, 3, 4, 5, 1]]


def word_tokenizer(path, words, frame=None):
    tokenizer = Tokenizer(models.WordLevel({word: id_ for id_, word in enumerate(words)}, words[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.enable_truncation(2)
    tokenizer.enable_padding(length=9)
    if frame:
        tokenizer.post_processor = processors.TemplateProcessing(single=frame, special_tokens=[("<s>", 1)])
    tokenizer.save(str(path))
    return str(path)


def test_wide_ids_and_the_beginning_token_arrive_and_truncation_is_ignored(tmp_path):
    words = ["?", "<s>", "</s>", *(f"w{id_}" for id_ in range(3, 70_000))]
    path = word_tokenizer(tmp_path / "tokenizer.json", words, "<s> $A")
    batch, _ = batch_of(["w69999 w65536 w5"], tokenizer=path, max_length=6)
    assert batch["input_ids"] == [[1, 69999, 65536, 5, 2, 2]]
    assert batch["labels"] == [[NO, 69999, 65536, 5, 2, NO]]


def test_the_end_of_text_comes_from_the_tokenizers_settings(tmp_path):
    path = word_tokenizer(tmp_path / "tokenizer.json", ["?", "STOP", "FILL"])
    with pytest.raises(InputError, match="has no end-of-text token"):
        load_vocabulary(path)
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": {"content": "STOP"}, "pad_token": "FILL"}')
    vocabulary = load_vocabulary(str(tmp_path))
    assert (vocabulary.size, vocabulary.bos_id, vocabulary.eos_id, vocabulary.pad_id) == (3, None, 1, 2)


def test_an_encoder_refuses_a_chunk_that_was_pinned_to_another_vocabulary():
    with pytest.raises(InputError, match="not the one that this run started with"):
        kind_of(settings(path="unused")).encoder().encode(Chunk(["a"], pin="another"))


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "qwen3", "gemma", "mistral", "gpt_neox", "phi3"])
@pytest.mark.parametrize("name", ["bytes", GPT2])
def test_transformers_loads_a_saved_vocabulary_with_the_same_ids(tmp_path, name, model_type):
    from transformers import AutoTokenizer

    vocabulary, text = load_vocabulary(name), " Héllo , e\u0301 12345 道\n\n\tend\x00 "
    vocabulary.save(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    loaded = AutoTokenizer.from_pretrained(tmp_path)
    assert loaded(text)["input_ids"] == vocabulary.encode(text)
    assert (loaded.decode(vocabulary.encode(text)), loaded.eos_token_id) == (text, vocabulary.eos_id)


def test_the_generic_class_loads_a_saved_vocabulary_beside_a_model_that_insists_on_its_own(tmp_path):
    from transformers import PreTrainedTokenizerFast

    vocabulary, text = load_vocabulary(None), "e\u0301 12345"
    vocabulary.save(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen2"}))
    assert PreTrainedTokenizerFast.from_pretrained(tmp_path)(text)["input_ids"] == list(text.encode())


def test_bytes_are_their_own_ids():
    vocabulary, text = load_vocabulary(None), "".join(map(chr, range(700))) + "<|endoftext|>"
    assert vocabulary.encode(text) == list(text.encode())
    assert (vocabulary.size, vocabulary.eos_id, vocabulary.decode(text.encode())) == (257, END, text)
