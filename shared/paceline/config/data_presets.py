"""Well-known text corpora by short name."""

from collections.abc import Mapping
from dataclasses import dataclass

from paceline.base.errors import suggest


@dataclass(frozen=True)
class Preset:
    repository: str | None
    """A dataset repository on the Hugging Face Hub; None for generated sentences."""
    files: Mapping[str, str]
    """A glob within the repository for each split."""
    max_length: int
    description: str
    size: str
    domain: str
    licence: str
    language: str = "English"
    text_column: str = "text"


def _splits(pattern: str, *splits: str) -> dict[str, str]:
    return {split: pattern.format(split) for split in splits}


# fmt: off
PRESETS = {
    "wikitext": Preset(
        "Salesforce/wikitext", _splits("wikitext-2-raw-v1/{}-*.parquet", "train", "validation", "test"), 512,
        "Good and featured Wikipedia articles, small", "13 MB", "encyclopedia", "CC BY-SA 3.0",
    ),
    "wikitext-103": Preset(
        "Salesforce/wikitext", _splits("wikitext-103-raw-v1/{}-*.parquet", "train", "validation", "test"),
        1024, "Good and featured Wikipedia articles", "550 MB", "encyclopedia", "CC BY-SA 3.0",
    ),
    "openwebtext": Preset(
        "Skylion007/openwebtext", {"train": "plain_text/train-*.parquet"}, 1024,
        "An open replica of GPT-2's training text", "40 GB", "web", "CC0 (the packaging only)",
    ),
    "slim-pajama": Preset(
        "DKYoon/SlimPajama-6B", _splits("data/{}-*.parquet", "train", "validation"), 2048,
        "A third party's sample of SlimPajama, whose original is gone", "24 GB", "mixed", "that of each part",
    ),
    "pile": Preset(
        "EleutherAI/the_pile_deduplicated", {"train": "data/train-*.parquet"}, 2048,
        "The deduplicated Pile; the original is withdrawn", "820 GB", "mixed", "that of each part",
    ),
    "pile-unc": Preset(
        "monology/pile-uncopyrighted", {"train": "train/*.jsonl.zst", "validation": "val.jsonl.zst"}, 2048,
        "The Pile less its copyrighted parts", "335 GB compressed", "mixed", "that of each part",
    ),
    "c4": Preset(
        "allenai/c4", _splits("en/c4-{}.*.json.gz", "train", "validation"), 512,
        "Cleaned Common Crawl, as T5 was trained on", "305 GB compressed", "web", "ODC-By",
    ),
    "bookcorpus": Preset(
        "lucadiliello/bookcorpusopen", {"train": "**/*.parquet"}, 1024,
        "A third party's copy of self-published books", "7 GB", "books", "doubtful",
    ),
    "oscar": Preset(
        "oscar-corpus/OSCAR-2301", {"train": "en_meta/*.jsonl.zst"}, 512,
        "Filtered Common Crawl; gated, so it needs your token (fineweb is open)", "3.4 TB", "web",
        "CC0 (the packaging only)", text_column="content",
    ),
    "wikipedia": Preset(
        "wikimedia/wikipedia", {"train": "20231101.en/train-*.parquet"}, 1024,
        "Wikipedia as of November 2023", "20 GB", "encyclopedia", "CC BY-SA 3.0, GFDL",
    ),
    "fineweb": Preset(
        "HuggingFaceFW/fineweb", {"train": "sample/10BT/*.parquet"}, 1024,
        "A 10-billion-token sample of filtered Common Crawl", "28 GB compressed", "web", "ODC-By",
    ),
    "dummy": Preset(
        None, _splits("{}", "train", "validation", "test"), 512,
        "Generated sentences, for trying a job out", "1 MB", "synthetic", "none needed",
    ),
}
# fmt: on

_OTHER_NAMES = {"wikitext2": "wikitext", "thepile": "pile", "pileuncopyrighted": "pile-unc"}


def preset_name(name: str) -> str:
    """The key in PRESETS for `name`, however it is spelt."""
    names = {key.replace("-", ""): key for key in PRESETS} | _OTHER_NAMES
    if (plain := names.get(name.lower().replace("_", "").replace("-", ""))) is None:
        raise ValueError(
            f"there is no preset {name!r}. {suggest(name, PRESETS)} For any other repository set `dataset`."
        )
    return plain
