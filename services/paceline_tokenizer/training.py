"""Learns a byte-level BPE vocabulary, which can spell any text, from a job's data."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from paceline.base.errors import InputError
from paceline.config.data import DataConfig
from paceline.data.listing.list_files import list_files
from paceline.data.order.lanes import open_lanes
from paceline.data.text.cells import texts_of
from paceline.data.text.vocabulary import END_OF_TEXT
from paceline.storage.outputs import check_can_write, write_file

_SMALLEST = 257


def train_vocabulary(
    config: DataConfig, seed: int, path: Path, size: int, sample: int, *, overwrite: bool = False
) -> int:
    """Returns the number of ids, which is below `size` if the text has too few pairs to merge."""
    if config.kind != "text":
        raise InputError(
            f"a vocabulary is learnt from text, and this job's data is of the kind {config.kind}"
        )
    if size < _SMALLEST:
        raise InputError(f"--vocab-size should be at least {_SMALLEST}: every byte, and the end of text")
    check_can_write(str(path), overwrite=overwrite)
    texts = list(_sample_texts(config.model_copy(update={"tokenizer": None}), seed, sample))
    if not texts:
        raise InputError("the training data holds no text; check its files and min_length")
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=[END_OF_TEXT], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    write_file(str(path), tokenizer.to_str().encode(), overwrite=overwrite)
    return int(tokenizer.get_vocab_size())


def _sample_texts(config: DataConfig, seed: int, size: int) -> Iterator[str]:
    listing = list_files(config, "train")
    with closing(open_lanes(config, seed, listing)) as lanes:
        for chunk, _ in lanes.first_epoch():
            for text in (text for record in chunk.records for text in texts_of(record)):
                yield text
                if (size := size - len(text.encode())) <= 0:
                    return
