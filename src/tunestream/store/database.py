"""study.db: its tables, its format version, and the rows as Python objects."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tunestream import wording
from tunestream.errors import InputError, TunestreamError
from tunestream.search.history import State
from tunestream.store.disk import DiskFullError

FORMAT = 2
_APPLICATION_ID = int.from_bytes(b"tune")
_TABLES = f"""
BEGIN;
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT};
CREATE TABLE facts (key TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID;
CREATE TABLE trials (number INTEGER PRIMARY KEY, params TEXT NOT NULL);
CREATE TABLE running (trial INTEGER PRIMARY KEY, start INTEGER, stop INTEGER, counters TEXT NOT NULL);
CREATE TABLE checkpoints (trial INTEGER PRIMARY KEY, step INTEGER, size INTEGER, digest TEXT);
CREATE TABLE segments (
    position INTEGER PRIMARY KEY, trial INTEGER, start INTEGER, stop INTEGER, state TEXT, value REAL,
    cost INTEGER, seconds REAL, loop_seconds REAL, ended REAL, cause TEXT, records TEXT NOT NULL
);
COMMIT;
"""
_JSON_COLUMNS = {"facts": "value", "trials": "params", "running": "counters", "segments": "records"}

COUNTERS = ("tokens", "train_seconds", "wait_seconds", "eval_seconds")
"""The records that add up over segments."""


@dataclass(frozen=True)
class SegmentResult:
    """A segment that has ended."""

    trial: int
    start: int
    stop: int
    """The steps done when it ended, which is short of the plan if it diverged, failed or ran out of time."""
    state: State
    """Its trial's state afterwards."""
    value: float | None
    cost: int
    """The steps charged to the budget."""
    seconds: float
    loop_seconds: float
    """The part of `seconds` spent inside the loop over `trial.steps()`."""
    ended: float
    """The study's `seconds` when it ended."""
    cause: str | None = None
    """Why it failed, diverged or finished early; for an exception, the traceback."""
    records: dict[str, Any] = field(default_factory=dict)


def counters_in(records: dict[str, Any]) -> dict[str, float]:
    return {name: records[name] for name in COUNTERS if isinstance(records.get(name), int | float)}


def scalars(records: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in records.items() if not isinstance(value, list | dict)}


def refuse_newer(version: object, place: Path) -> None:
    if isinstance(version, int) and version > FORMAT:
        raise InputError(
            f"{place} has format {version}, from a newer tunestream; this one reads format {FORMAT}.\n"
            "Upgrade tunestream to open it."
        )


class Database:
    """In memory where `path` is None.

    It keeps SQLite's rollback journal, since a write-ahead log doesn't work on network file systems.
    """

    def __init__(self, path: Path | None, *, create: bool = False) -> None:
        self.path = path
        address = f"{path.absolute().as_uri()}?mode={'rwc' if create else 'rw'}" if path else ":memory:"
        with self._plain_errors():
            # Another thread writes the result of a study whose own thread hangs.
            self._connection = sqlite3.connect(
                address, uri=True, timeout=60, isolation_level=None, check_same_thread=False
            )
        try:
            self._check_format(create)
        except BaseException:
            self.close()
            raise

    def _check_format(self, create: bool) -> None:
        # The first read undoes what a killed writer left half done, and its lock keeps a live one out.
        with self.transaction():
            [(application, version, tables)] = self.execute(
                "SELECT *, (SELECT count(*) FROM sqlite_master) "
                "FROM pragma_application_id, pragma_user_version"
            )
            if self.path and tables:
                if application != _APPLICATION_ID:
                    raise InputError(f"{self.path} is another program's database. Choose another folder.")
                refuse_newer(version, self.path)
                self._check_integrity(self.path)
            elif self.path and (self.path.parent / "result.json").exists():
                raise self._damaged("it is empty")
        if not tables:
            if not create:  # Its study was killed while it made the file, or is making it now.
                self._connection.close()
                self._connection = sqlite3.connect(":memory:", isolation_level=None)
            with self._plain_errors():
                self._connection.executescript(_TABLES)

    def _check_integrity(self, path: Path) -> None:
        """SQLite reads the lost end of a last page as zeros, and its own check doesn't look inside values."""
        [(expected, journal)] = self.execute(
            "SELECT page_count * page_size, journal_mode "
            "FROM pragma_page_count, pragma_page_size, pragma_journal_mode"
        )
        if (size := path.stat().st_size) < expected and journal != "wal":  # A log may hold the last pages.
            raise self._damaged(f"it is cut off after {size:,} of its {expected:,} bytes")
        if (found := self.execute("PRAGMA integrity_check(1)")[0][0]) != "ok":
            raise self._damaged(found.splitlines()[-1])
        for table, column in _JSON_COLUMNS.items():
            # SQLite's test is quick, but refuses the NaN that Python writes.
            doubtful = f"SELECT CAST({column} AS BLOB) FROM {table} WHERE NOT json_valid({column})"
            try:
                for (text,) in self.execute(doubtful):
                    json.loads(text)
            except (ValueError, TypeError):
                raise self._damaged(f"one of its {table} is unreadable") from None

    def _damaged(self, cause: object) -> InputError:
        folder = self.path.parent if self.path else Path()
        kept = [name for name in ("result.json", "report.html", "best") if (folder / name).exists()]
        return InputError(
            f"{self.path} is damaged, or is no study: {cause}. It was left as it is.\n"
            "Restore it from a copy, or start again with another folder for out."
            + f" What the study had found is still in {wording.listed(kept)}."
            * bool(kept)
        )

    @contextmanager
    def _plain_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            kind = getattr(error, "sqlite_errorname", "")
            if kind.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
                raise self._damaged(error) from error
            # An exhausted quota, or a disk with no room for the journal, is not reported as full.
            if kind.startswith(("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_CANTOPEN", "SQLITE_READONLY")):
                raise DiskFullError(
                    f"Cannot write {self.path}: {error}. The disk may be full or read-only.\n"
                    "Make room, then run the same command: the study goes on where it stopped."
                ) from error
            raise TunestreamError(f"Cannot use {self.path}: {error}.") from error

    def execute(self, statement: str, *values: Any) -> list[Any]:
        with self._plain_errors():
            return self._connection.execute(statement, values).fetchall()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """All of the changes inside count, or none. A reader sees one moment of the study."""
        if self._connection.in_transaction:
            yield
            return
        try:
            self.execute("BEGIN")
            yield
            self.execute("COMMIT")
        except BaseException:
            self._connection.rollback()
            raise

    @property
    def format(self) -> int:
        return int(self.execute("PRAGMA user_version")[0][0])

    def copy_in_memory(self) -> "Database":
        copy = Database(None)
        self._connection.backup(copy._connection)
        return copy

    def put(self, key: str, value: Any) -> None:
        self.execute("REPLACE INTO facts VALUES (?, ?)", key, json.dumps(value))

    def get(self, key: str) -> Any:
        rows = self.execute("SELECT value FROM facts WHERE key = ?", key)
        return json.loads(rows[0][0]) if rows else None

    def trials(self) -> list[dict[str, Any]]:
        """The parameters of each trial, as JSON data, by number."""
        return [json.loads(params) for (params,) in self.execute("SELECT params FROM trials ORDER BY number")]

    def rewrite_trials(self, trials: list[dict[str, Any]]) -> None:
        for number, params in enumerate(trials):
            self.execute("UPDATE trials SET params = ? WHERE number = ?", json.dumps(params), number)

    def running(self) -> list[tuple[int, int, int, dict[str, float]]]:
        """The segments that have started and not ended: trial, start, stop, and counters so far."""
        return [
            (*row[:3], json.loads(row[3])) for row in self.execute("SELECT * FROM running ORDER BY trial")
        ]

    def segments(self, trial: int | None = None) -> list[SegmentResult]:
        """In the order that they ended."""
        rows = self.execute(
            "SELECT * FROM segments WHERE trial = coalesce(?, trial) ORDER BY position", trial
        )
        return [SegmentResult(*row[1:-1], records=json.loads(row[-1])) for row in rows]  # type: ignore[misc]

    def start(self, trial: int, params: dict[str, Any], start: int, stop: int) -> None:
        self.execute("INSERT OR IGNORE INTO trials VALUES (?, ?)", trial, json.dumps(params))
        self.execute("INSERT INTO running VALUES (?, ?, ?, '{}')", trial, start, stop)

    def count(self, trial: int, counters: dict[str, float]) -> None:
        self.execute("UPDATE running SET counters = ? WHERE trial = ?", json.dumps(counters), trial)

    def end(self, segment: SegmentResult) -> None:
        *values, cause, records = vars(segment).values()
        text = cause and cause.encode(errors="backslashreplace").decode()
        self.execute("DELETE FROM running WHERE trial = ?", segment.trial)
        self.execute(f"INSERT INTO segments VALUES (NULL{', ?' * 11})", *values, text, json.dumps(records))

    def is_empty(self) -> bool:
        return not self.execute("SELECT 1 FROM trials LIMIT 1")

    def clear(self, *tables: str) -> None:
        with self.transaction():
            for table in tables:
                self.execute(f"DELETE FROM {table}")

    def close(self) -> None:
        self._connection.close()
