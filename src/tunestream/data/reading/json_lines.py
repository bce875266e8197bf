"""JSON Lines."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from tunestream.data.blocks import BadRow, Row
from tunestream.data.reading import faults
from tunestream.data.reading.encodings import decode
from tunestream.data.reading.json_rows import STRING, parse_row, run_together
from tunestream.data.reading.limits import ROW_BYTES, ROW_TOO_DEEP, ROW_TOO_LONG
from tunestream.data.reading.ranges import View, next_line

# Files that were joined keep their byte-order marks, and DOS ends one with Ctrl-Z.
_PADDING = " \t\r\n\ufeff\x1a\x1e\xa0"
REMARKS = ("//", "#", "```")


@dataclass(frozen=True)
class JsonLines:
    encoding: str
    newline: bytes

    def first_start(self, view: View, low: int, high: int) -> int | None:
        return next_line(view, self.newline, low, high)

    def parse(self, data: bytes, name: str, last: bool) -> Iterator[tuple[int, Row]]:
        lines = decode(data, self.encoding).split(self.newline.decode())
        for number, line in enumerate(lines):
            line = line.strip(_PADDING)
            if not line or line.startswith(REMARKS):
                continue
            row = BadRow(ROW_TOO_LONG) if len(line) > ROW_BYTES else parse_row(line.removesuffix(","))
            if last and number == len(lines) - 1 and _is_cut_short(row, line):
                raise faults.cut_short(name, "it ends in the middle of a row")
            if isinstance(row, BadRow) and len(line) <= ROW_BYTES and len(objects := run_together(line)) > 1:
                yield from ((number, parse_row(each)) for each in objects)
            else:
                yield number, row


def _is_cut_short(row: Row, line: str) -> bool:
    if not isinstance(row, BadRow) or row.reason in (ROW_TOO_DEEP, ROW_TOO_LONG) or line[0] not in '{["':
        return False
    bare = re.sub(STRING, "", line)
    return '"' in bare or bare.count("{") + bare.count("[") > bare.count("}") + bare.count("]")
