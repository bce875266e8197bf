"""The log of one source's bad rows and remarks. Each row counts once, however often it is used."""

import logging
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
        self._source, self._locate, self._encoder = source, locate, encoder
        self.skipped, self.remarks = 0, Counter[str]()
        self._counted: set[tuple[int, int]] = set()
        # A row may come both in a shard and in a pass in file order.
        self._rows, self._noted = [0, 0], set[Note]()
        self._first_bad: list[Note] = []
        self._first_remarks: dict[str, int] = {}
        self._logged, self._reported = set[Note](), Counter[str]()

    @property
    def rows(self) -> int:
        return max(self._rows)

    def record(self, shard: tuple[int, int], encoded: Encoded) -> None:
        """A window of -1 stands for a pass in file order."""
        if shard not in self._counted:
            skipped = [(int(encoded.places[row]), reason) for row, reason in encoded.skipped]
            remarks = [(int(encoded.places[row]), kind) for row, kind in encoded.remarks]
            self.add(len(encoded.places), skipped, remarks, in_order=shard[0] < 0)
            self._counted.add(shard)

    def add(self, rows: int, skipped: list[Note], remarks: list[Note], in_order: bool = False) -> None:
        if self._source.strict and skipped:
            fix = f"Fix the row, or give {self._source.name} `strict: false` to skip bad rows."
            raise InputError(f"{self._words(min(skipped))}\n{fix}")
        new = set(skipped) - self._noted
        self._rows[in_order] += rows
        self.skipped += len(new)
        self._first_bad = sorted(new.union(self._first_bad))[:MAX_ROWS_LOGGED]
        self.remarks.update(note[1] for note in remarks if note not in self._noted and ":" not in note[1])
        for place, kind in remarks:
            self._first_remarks[kind] = min(place, self._first_remarks.get(kind, place))
        if len(self._noted) < _MAX_REMEMBERED:
            self._noted.update(skipped, remarks)

    def looks_broken(self) -> bool:
        return self.rows >= MIN_ROWS_TO_JUDGE and self.skipped > MAX_BAD_SHARE * self.rows

    def broken(self) -> InputError:
        return InputError(
            f"{self._source.name}: over {MAX_BAD_SHARE:.0%} of its rows are bad. {self._tally()}\n"
            "Fix the rows, check the source's templates, or drop such rows with `filter`."
        )

    def empty(self) -> InputError:
        causes = [*map(self._remark, self.remarks), *([self._tally()] if self.skipped else [])]
        if self.rows and not causes:
            causes = [f"Its `filter` or `transform` leaves nothing of its {self.rows:,} rows."]
        summary = f"{self._source.name} is empty: it gives no example to train on."
        fix = f"Fix {redact(self._source.path or 'the source')}, or leave it out."
        return InputError("\n".join([summary, *causes, fix]))

    def log_bad_rows(self, near_only: bool = False) -> None:
        for note in self._first_bad:
            is_far = near_only and note[0] % FILE_STRIDE >= _NEAR_BYTES
            if note not in self._logged and len(self._logged) < MAX_ROWS_LOGGED and not is_far:
                self._logged.add(note)
                logger.warning(f"{self._words(note)} The row is skipped.")

    def report(self) -> None:
        """Log every warning that has not been logged yet."""
        self.log_bad_rows()
        if self.skipped > max(1, self._reported[""]):
            logger.warning(
                f"{self._source.name}: skipped {self.skipped:,} bad rows of the {self.rows:,} read."
            )
        firsts = sorted(self._first_remarks.items(), key=lambda first: first[1])
        details = {kind: place for kind, place in firsts if ":" in kind and kind not in self._reported}
        grown = map(self._remark, self.remarks - self._reported)
        for warning in (*grown, *self._encoder.describe_details(details, cache(self._locate))):
            logger.warning(warning)
        self._reported |= self.remarks + Counter({"": self.skipped}) + Counter(details.keys())

    def _words(self, note: Note) -> str:
        return f"{self._locate(note[0])}: {note[1].rstrip('.')}."

    def _tally(self) -> str:
        first = self._words(self._first_bad[0])
        return f"{self.skipped:,} of the {self.rows:,} rows read are bad. The first is {first}"

    def _remark(self, kind: str) -> str:
        return self._encoder.describe_remark(
            kind, self.remarks[kind], self._locate(self._first_remarks[kind])
        )
