"""Running text, as passages that end where paragraphs do.

Stored holdouts name passages by their hashes, so the places of the cuts must never change.
"""

import codecs
import re
from collections.abc import Iterator
from functools import partial

from tunestream.data.reading.files import Chunks, DerivedFile, File
from tunestream.data.reading.records import Kind, Part, generated
from tunestream.data.reading.text import UTF8, WINDOWS, reading, undecodable

TEXT = "text"
_CLEANED_BYTES = 8 << 20
# From the best place to end a passage to the last resort, which is between two characters.
_BREAKS = [
    re.compile(pattern)
    for pattern in (
        rb"\n(?:[ \t\r]*+\n)++(?=.)|\r\r++(?=[^\n])",
        rb"\n(?=.)|\r(?=[^\n])",
        rb"[.!?](?= )|\xe3\x80\x82",
        rb"\S(?= )",
        rb"[^\r](?=[^\x80-\xbf])",
    )
]


def open_prose(file: File, encoding: str, passage_bytes: int) -> Part:
    def cleaned() -> Chunks:
        with reading(file, encoding, newline=None) as text:
            while chunk := text.read(passage_bytes):
                yield chunk.encode()

    def records() -> Iterator[tuple[int, Kind, bytes]]:
        # Cut after cleaning, the passages are those of the same text saved cleanly.
        as_stored = file.seekable and (file.size or 0) > _CLEANED_BYTES and encoding in (UTF8, WINDOWS)
        stored = file if as_stored else DerivedFile(file, cleaned, None)
        for number, (data, last) in enumerate(_passages(stored, max(passage_bytes, 16)), 1):
            try:
                text = data.decode(WINDOWS if as_stored and encoding == WINDOWS else "utf-8")
            except UnicodeError as error:
                raise undecodable(file.name, encoding, error) from None
            text = text.replace("\r\n", "\n").replace("\r", "\n")
            yield number, Kind.TEXT if last else Kind.PASSAGE, text.encode()

    return Part(TEXT, file.size, partial(generated, records, 64), lambda n: f"{file.name}, passage {n}")


def _passages(file: File, step: int) -> Iterator[tuple[bytes, bool]]:
    """Each starts at the first break after a multiple of `step`."""
    with file.open() as stream:
        passage = stream.read(step)
        if passage.startswith(codecs.BOM_UTF8):
            passage = passage[3:] + stream.read(3)
        while window := stream.read(step):
            found = next(filter(None, (pattern.search(window) for pattern in _BREAKS)), None)
            cut = found.end() if found else len(window) - len(window.lstrip(bytes(range(0x80, 0xC0))))
            passage += window[:cut]
            if cut < len(window) or len(window) == step:
                yield passage, False
                passage = window[cut:]
        yield passage, True
