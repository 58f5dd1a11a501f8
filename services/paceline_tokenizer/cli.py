"""The `paceline-tokenizer` command."""

import json
import re
import sys
from pathlib import Path
from typing import NoReturn

from paceline.base.errors import InputError
from paceline.base.terminal import echo, printable
from paceline.service.command import Overwrite, new_app, run_app
from paceline.service.options import ServeOptions

app = new_app("paceline-tokenizer", "Turns chunks of raw records into arrays.")


@app.command
def serve(job: Path, /, *, options: ServeOptions | None = None) -> None:
    """Join the job on PACELINE_REDIS_URL and encode for it. It reads only `seed` and `[data]`."""
    from paceline.config.load import load_data
    from paceline.service.service import Service, serve
    from paceline_tokenizer.service import TokenizerService

    async def main(service: Service) -> None:
        seed, config = load_data(job)
        await TokenizerService(service, config, seed).run()

    serve("tokenizer", options or ServeOptions(), job, main)


@app.command
def encode(text: str | None = None, /, *, tokenizer: str = "bytes") -> None:
    """Print a text's ids as a JSON array, with no special tokens.

    Args:
        text: By default, all of standard input.
        tokenizer: A hub id, a tokenizer.json, or "bytes".
    """
    from paceline.data.text.vocabulary import load_vocabulary

    vocabulary = load_vocabulary(tokenizer)
    try:
        text = (sys.stdin.buffer.read() if text is None else text.encode(errors="surrogateescape")).decode()
    except UnicodeDecodeError as error:
        raise InputError(f"the text is not UTF-8 ({error}); convert it with iconv") from None
    echo(json.dumps(vocabulary.encode(text)))


@app.command
def decode(*ids: str, tokenizer: str = "bytes") -> None:
    """Print the text of some ids.

    Args:
        ids: Numbers, or a JSON array of them. By default they are read from standard input.
        tokenizer: A hub id, a tokenizer.json, or "bytes".
    """
    from paceline.data.text.vocabulary import load_vocabulary

    vocabulary = load_vocabulary(tokenizer)
    words = re.findall(r"[^\s,\[\]]+", " ".join(ids) if ids else sys.stdin.read())
    for word in words:
        if not word.isdecimal() or int(word) >= vocabulary.size:
            raise InputError(
                f"{word!r} is not an id of {tokenizer}, whose ids are 0 to {vocabulary.size - 1}"
            )
    text = vocabulary.decode(map(int, words))
    sys.stdout.write(f"{printable(text) if sys.stdout.isatty() else text}\n")  # In a pipe it is data.


@app.command
def train(
    job: Path,
    /,
    *,
    out: Path = Path("tokenizer.json"),
    vocab_size: int = 8192,
    sample_mb: int = 200,
    overwrite: Overwrite = False,
) -> None:
    """Learn a byte-level BPE vocabulary from a job's training text.

    Args:
        job: The job file. Its own tokenizer plays no part, and need not exist yet.
        out: The tokenizer.json to write, or a folder for it.
        vocab_size: The number of ids, with the 256 bytes and the end of text.
        sample_mb: Learn from at most this many megabytes, drawn as training would draw them.
    """
    from paceline.config.load import load_data
    from paceline_tokenizer.training import train_vocabulary

    seed, config = load_data(job)
    path = out if out.suffix == ".json" else out / "tokenizer.json"
    size = train_vocabulary(config, seed, path, vocab_size, sample_mb * 1_000_000, overwrite=overwrite)
    echo(f'Wrote {size:,} ids to {path}. To use them, set tokenizer = "{path}" in [data].')


def main() -> NoReturn:
    run_app(app)
