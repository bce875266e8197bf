"""Reading a source whole, for tests of the reader."""

import json

from tunestream.config.source import parse_sources
from tunestream.data.blocks import BadRow
from tunestream.data.reading import open_reader

ROWS = [
    {"prompt": "Wann öffnet die Fähre?", "completion": "Früh, um fünf."},
    {"prompt": "Which locker?", "completion": "007"},
    {"prompt": "Was kostet „Spaß“?", "completion": "Zwölf € je Person"},
]


def reader_of(path, **settings):
    origin = {} if path is None else {"path": path}
    return open_reader(parse_sources([{**origin, **settings}])[0])


def rows_in(reader):
    return [row for block in reader.blocks() for row in block.rows()]


def read(path, **settings):
    return rows_in(reader_of(path, **settings))


def digests(path, **settings):
    return [block.digest for block in reader_of(path, **settings).blocks()]


def bad_rows(path, **settings):
    """Each bad row's reason by its place, without the folder."""
    return {
        block.locate(index).rpartition("/")[2]: row.reason
        for block in reader_of(path, **settings).blocks()
        for index, row in enumerate(block.rows())
        if isinstance(row, BadRow)
    }


def numbered(count, start=0):
    return [{"prompt": f"Question {n}?", "completion": f"Answer {n}."} for n in range(start, start + count)]


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path
