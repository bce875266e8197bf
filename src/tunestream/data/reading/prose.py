"""Running text, as passages that end where paragraphs do.

Stored holdouts name passages by their hashes, so the places of the cuts must never change.
"""

import re
from collections.abc import Iterator
from functools import partial

from tunestream.data.reading.files import File
from tunestream.data.reading.records import Kind, Part, generated
from tunestream.data.reading.text import UTF8, WINDOWS, chunks_of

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
    def records() -> Iterator[tuple[int, Kind, bytes]]:
        # Cut after cleaning, the passages are those of the same text saved cleanly.
        as_stored = file.seekable and (file.size or 0) > _CLEANED_BYTES and encoding in (UTF8, WINDOWS)
        codec = WINDOWS if as_stored and encoding == WINDOWS else "utf-8"
        chunks = chunks_of(file, encoding, "" if as_stored else None, codec)
        for number, (kind, data) in enumerate(_passages(chunks, max(passage_bytes, 16)), 1):
            yield number, kind, data.decode(codec).replace("\r\n", "\n").replace("\r", "\n").encode()

    return Part(TEXT, file.size, partial(generated, records, 64), lambda n: f"{file.name}, passage {n}")


def _passages(chunks: Iterator[bytes], step: int) -> Iterator[tuple[Kind, bytes]]:
    """Each starts at the first break after a multiple of `step`."""
    held, start = b"", step
    while True:
        while len(held) < start + step and (chunk := next(chunks, b"")):
            held += chunk
        window = held[start : start + step]
        found = next(filter(None, (pattern.search(window) for pattern in _BREAKS)), None)
        cut = found.end() if found else len(window) - len(window.lstrip(bytes(range(0x80, 0xC0))))
        if cut == len(window) < step:
            break
        yield Kind.PASSAGE, held[: start + cut]
        held, start = held[start + cut :], len(window) - cut
    yield Kind.TEXT, held
