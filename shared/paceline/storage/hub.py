"""Dataset repositories on the Hugging Face Hub, as `hf://datasets/OWNER/NAME[@REVISION]/PATH`.

Listed files carry the commit that the revision pointed to, so that a run goes on reading the same bytes.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar
from urllib.parse import unquote

from paceline.base.errors import InputError
from paceline.storage.remote import RemoteFile, with_retries

_LOCATION = re.compile(r"hf://datasets/(?P<name>[^/@]+/[^/@]+)(@(?P<revision>[^/]+))?/?(?P<path>.*)")
_redirects: dict[str, str] = {}
"""Where the hub has redirected each file. It answers only about 3,000 such requests in five minutes."""

T = TypeVar("T")


@dataclass(frozen=True)
class Repository:
    name: str
    commit: str
    card: dict[str, Any]
    """The metadata at the top of its README, which may say what files make up each subset and split."""

    @classmethod
    def find(cls, name: str, revision: str | None = None) -> "Repository":
        from huggingface_hub import HfApi

        with _explain_errors(name):
            info = call_hub(lambda: HfApi().dataset_info(name, revision=revision, timeout=30), name)
        card: Any = info.card_data
        return cls(info.id, info.sha or revision or "main", card.to_dict() if card else {})

    def files(self, pattern: str) -> dict[str, int]:
        """The size of each file that matches a glob, or lies under a folder, by its path."""
        from fsspec.utils import glob_translate
        from huggingface_hub import HfApi
        from huggingface_hub.errors import EntryNotFoundError
        from huggingface_hub.hf_api import RepoFile

        folder = re.split(r"[*?\[]", pattern)[0].rpartition("/")[0]
        matches = re.compile(glob_translate(pattern or "**")).match
        where: dict[str, Any] = {"revision": self.commit, "repo_type": "dataset"}
        entries = partial(HfApi().list_repo_tree, self.name, folder or None, recursive=True, **where)
        with _explain_errors(self.name):
            try:
                tree = call_hub(lambda: list(entries()), self.name)
            except EntryNotFoundError:
                return {}
        return {
            entry.path: entry.size
            for entry in tree
            if isinstance(entry, RepoFile) and (matches(entry.path) or entry.path.startswith(f"{pattern}/"))
        }

    def location(self, path: str) -> str:
        return f"hf://datasets/{self.name}@{self.commit}/{path}"


def call_hub(call: Callable[[], T], name: str) -> T:
    """Call huggingface_hub, and retry while the hub is busy, after the pause that it asks for."""

    def attempt() -> T:
        try:
            return call()
        except Exception as error:
            from paceline.storage.http import raise_if_transient

            # For a file that it could not fetch, the library raises the error of its cache.
            if response := getattr(error, "response", None) or getattr(error.__cause__, "response", None):
                raise_if_transient(response.status_code, response.headers)
            raise

    return with_retries(attempt, f"{name} on the hub")


def is_hub_dataset(location: str) -> bool:
    return _LOCATION.fullmatch(location) is not None


def expand_hub(location: str) -> dict[str, int]:
    name, revision, pattern = _parse(location)
    repository = Repository.find(name, revision)
    return {repository.location(path): size for path, size in repository.files(pattern.rstrip("/")).items()}


def open_hub_file(location: str, size: int | None) -> RemoteFile:
    from huggingface_hub import get_token, hf_hub_url

    from paceline.storage.http import HttpFile

    def explain(status: int) -> str:
        return _gated_message(name) if status in (401, 403) else f"the hub has no file {location}"

    name, revision, path = _parse(location)
    url = hf_hub_url(name, path, repo_type="dataset", revision=revision)
    return HttpFile(location, size, url=url, token=get_token(), explain=explain, redirects=_redirects)


def _parse(location: str) -> tuple[str, str | None, str]:
    match = _LOCATION.fullmatch(location)
    assert match, location
    return match["name"], match["revision"] and unquote(match["revision"]), match["path"]


def _gated_message(name: str) -> str:
    return (
        f"the dataset {name} is gated or private. Accept its terms on its hub page, "
        "then set HF_TOKEN or run `hf auth login`"
    )


@contextmanager
def _explain_errors(name: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        raise InputError(_gated_message(name)) from None
    except errors.RevisionNotFoundError:
        raise InputError(f"the dataset {name} has no such revision; check `revision`") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise InputError(
            f"the hub has no dataset {name!r}. Check the id (OWNER/NAME); "
            "if it is private, set HF_TOKEN or run `hf auth login`"
        ) from None
    except Exception as error:  # The hub's HTTP library, and so its errors, differ from version to version.
        raise InputError(
            f"cannot list the dataset {name} on the hub ({error}); "
            "check the network, or download it and set path"
        ) from None
