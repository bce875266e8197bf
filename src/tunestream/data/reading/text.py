"""From bytes to text."""

import io
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TextIO

import chardet

from tunestream.data.reading import faults
from tunestream.data.reading.files import CHUNK_BYTES, Chunks, DerivedFile, File
from tunestream.data.reading.limits import ENCODING_SAMPLE_BYTES, ROW_BYTES, SAMPLE_BYTES
from tunestream.errors import InputError

log = logging.getLogger("tunestream")

UTF8, WINDOWS = "utf-8-sig", "cp1252"
"""The first also reads a file that has no byte-order mark."""
LONG_LINE = "\x02a line past the limit\x03"
"""Stands in for such a line, so that no parser holds it."""

_UNICODE = ("ascii", "utf-8", UTF8, "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
# None of the Latin ones but Windows-1252: with Windows-1250 or -1254 here, short Western files are misread.
_LEGACY = (
    *(WINDOWS, "cp1251", "koi8-r", "koi8-u", "cp866", "iso8859-5", "cp1253", "cp1255", "cp1256", "cp874"),
    *("cp932", "euc-jp", "gb18030", "big5", "cp949"),
)
_FIX = "Save it as UTF-8, or name its encoding in the source's load.encoding, as in load: {encoding: cp1250}"
_UTF8_AS_WINDOWS = re.compile("Ã[¡-¿Ÿ]|â€[™œž“”¦]")


def encoding_of(file: File, stated: str | None) -> str | None:
    """None for a file that is no text."""
    if stated:
        return UTF8 if stated == "utf-8" else stated
    size = SAMPLE_BYTES if file.remote else ENCODING_SAMPLE_BYTES
    head = file.read(0, size + 1)
    found = chardet.detect(
        head.replace(b"\x1b", b" "),  # Many colour codes, as in a log, would pass for binary data.
        max_bytes=size,
        include_encodings=_UNICODE + _LEGACY,
        no_match_encoding=None,
        compat_names=False,
    )["encoding"]
    if found not in (None, *_UNICODE) and _is_partly_utf8(head, found):
        raise InputError(f"{file.name} is in two encodings, UTF-8 and another.{_first_stray(head)} {_FIX}")
    if found not in (None, WINDOWS, *_UNICODE):
        log.warning("%s is not UTF-8, and is read as %s. If that is wrong: %s", file.name, found, _FIX)
    return UTF8 if found in ("ascii", "utf-8") else found


def _first_stray(head: bytes) -> str:
    line = head.decode("utf-8", "replace").partition("\ufffd")[0].count("\n") + 1
    return f" Line {line} is the first that isn't UTF-8."


def _is_partly_utf8(head: bytes, found: str | None) -> bool:
    """One stray byte makes chardet rule UTF-8 out, and all the rest would then be garbled."""
    text = head.decode("utf-8", "replace")
    invalid = text.count("\ufffd")
    valid = len(text) - len(text.encode("ascii", "ignore")) - invalid
    if valid > 2 * invalid or text.startswith("\ufeff"):
        return True
    return found == WINDOWS and _UTF8_AS_WINDOWS.search(head.decode(WINDOWS, "replace")) is not None


def name_of(encoding: str | None) -> str:
    return re.sub("^CP(?=125)", "Windows-", str(encoding).upper().removesuffix("-SIG"))


def undecodable(name: str, encoding: str, error: UnicodeError) -> InputError:
    if isinstance(error, UnicodeDecodeError) and re.match("truncated|unexpected end", error.reason):
        return faults.cut_short(name, "it ends inside a character")
    near = ""
    if isinstance(error, UnicodeDecodeError):
        near = (
            f" near {error.object[max(error.start - 30, 0) : error.end + 10].decode(encoding, 'replace')!r}"
        )
    return InputError(f"{name} is not all {name_of(encoding)}: it doesn't decode{near}. {_FIX}")


@contextmanager
def reading(file: File, encoding: str) -> Iterator[TextIO]:
    """With line ends as they are stored."""
    try:
        with io.TextIOWrapper(file.open(), encoding, newline="") as text:
            yield text
    except UnicodeError as error:
        raise undecodable(file.name, encoding, error) from None


def as_utf8(file: File, encoding: str) -> File:
    def chunks() -> Chunks:
        with reading(file, encoding) as text:
            while chunk := text.read(CHUNK_BYTES):
                yield chunk.encode()

    return DerivedFile(file, chunks, file.size)


def as_utf8_lines(file: File, encoding: str, skip: int = 0, change: Callable[[str], str] = str) -> File:
    """Without its first `skip` lines. `change` gets whole lines."""

    def chunks() -> Chunks:
        with reading(file, encoding) as text:
            for _ in range(skip):
                text.readline(ROW_BYTES)
            while chunk := text.read(CHUNK_BYTES):
                rest = text.readline(ROW_BYTES)
                if len(rest) == ROW_BYTES:
                    while rest and rest[-1] not in "\r\n":
                        rest = text.readline(CHUNK_BYTES)
                    chunk, rest = chunk[: max(map(chunk.rfind, "\r\n")) + 1], f"{LONG_LINE}\n"
                yield change(chunk + rest).encode()

    return DerivedFile(file, chunks, file.size)
