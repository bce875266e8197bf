"""The base model's log-odds for each preference pair, computed once a study."""

import sqlite3
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path

import xxhash

from tunestream.text.examples import Example


class ReferenceTable:
    """In memory and in a file. The file only saves work, so its faults are passed over."""

    def __init__(self, file: Path | None, model: str, *, by_batch: bool) -> None:
        """`model` tells the base model from any other. With `by_batch`, a value holds in its batch alone."""
        self._file, self._model, self._by_batch = file, model.encode(), by_batch
        self._values: dict[bytes, float] = {}

    def __getitem__(self, batch: Sequence[Example]) -> list[float]:
        return [self._values[key] for key in self._keys(batch)]

    def fill(
        self, batch: Sequence[Example], compute: Callable[[list[Sequence[Example]]], list[float]]
    ) -> None:
        """`compute` takes the passes to make. Rounding must not depend on which trial met a pair first."""
        keys = self._keys(batch)
        if self._file and not self._values.keys() >= set(keys):
            with suppress(sqlite3.Error), closing(self._connect(self._file)) as db:
                for key in keys:
                    self._values.update(db.execute("SELECT key, value FROM pairs WHERE key = ?", (key,)))
        missing = {key: example for key, example in zip(keys, batch, strict=True) if key not in self._values}
        if not missing:
            return
        passes: list[Sequence[Example]] = [batch] if self._by_batch else [[each] for each in missing.values()]
        rows = list(zip(keys if self._by_batch else missing, compute(passes), strict=True))
        self._values.update(rows)
        if self._file:
            with suppress(sqlite3.Error), closing(self._connect(self._file)) as db, db:
                db.executemany("INSERT OR IGNORE INTO pairs VALUES (?, ?)", rows)

    def _keys(self, batch: Sequence[Example]) -> list[bytes]:
        keys = [_key(example) for example in batch]
        if self._by_batch:
            whole = xxhash.xxh3_128_digest(b"".join(keys))
            keys = [whole + index.to_bytes(4) for index in range(len(keys))]
        return [xxhash.xxh3_128_digest(self._model + key) for key in keys]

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
