"""From bytes to text."""

import codecs
import io
import logging
import re
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

import chardet

from tunestream.data.reading import faults
from tunestream.data.reading.files import CHUNK_BYTES, File
from tunestream.data.reading.limits import ENCODING_SAMPLE_BYTES, ROW_BYTES, SAMPLE_BYTES
from tunestream.errors import InputError

log = logging.getLogger("tunestream")

UTF8, WINDOWS = "utf-8-sig", "cp1252"
"""The first also reads a file that has no byte-order mark."""

_UNICODE = ("ascii", "utf-8", UTF8, "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
# Given all that it knows, chardet takes one short English file in six for a Baltic or Macintosh one.
_LEGACY = (
    *(WINDOWS, "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp874"),
    *("koi8-r", "koi8-u", "cp866", "iso8859-5", "cp932", "euc-jp", "gb18030", "big5", "cp949"),
)
_ASCII = bytes(range(128))
_FIX = "Save it as UTF-8, or name its encoding in the source's load.encoding, as in load: {encoding: cp1250}"
_UTF8_AS_WINDOWS = re.compile("Ã[¡-¿Ÿ]|â€[™œž“”¦]")


def encoding_of(file: File, stated: str | None) -> str | None:
    """None for a file that is no text."""
    if stated:
        return UTF8 if stated == "utf-8" else stated
    size = SAMPLE_BYTES if file.remote else ENCODING_SAMPLE_BYTES
    head = file.read(0, size + 1)
    with suppress(UnicodeError):  # The usual case, at a tenth of the cost.
        if "\0" not in codecs.utf_8_decode(head, "strict", len(head) <= size)[0]:
            return UTF8
    # chardet scores only the first 16 KB, which may well be English. And two signs show no language.
    lines = [head] if b"\0" in head else head.splitlines(keepends=True)
    sample = b"".join([*lines[:1], *(line for line in lines[1:] if not line.isascii())])
    is_telling = len(set(sample.translate(None, _ASCII)[:SAMPLE_BYTES])) > 2
    found = chardet.detect(
        sample,
        max_bytes=size,
        include_encodings=_UNICODE + (_LEGACY if is_telling else (WINDOWS,)),
        no_match_encoding=None,
        compat_names=False,
    )["encoding"]
    if found is not None and found not in _UNICODE:
        _refuse_partly_utf8(file.name, head, found)
    if found not in (None, WINDOWS, *_UNICODE):
        log.warning("%s is not UTF-8, and is read as %s. If that is wrong: %s", file.name, found, _FIX)
    return UTF8 if found in ("ascii", "utf-8") else found


def _refuse_partly_utf8(name: str, head: bytes, found: str) -> None:
    """One stray byte makes chardet rule UTF-8 out, and all the rest would then be garbled."""
    text = head.decode("utf-8", "replace")
    invalid = text.count("\ufffd")
    valid = len(text) - len(text.encode("ascii", "ignore")) - invalid
    is_garbled = found.startswith("cp125") and _UTF8_AS_WINDOWS.search(head.decode(WINDOWS, "replace"))
    if valid > 2 * invalid or text[0] == "\ufeff" or is_garbled:
        line = text.partition("\ufffd")[0].count("\n") + 1
        raise InputError(
            f"{name} is in two encodings, UTF-8 and another. Line {line} is the first that isn't UTF-8. "
            + _FIX
        )


def name_of(encoding: str | None) -> str:
    return re.sub("^CP(?=125)", "Windows-", str(encoding).upper().removesuffix("-SIG"))


def undecodable(name: str, encoding: str, error: UnicodeError) -> InputError:
    if re.search("truncated|unexpected end", str(error)):
        return faults.damaged(name, "it ends inside a character")
    near = ""
    if isinstance(error, UnicodeDecodeError):
        near = (
            f" near {error.object[max(error.start - 30, 0) : error.end + 10].decode(encoding, 'replace')!r}"
        )
    return InputError(f"{name} is not all {name_of(encoding)}: it doesn't decode{near}. {_FIX}")


@contextmanager
def reading(file: File, encoding: str, newline: str | None = "") -> Iterator[TextIO]:
    """By default with line ends as they are stored."""
    with file.open() as stream:
        try:
            yield io.TextIOWrapper(stream, encoding, newline=newline)
        except UnicodeError as error:
            raise undecodable(file.name, encoding, error) from None


def lines_of(file: File, encoding: str, newline: str | None) -> Generator[str | None, None, None]:
    """None stands for a line past the limit, which is never held whole."""
    with reading(file, encoding, newline) as text:
        while line := text.readline(ROW_BYTES):
            if len(line) < ROW_BYTES:
                yield line
                continue
            yield None
            while line and line[-1] not in "\r\n":
                line = text.readline(CHUNK_BYTES)


def chunks_of(file: File, encoding: str, newline: str | None = "", to: str = "utf-8") -> Iterator[bytes]:
    """Its text in the encoding `to`, without a byte-order mark."""
    with reading(file, encoding, newline) as text:
        while chunk := text.read(CHUNK_BYTES):
            yield chunk.encode(to)
