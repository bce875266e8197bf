"""Running text, as passages that end where paragraphs do."""

import re
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass

from tunestream.data.blocks import Row
from tunestream.data.reading.encodings import UTF8, decode
from tunestream.data.reading.files import Chunks, File, StreamedFile
from tunestream.data.reading.limits import HELD_DOWNLOAD_BYTES
from tunestream.data.reading.pieces import Part
from tunestream.data.reading.ranges import View, open_ranges
from tunestream.data.shapes import Passage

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


@dataclass(frozen=True)
class Prose:
    encoding: str
    newline: bytes = b"\n"

    def first_start(self, view: View, low: int, high: int) -> int | None:
        data = view.read(low, high)
        found = next(filter(None, (pattern.search(data) for pattern in _BREAKS)), None)
        return low + (found.end() if found else 0)

    def parse(self, data: bytes, name: str, last: bool) -> Iterator[tuple[int, Row]]:
        text = _with_plain_line_ends(decode(data, self.encoding))
        yield 0, {"text": text if last else Passage(text)}


def open_prose(file: File, head: bytes, start: int, encoding: str, passage_bytes: int) -> Part:
    small = (file.size or 0) <= HELD_DOWNLOAD_BYTES
    if (b"\r" in head or encoding != UTF8) and (small or not file.seekable):
        # Cut after cleaning, so that the passages are those of the same text saved cleanly.
        stored, stored_as = file, encoding
        file, encoding = StreamedFile(file, lambda: _cleaned(stored, stored_as), file.size), UTF8
    return open_ranges(file, Prose(encoding), "text", start, max(passage_bytes, 16))


def _with_plain_line_ends(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _cleaned(file: File, encoding: str) -> Chunks:
    rest = b""
    with closing(file.chunks()) as chunks:
        for chunk in chunks:
            data = rest + chunk
            # Hold back what the next chunk may complete: a line, or failing that a character.
            end = data.rfind(b"\n") + 1 or len(data[:-1].rstrip(bytes(range(0x80, 0xC0)))[:-1].rstrip(b"\r"))
            rest = data[end:]
            yield _with_plain_line_ends(decode(data[:end], encoding)).encode()
    yield _with_plain_line_ends(decode(rest, encoding)).encode()
