"""JSON Lines, through the `text` builder."""

import re

import numpy as np
import pyarrow.compute as pc

from tunestream.data.reading import faults
from tunestream.data.reading.files import CHUNK_BYTES, File
from tunestream.data.reading.json_rows import STRING, rows_in_line
from tunestream.data.reading.limits import ROW_TOO_DEEP, ROW_TOO_LONG
from tunestream.data.reading.loaders import Tables, load_file, tables_of
from tunestream.data.reading.records import Kind, Part, by_line, records_of
from tunestream.data.reading.text import LONG_LINE, as_utf8_lines
from tunestream.data.rows import BadRow

JSON_LINES = "JSON Lines"


def open_json_lines(file: File, encoding: str) -> Part:
    def tables() -> Tables:
        lines, first = as_utf8_lines(file, encoding), 1
        for table in tables_of(load_file("text", lines, keep_linebreaks=True, chunksize=CHUNK_BYTES)):
            text = table["text"]
            check_end(file.name, text[-1].as_py())
            long = pc.equal(text, f"{LONG_LINE}\n")
            kinds = np.where(long.to_numpy(), Kind.BAD, Kind.JSON)
            yield records_of(np.arange(len(text)) + first, kinds, pc.if_else(long, ROW_TOO_LONG, text))
            first += len(text)

    return Part(JSON_LINES, file.size, tables, by_line(file.name))


def check_end(name: str, line: str) -> None:
    """A file is cut short if its last line has no end, and leaves a string or a bracket open."""
    if line.endswith("\n") or not line.lstrip().startswith(("{", "[", '"')):
        return
    if isinstance(row := rows_in_line(line)[-1], BadRow) and row.reason != ROW_TOO_DEEP:
        bare = re.sub(STRING, "", line)
        if '"' in bare or bare.count("{") + bare.count("[") > bare.count("}") + bare.count("]"):
            raise faults.cut_short(name, "it ends in the middle of a row")
