"""JSON Lines, as lines of text. Each is parsed only when its shard is tokenised."""

import re
from contextlib import closing
from itertools import islice

import numpy as np

from tunestream.data.reading import faults
from tunestream.data.reading.files import File
from tunestream.data.reading.json_rows import rows_in_line
from tunestream.data.reading.limits import ROW_TOO_DEEP, ROW_TOO_LONG
from tunestream.data.reading.loaders import BATCH_ROWS, Tables
from tunestream.data.reading.records import Kind, Part, by_line, records_of
from tunestream.data.reading.text import lines_of
from tunestream.data.rows import BadRow

JSON_LINES = "JSON Lines"


def open_json_lines(file: File, encoding: str) -> Part:
    def tables() -> Tables:
        with closing(lines_of(file, encoding, None)) as lines:
            first = 1
            while batch := list(islice(lines, BATCH_ROWS)):
                check_end(file.name, batch[-1] or "")
                kinds = [Kind.JSON if line else Kind.BAD for line in batch] if None in batch else Kind.JSON
                data = [line or ROW_TOO_LONG for line in batch]
                yield records_of(np.arange(first, first := first + len(batch)), kinds, data)

    return Part(JSON_LINES, file.size, tables, by_line(file.name))


def check_end(name: str, line: str) -> None:
    """A file is cut short if its last line has no end, and leaves a string or a bracket open."""
    if line.endswith("\n") or not line.lstrip().startswith(("{", "[", '"')):
        return
    if isinstance(row := rows_in_line(line)[-1], BadRow) and row.reason != ROW_TOO_DEEP:
        bare = re.sub(r'"(?:[^"\\]++|\\.)*+"', "", line)
        if '"' in bare or bare.count("{") + bare.count("[") > bare.count("}") + bare.count("]"):
            raise faults.cut_short(name, "it ends in the middle of a row")
