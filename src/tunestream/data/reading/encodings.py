"""From bytes to text. All that is cut into blocks is UTF-8, with Windows-1252 for bytes that aren't."""

import codecs
import logging
import re
from contextlib import closing

from tunestream.data.reading import faults
from tunestream.data.reading.files import Chunks, File, StreamedFile
from tunestream.errors import InputError

log = logging.getLogger("tunestream")

UTF8, WINDOWS = "UTF-8", "Windows-1252"
_BOMS = {
    codecs.BOM_UTF32_LE: "UTF-32",
    codecs.BOM_UTF32_BE: "UTF-32",
    codecs.BOM_UTF16_LE: "UTF-16",
    codecs.BOM_UTF16_BE: "UTF-16",
    codecs.BOM_UTF8: UTF8,
}
# Python's cp1252 refuses five bytes that Windows passes through.
_WINDOWS_TABLE = "".join(bytes([byte]).decode("cp1252", "ignore") or chr(byte) for byte in range(256))


def _as_windows(data: bytes) -> str:
    return codecs.charmap_decode(data, "strict", _WINDOWS_TABLE)[0]


def _stray_bytes(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return _as_windows(error.object[error.start : error.end]), error.end


codecs.register_error("tunestream-windows", _stray_bytes)


def decode(data: bytes, encoding: str) -> str:
    if encoding == UTF8:
        return data.decode("utf-8", "tunestream-windows")
    # Line by line, since rows in UTF-8 get appended to old exports.
    return "".join(_decode_line(line) for line in data.splitlines(keepends=True))


def _decode_line(line: bytes) -> str:
    try:
        return line.decode()
    except UnicodeDecodeError:
        return _as_windows(line)


def is_binary(head: bytes) -> bool:
    return len(re.findall(rb"[\0-\x08\x0e-\x1a\x1c-\x1f]", head[:4096])) > 4 + len(head[:4096]) // 25


def detect_encoding(head: bytes, name: str) -> str:
    for mark, encoding in _BOMS.items():
        if head.startswith(mark):
            return encoding
    even, odd = head[:4096:2].count(0), head[1:4096:2].count(0)
    if max(even, odd) > 4 * min(even, odd) + len(head[:4096]) // 16 + 1:
        return "UTF-16-LE" if odd > even else "UTF-16-BE"
    if head.isascii() or is_binary(head):
        return UTF8
    text = codecs.getincrementaldecoder("utf-8")("replace").decode(head)
    invalid = text.count("\ufffd") - head.count("\ufffd".encode())
    valid = len(text) - len(text.encode("ascii", "ignore")) - invalid
    if invalid <= valid:
        return UTF8
    # Western languages have an accent here and there. Other scripts have whole words of high bytes.
    in_runs = sum(map(len, re.findall(rb"[\x80-\xff]{4,}", head)))
    return _guess(head, name) if in_runs >= 16 and 2 * in_runs > invalid else WINDOWS


def _guess(head: bytes, name: str) -> str:
    from charset_normalizer import from_bytes

    guess = from_bytes(head[: head.rfind(b"\n") + 1] or head).best()
    fix = "Save it as UTF-8, or name its encoding under the source: load: {encoding: NAME}"
    if guess is None:
        raise InputError(f"{name} is not text in any known encoding. {fix}")
    log.warning("%s is not UTF-8, and is read as %s. If that is wrong: %s", name, guess.encoding, fix)
    return guess.encoding


def transcoded(file: File, encoding: str, head: bytes) -> File:
    """`file` as UTF-8."""

    def chunks() -> Chunks:
        decoder = codecs.getincrementaldecoder(encoding)()
        try:
            with closing(file.chunks()) as stored:
                for chunk in stored:
                    yield decoder.decode(chunk).encode()
        except UnicodeError as error:
            raise faults.damaged(file.name, f"it is not all {encoding} ({error})") from None
        if decoder.getstate()[0]:
            raise faults.cut_short(file.name, "it ends inside a character")

    growth = len(head.decode(encoding, "replace").encode(errors="replace")) / max(len(head), 1)
    return StreamedFile(file, chunks, file.size and round(file.size * growth))
