"""The base model's log-odds for each preference pair, computed once a study."""

import sqlite3
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path

import xxhash

from tunestream.data.examples import Example


class ReferenceTable:
    """In memory and in a file. The file only saves work, so its faults are passed over."""

    def __init__(self, file: Path | None) -> None:
        self._file = file
        self._values: dict[bytes, float] = {}

    def __getitem__(self, example: Example) -> float:
        return self._values[_key(example)]

    def missing(self, examples: Sequence[Example]) -> list[Example]:
        unknown = {key: example for example in examples if (key := _key(example)) not in self._values}
        if unknown and self._file:
            with suppress(sqlite3.Error), closing(self._connect(self._file)) as db:
                for key in unknown:
                    self._values.update(db.execute("SELECT key, value FROM pairs WHERE key = ?", (key,)))
        return [example for key, example in unknown.items() if key not in self._values]

    def add(self, examples: Sequence[Example], values: Sequence[float]) -> None:
        rows = list(zip(map(_key, examples), values, strict=True))
        self._values.update(rows)
        if self._file:
            with suppress(sqlite3.Error), closing(self._connect(self._file)) as db, db:
                db.executemany("INSERT OR IGNORE INTO pairs VALUES (?, ?)", rows)

    @staticmethod
    def _connect(file: Path) -> sqlite3.Connection:
        db = sqlite3.connect(file)
        db.execute("CREATE TABLE IF NOT EXISTS pairs (key BLOB PRIMARY KEY, value REAL NOT NULL)")
        return db


def _key(example: Example) -> bytes:
    digest = xxhash.xxh3_128()
    for side in filter(None, (example.tokens, example.rejected)):
        digest.update(len(side).to_bytes(4) + side.ids.tobytes() + side.trained.tobytes())
    return digest.digest()
