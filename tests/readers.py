"""Reading a source whole, for tests of the reader."""

import json

from tunestream.config.source import parse_sources
from tunestream.data.rows import BadRow
from tunestream.data.shards import Reader

ROWS = [
    {"prompt": "Wann öffnet die Fähre?", "completion": "Früh, um fünf."},
    {"prompt": "Which locker?", "completion": "007"},
    {"prompt": "Was kostet „Spaß“?", "completion": "Zwölf € je Person"},
]


def reader_of(path, mode=None, **settings):
    origin = {} if path is None else {"path": path}
    return Reader(parse_sources([{**origin, **settings}])[0], mode=mode)


def placed_in(reader):
    return [placed for records in reader.in_order(100) for placed in reader.rows(records)]


def rows_in(reader):
    return [row for _, row in placed_in(reader)]


def shards_in(reader):
    for number in range(10**6):
        window = reader.windows.window(number)
        yield from (reader.windows.shard(number, shard) for shard in range(window.shards))
        if window.last:
            return


def rows_by_shard(reader):
    """The rows of all its shards, put back in file order."""
    placed = [each for shard in shards_in(reader) for each in reader.rows(shard.records())]
    return [row for _, row in sorted(placed, key=lambda each: each[0])]


def read(path, **settings):
    return rows_in(reader_of(path, **settings))


def places(reader):
    return [reader.locate(place) for place, _ in placed_in(reader)]


def bad_rows(path, **settings):
    """Each bad row's reason by its place, without the folder."""
    reader = reader_of(path, **settings)
    return {
        reader.locate(place).rpartition("/")[2]: row.reason
        for place, row in placed_in(reader)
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
