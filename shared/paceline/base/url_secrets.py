"""Keeps the passwords and tokens in URLs out of everything that is stored, sent or shown.

A URL enters Paceline through `conceal`, and from then on goes by a name in which each secret reads HIDDEN.
Only the code that makes a request calls `reveal`. The secrets wait in an environment variable, like a job's
other secrets, so the processes that this one starts can reveal the same names.
"""

import json
import os
import posixpath
import re
import threading
from collections.abc import Mapping
from itertools import count

URL_SECRETS = "PACELINE_URL_SECRETS"

_URL = re.compile(r"""[a-z][a-z0-9+.-]*://(?:(?!::|,\s*[a-z0-9+]+://)[^\s"<>])+""", re.IGNORECASE)
_LOGIN = re.compile(r"^(https?://(?=[^/?]*@)|[^/]+://(?=[^/?@]*:[^/?]*@))[^/?]*@", re.IGNORECASE)
"""In other schemes, a name with no password is a user's or a container's."""
_PARAMETER = re.compile(r"(?<=[?&])(?:([^=&]*)=)?([^&]+)")
_SECRET_NAME = re.compile(r"token|key|sig|secret|pass|pwd|cred|auth|jwt|session|code|hmac", re.IGNORECASE)
_OPAQUE_VALUE = re.compile(r"(?!.*\.\w{2,7}$).{16,}")
"""Long, and no file's name."""
_PLACEHOLDER = re.compile(r"(?<=[/=?&])HIDDEN\d*(?=@|&|::|$)")
_lock = threading.Lock()


def conceal(location: str) -> str:
    """The name of a URL. Two that differ only in their secrets get different names."""
    with _lock:
        known = known_secrets()
        names = (_hide_links(location, f"HIDDEN{number or ''}") for number in count())
        name = next(name for name in names if name == location or known.get(name, location) == location)
        if name != location:
            add_secrets({name: location})
        return name


def reveal(name: str) -> str:
    """It stays concealed if this process was not given its secret."""
    if not is_concealed(name):
        return name
    known = known_secrets()
    if name in known:
        return known[name]
    if login := re.match(r"([^/]+://HIDDEN\d*@)[^/]*", name):  # A file in a folder that takes a login.
        folders = [each for each in known if f"{each}/".startswith(f"{login[0]}/")]
        if nearest := max(folders, key=lambda each: len(posixpath.commonpath([each, name])), default=None):
            return known[nearest].removesuffix(nearest.removeprefix(login[1])) + name.removeprefix(login[1])
    return name


def is_concealed(name: str) -> bool:
    return "HIDDEN" in name and "://" in name and _PLACEHOLDER.search(name) is not None


def redact(text: str) -> str:
    """For a message, which may quote a URL that never went through `conceal`."""
    return _URL.sub(lambda url: _hide(url[0], "HIDDEN"), text)


def conceal_all(text: str) -> str:
    """For a command line."""
    return _URL.sub(lambda url: conceal(url[0].rstrip("',]")) + url[0][len(url[0].rstrip("',]")) :], text)


def known_secrets() -> dict[str, str]:
    """Each URL by its name."""
    return dict(json.loads(os.environ.get(URL_SECRETS) or "{}"))


def add_secrets(urls: Mapping[str, str]) -> None:
    """Those that another process has concealed."""
    if urls:
        os.environ[URL_SECRETS] = json.dumps(known_secrets() | dict(urls))


def _hide_links(location: str, placeholder: str) -> str:
    """To fsspec, "::" chains file systems."""
    return "::".join(_hide(link, placeholder) for link in re.split(r"::(?=\w+://)", location))


def _hide(url: str, placeholder: str) -> str:
    def hide_value(parameter: re.Match[str]) -> str:
        name, value = parameter[1] or "", parameter[2]
        is_secret = (_SECRET_NAME.search(name) or _OPAQUE_VALUE.fullmatch(value)) and not _is_hidden(value)
        return parameter[0].removesuffix(value) + placeholder if is_secret else parameter[0]

    def hide_login(login: re.Match[str]) -> str:
        return login[0] if _is_hidden(login[0][len(login[1]) : -1]) else f"{login[1]}{placeholder}@"

    url = _LOGIN.sub(hide_login, url)
    if not url.lower().startswith(("http://", "https://")):  # Elsewhere, "?" belongs to a glob.
        return url
    address, mark, query = url.partition("?")
    return address + _PARAMETER.sub(hide_value, mark + query)


def _is_hidden(value: str) -> bool:
    """Or it is a message's example of a login."""
    return re.fullmatch(r"HIDDEN\d*|USER:PASSWORD", value) is not None
