"""The log of one source's bad rows and remarks. Each row counts once, however often it is used."""

import logging
from bisect import insort
from collections import Counter
from collections.abc import Callable
from functools import cache

from tunestream.config.source import Source
from tunestream.data.encoded import Encoded
from tunestream.data.encoder import Encoder
from tunestream.data.rows import FILE_STRIDE
from tunestream.errors import InputError
from tunestream.urls import redact

logger = logging.getLogger("tunestream")

MAX_BAD_SHARE = 0.1
MIN_ROWS_TO_JUDGE = 100
MAX_ROWS_LOGGED = 20
_NEAR_BYTES = 64 << 20
"""In a large file a line's number is found by counting lines, which is fast this close to the start."""
_MAX_REMEMBERED = 1_000_000

Note = tuple[int, str]
"""A row's place, and the reason why it is bad or the kind of remark."""


class BadRowLog:
    def __init__(self, source: Source, locate: Callable[[int], str], encoder: Encoder) -> None:
        self._encoder = encoder
        self.skipped = 0
        self.remarks: Counter[str] = Counter()
        self._name, self._strict, self._path, self._locate = source.name, source.strict, source.path, locate
        self._counted: set[tuple[int, int]] = set()
        # A row may come both in a shard and in a pass in file order.
        self._rows = {"shards": 0, "in order": 0}
        self._noted: set[Note] = set()
        self._first_bad: Note | None = None
        self._to_log: list[Note] = []
        self._logged = self._skipped_reported = 0
        self._first_remark: dict[str, int] = {}
        self._remarks_reported: Counter[str] = Counter()
        self._details: dict[str, int] = {}

    @property
    def rows(self) -> int:
        return max(self._rows.values())

    def record(self, shard: tuple[int, int], encoded: Encoded) -> None:
        """A window of -1 stands for a pass in file order."""
        if shard not in self._counted:
            skipped, remarks = (
                [(int(encoded.places[row]), text) for row, text in notes]
                for notes in (encoded.skipped, encoded.remarks)
            )
            self.add(len(encoded.places), skipped, remarks, "in order" if shard[0] < 0 else "shards")
            self._counted.add(shard)

    def add(self, rows: int, skipped: list[Note], remarks: list[Note], way: str = "shards") -> None:
        if self._strict and skipped:
            raise InputError(
                f"{self._words(min(skipped))}\n"
                f"Fix the row, or take `strict` off {self._name} to skip bad rows."
            )
        skipped, remarks = (
            [note for note in notes if note not in self._noted] for notes in (skipped, remarks)
        )
        if len(self._noted) < _MAX_REMEMBERED:
            self._noted.update(skipped, remarks)
        self._rows[way] += rows
        self.skipped += len(skipped)
        for note in sorted(skipped)[:MAX_ROWS_LOGGED]:
            self._first_bad = min(note, self._first_bad or note)
            insort(self._to_log, note)
        del self._to_log[MAX_ROWS_LOGGED - self._logged :]
        for place, kind in remarks:
            if ":" in kind:
                if kind not in self._remarks_reported:
                    self._details[kind] = min(place, self._details.get(kind, place))
                continue
            self.remarks[kind] += 1
            self._first_remark[kind] = min(place, self._first_remark.get(kind, place))

    def looks_broken(self) -> bool:
        return self.rows >= MIN_ROWS_TO_JUDGE and self.skipped > MAX_BAD_SHARE * self.rows

    def broken(self) -> InputError:
        assert self._first_bad
        return InputError(
            f"{self._name}: {self.skipped:,} of the {self.rows:,} rows read are bad, which is over "
            f"{MAX_BAD_SHARE:.0%}. The first is {self._words(self._first_bad)}\n"
            "Fix the rows, check the source's templates, or drop such rows with `filter`."
        )

    def empty(self) -> InputError:
        causes = [self._remark(kind) for kind in self.remarks]
        if self._first_bad:
            causes.append(
                f"{self.skipped:,} of its {self.rows:,} rows are bad. "
                f"The first is {self._words(self._first_bad)}"
            )
        elif self.rows and not causes:
            causes.append(f"Its `filter` or `transform` leaves nothing of its {self.rows:,} rows.")
        summary = f"{self._name} is empty: it gives no example to train on."
        return InputError(
            "\n".join([summary, *causes, f"Fix {redact(self._path or 'the source')}, or leave it out."])
        )

    def log_bad_rows(self, near_only: bool = False) -> None:
        while self._to_log and not (near_only and self._to_log[0][0] % FILE_STRIDE >= _NEAR_BYTES):
            logger.warning(f"{self._words(self._to_log.pop(0))} The row is skipped.")
            self._logged += 1

    def report(self) -> None:
        """Log every warning that has not been logged yet."""
        self.log_bad_rows()
        if self.skipped > max(1, self._skipped_reported):
            logger.warning(f"{self._name}: skipped {self.skipped:,} bad rows of the {self.rows:,} read.")
        for kind in self.remarks - self._remarks_reported:
            logger.warning(self._remark(kind))
        details = dict(sorted(self._details.items(), key=lambda detail: detail[1]))
        for warning in self._encoder.describe_details(details, cache(self._locate)):
            logger.warning(warning)
        self._remarks_reported |= self.remarks + Counter(self._details.keys())
        self._skipped_reported, self._details = self.skipped, {}

    def _words(self, note: Note) -> str:
        return f"{self._locate(note[0])}: {note[1].rstrip('.')}."

    def _remark(self, kind: str) -> str:
        return self._encoder.describe_remark(kind, self.remarks[kind], self._locate(self._first_remark[kind]))
