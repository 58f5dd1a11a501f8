"""Works out how a file was saved. Its bytes decide wherever they can; otherwise its name does.

Text is decoded as `encoding` says, or as a byte-order mark says, or as UTF-8. Nothing is guessed.
"""

import codecs
import re
from dataclasses import replace

from paceline.base.errors import InputError, suggest
from paceline.data.formats.arrow import FILE_MAGIC
from paceline.data.formats.base import File, Query
from paceline.data.formats.dispatch import FILE_TYPES
from paceline.data.formats.spans import error_handler, read_head
from paceline.data.formats.token_ids import NPY_MAGIC
from paceline.storage.compression import SUFFIXES, detect_compression
from paceline.storage.urls import WITHIN

_JUDGED = 1 << 14
_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_BINARY: dict[str, bytes | tuple[()]] = {
    "parquet": b"PAR1\x15",
    "arrow": FILE_MAGIC,
    "ids": NPY_MAGIC,
    "xlsx": (),
    "webdataset": (),
}
"""Each with the bytes that show it, whatever the file's name."""
_ARCHIVES = {
    rb"PK\x03\x04": "a zip archive or a workbook; end its name in .zip or .xlsx",
    rb"(?s).{257}ustar[\0 ]": "a tar archive; unpack it, or name its members, as in a.tar::/*.csv",
}
_FOREIGN = {
    rb"\xd0\xcf\x11\xe0": "an old or a locked Excel workbook; save it as .xlsx or CSV",
    rb"%PDF-": "a PDF; extract its text",
    rb"version https://git-lfs": "a Git LFS pointer, not the data; run `git lfs pull`",
}
_CONTROL = re.compile("[\0-\x08\x0e-\x19\x1c-\x1e]")
_UNDECODED = re.compile("[\udc80-\udcff]")
_OTHER_ENCODING = 'Set the encoding that it was saved in, such as encoding = "cp1252" or "utf-16-le"'


def suffix_of(path: str) -> str:
    """What follows the name's last dot, once any compression's suffix is gone."""
    path = path.rpartition(WITHIN)[2]
    name = (path.partition("?")[0] if path.startswith("http") else path).rpartition("/")[2].lower()
    if name.endswith(SUFFIXES):
        name = name.rpartition(".")[0]
    return name.rpartition(".")[2] if "." in name else ""


def format_by_name(path: str) -> str | None:
    return FILE_TYPES.get(suffix_of(path))


def named_format(file_type: str) -> str:
    if (name := FILE_TYPES.get(file_type.lower().lstrip("."))) is None:
        raise InputError(f"there is no file_type {file_type!r}. {suggest(file_type, FILE_TYPES)}")
    return name


def detect(file: File, query: Query) -> File:
    """`file` with its compression, encoding, line ends and format."""
    file_type, head = query.source.file_type, read_head(file, query)
    named = named_format(file_type) if file_type else format_by_name(file.path)
    # An id may be spelt as gzip's first two bytes.
    if (named != "ids" or file.path.lower().endswith(SUFFIXES)) and (compression := detect_compression(head)):
        file = replace(file, compression=compression)
        head = read_head(file, query)
    if not head and not file.compression and (named in _BINARY or file.path.lower().endswith(SUFFIXES)):
        raise InputError(f"{file.path} is empty, so it was cut short; fetch it again")
    if not file_type:
        named = next((name for name, magic in _BINARY.items() if head.startswith(magic)), named)
    is_ours = named in _BINARY and (named != "webdataset" or query.config.kind == "image")
    for magic, what in (_FOREIGN if is_ours else _FOREIGN | _ARCHIVES).items():
        if re.match(magic, head):
            raise InputError(f"{file.path} is {what}")
    if named and is_ours:
        return replace(file, format=named)

    encoding = _encoding(head, query.source.encoding)
    text = _decode(file, head, encoding)
    _check_text(file, text, is_assumed=query.source.encoding is None)
    looks_like_json = re.match(r'\s*(\[\s*)?\{\s*"', text)
    form = named if named and named not in _BINARY else "json" if looks_like_json else "text"
    newline = "\r" if _ends_lines_with_cr(text[:_JUDGED]) else "\n"
    return replace(file, encoding=encoding, newline=newline, format=form)


def _encoding(head: bytes, named: str | None) -> str:
    """A byte-order mark that agrees with the named encoding is no part of the text."""
    for bom, encoding in _BOMS.items():
        if head.startswith(bom) and (named is None or bom.decode(named, "ignore") == "\ufeff"):
            return encoding
    return named or "utf-8"


def _decode(file: File, head: bytes, encoding: str) -> str:
    try:
        return codecs.getincrementaldecoder(encoding)(error_handler(encoding)).decode(head)
    except UnicodeError as error:
        raise InputError(f"{file.path} is not in {encoding} ({error}). {_OTHER_ENCODING}.") from None


def _check_text(file: File, text: str, *, is_assumed: bool) -> None:
    """Damage strikes a line here and there. Another encoding strikes every line that is not ASCII."""
    start = text[:_JUDGED]
    if file.path.lower().endswith(SUFFIXES) and not file.compression and _UNDECODED.search(start):
        raise InputError(f"{file.path} is damaged: it does not start as a compressed file does")
    if len(_CONTROL.findall(start)) > len(start) // 20 + 4:
        raise InputError(f"{file.path} is binary, or is not UTF-8. If it is text: {_OTHER_ENCODING.lower()}.")
    if not is_assumed or text.isascii() or not _UNDECODED.search(text):
        return
    lines = text.splitlines()
    damaged = [number for number, line in enumerate(lines, 1) if _UNDECODED.search(line)]
    sound = sum(not line.isascii() for line in lines) - len(damaged)
    if len(damaged) > sound and (len(damaged) > 2 or 50 * len(damaged) > len(lines) or damaged == [1]):
        raise InputError(
            f"{file.path} is not UTF-8, from line {damaged[0]} on. {_OTHER_ENCODING}. "
            'If those lines are only damaged, encoding = "utf-8" makes them bad records.'
        )


def _ends_lines_with_cr(text: str) -> bool:
    """As old Mac software does, which still writes "\\n" for a line break inside a cell."""
    first_line, newline, _ = text[:-1].partition("\n")
    return "\r" in first_line and "\r\n" not in text and (not newline or text.count("\r") > 1)
