"""JSON Lines, as lines of text. Each is parsed only when its shard is tokenised."""

import re
from contextlib import closing
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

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
                yield line_records(np.arange(first, first := first + len(batch)), batch)

    return Part(JSON_LINES, file.size, tables, by_line(file.name))


def line_records(places: Any, lines: list[str | None]) -> pa.Table:
    """None stands for a line that is too long."""
    if None not in lines:
        return records_of(places, Kind.JSON, lines)
    kinds = [Kind.BAD if line is None else Kind.JSON for line in lines]
    return records_of(places, kinds, [ROW_TOO_LONG if line is None else line for line in lines])


def check_end(name: str, line: str) -> None:
    """A file is cut short if its last line has no end, and leaves a string or a bracket open."""
    if line.endswith("\n") or not line.lstrip().startswith(("{", "[", '"')):
        return
    if isinstance(row := rows_in_line(line)[-1], BadRow) and row.reason != ROW_TOO_DEEP:
        bare = re.sub(r'"(?:[^"\\]++|\\.)*+"', "", line)
        if '"' in bare or bare.count("{") + bare.count("[") > bare.count("}") + bare.count("]"):
            raise faults.damaged(name, "it ends in the middle of a row")
