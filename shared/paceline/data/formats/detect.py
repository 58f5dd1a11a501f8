"""Works out how a file was saved. Its bytes decide wherever they can; otherwise its name does."""

import codecs
import logging
import re
from collections.abc import Iterator
from dataclasses import replace

from paceline.data.formats.base import File, Query
from paceline.data.formats.dispatch import FILE_TYPES
from paceline.data.formats.spans import read_text
from paceline.errors import InputError, suggest
from paceline.storage.compression import SUFFIXES, detect_compression
from paceline.storage.files import Sizes

log = logging.getLogger(__name__)

_HEAD = 1 << 14
_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_NOT_DATA = re.compile(r"(readme|licen[cs]e|copying|notice)(\.\w+)?$|_success$|\.", re.IGNORECASE)
_FOREIGN = {
    rb"PK\x03\x04": "a zip archive or a spreadsheet; unpack it, or save it as CSV",
    rb"(?s).{257}ustar[\0 ]": "a tar archive; unpack it",
    rb"%PDF-": "a PDF; extract its text",
    rb"version https://git-lfs": "a Git LFS pointer, not the data; run `git lfs pull`",
}


def suffix_of(path: str) -> str:
    """What follows the name's last dot, once any compression's suffix is gone."""
    name = (path.partition("?")[0] if path.startswith("http") else path).rpartition("/")[2].lower()
    if name.endswith(SUFFIXES):
        name = name.rpartition(".")[0]
    return name.rpartition(".")[2] if "." in name else ""


def data_files(found: Sizes, file_type: str | None) -> Sizes:
    """What a folder holds, less its READMEs and such, and less files that are named as something else."""
    files = [path for path in found if not _NOT_DATA.match(path.rpartition("/")[2])]
    wanted = {_named_type(file_type)} if file_type else set(FILE_TYPES.values())
    chosen = {
        path for path in files if not suffix_of(path).isalpha() or FILE_TYPES.get(suffix_of(path)) in wanted
    }
    if chosen and (others := [path for path in files if path not in chosen]):
        log.warning(
            "leaving out %d files of other types, such as %r; a glob includes them", len(others), others[0]
        )
    return {path: found[path] for path in files if path in chosen or not chosen}


def detect(file: File, query: Query) -> File:
    """`file` with its compression, encoding, line ends and format."""
    head = _head(read_text(file, query))
    if compression := detect_compression(head):
        file = replace(file, compression=compression)
        head = _head(read_text(file, query))
    named = (
        _named_type(query.source.file_type)
        if query.source.file_type
        else FILE_TYPES.get(suffix_of(file.path))
    )
    if not head and not compression and (named == "parquet" or file.path.lower().endswith(SUFFIXES)):
        raise InputError(f"{file.path} is empty, so it was cut short; fetch it again")
    if named == "parquet" or (head.startswith(b"PAR1\x15") and not query.source.file_type):
        return replace(file, format="parquet")
    encoding = _encoding(head, query.source.encoding)
    text = head.decode(encoding, errors="replace")
    _refuse_foreign(file, head, text)
    newline = "\r" if _ends_lines_with_cr(text) else "\n"
    looks_like_json = re.match(r'\s*(\[\s*)?\{\s*"', text)
    return replace(
        file, encoding=encoding, newline=newline, format=named or ("json" if looks_like_json else "text")
    )


def _named_type(file_type: str) -> str:
    if (name := FILE_TYPES.get(file_type.lower().lstrip("."))) is None:
        raise InputError(f"there is no file_type {file_type!r}. {suggest(file_type, FILE_TYPES)}")
    return name


def _head(pieces: Iterator[bytes]) -> bytes:
    head = b""
    for piece in pieces:
        head += piece[: _HEAD - len(head)]
        if len(head) == _HEAD:
            break
    return head


def _encoding(head: bytes, named: str | None) -> str:
    if marked := next((encoding for bom, encoding in _BOMS.items() if head.startswith(bom)), None):
        return marked
    if named:
        return named
    # UTF-16 with no mark shows by the zero that is the other half of each ASCII character.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) // 20 and max(even, odd) > 10 * min(even, odd):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


def _ends_lines_with_cr(text: str) -> bool:
    """As old Mac software does, which still writes "\\n" for a line break inside a cell."""
    first_line, newline, _ = text[:-1].partition("\n")
    return "\r" in first_line and "\r\n" not in text and (not newline or text.count("\r") > 1)


def _refuse_foreign(file: File, head: bytes, text: str) -> None:
    for magic, what in _FOREIGN.items():
        if re.match(magic, head):
            raise InputError(f"{file.path} is {what}")
    if file.path.lower().endswith(SUFFIXES) and not file.compression and "\ufffd" in text[:-1]:
        raise InputError(f"{file.path} is damaged: it does not start as a compressed file does")
    if "\0" in text and text.count("\0") + text.count("\ufffd") > len(text) // 10 + 4:
        raise InputError(f"{file.path} is binary, in no format that Paceline reads; check the path")
