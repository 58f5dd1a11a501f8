"""The small text files of a model or a tokenizer, from its folder or its hub repository."""

from pathlib import Path

from paceline.base.errors import InputError
from paceline.storage.hub import call_hub

_absent: set[tuple[str, str]] = set()
"""Files that the hub has said it lacks. Its cache forgets those where a mirror names no commit."""


def read_model_file(name: str, file: str) -> str:
    """A text file of a model's folder or hub repository. It is empty if there is none."""
    folder = Path(name).expanduser()
    return read_text(folder / file) if folder.is_dir() else read_from_hub(name, file)


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        return ""
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"cannot read {path} as text: {error}") from None


def read_from_hub(name: str, file: str, *, required: bool = False) -> str:
    """A cached copy wins, so that starting needs no network and a run's tokenizer does not move."""
    from huggingface_hub import errors, hf_hub_download, is_offline_mode, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(name, file)
        is_absent = (name, file) in _absent if cached is None else not isinstance(cached, str)
        if is_absent and not required:
            return ""
        path = cached if isinstance(cached, str) else call_hub(lambda: hf_hub_download(name, file), name)
        return read_text(Path(path))
    except errors.GatedRepoError:
        raise InputError(
            f"{name} is gated. Accept its terms on its hub page, then set HF_TOKEN or run `hf auth login`"
        ) from None
    except (OSError, errors.EntryNotFoundError, errors.HFValidationError) as error:
        if not required:
            if (response := getattr(error.__cause__, "response", None)) and response.status_code == 404:
                _absent.add((name, file))
            is_unanswered = not hasattr(error.__cause__, "response") and not is_offline_mode()
            if isinstance(error, errors.LocalEntryNotFoundError) and is_unanswered:
                raise InputError(
                    f"cannot ask the hub whether {name} has a {file}; check the network, or that it is a "
                    "model's id. If the hub's cache here has all of its files, set HF_HUB_OFFLINE=1."
                ) from None
            return ""
        raise InputError(
            f"cannot find the tokenizer {name!r}: it is not a file here, and the hub has no tokenizer.json "
            'under that id or cannot be reached. Set tokenizer to a hub id such as "gpt2", to a '
            'tokenizer.json, or to "bytes"'
        ) from None
