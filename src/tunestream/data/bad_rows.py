"""The log of one source's bad rows and remarks. Each block counts once, however often it is used."""

import logging
from bisect import insort
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from tunestream.config.source import Source, redact
from tunestream.data.blocks import Block
from tunestream.data.tokenising import describe_remark
from tunestream.errors import InputError

logger = logging.getLogger("tunestream")

MAX_BAD_SHARE = 0.1
MIN_ROWS_TO_JUDGE = 100
MAX_ROWS_LOGGED = 20
_NEAR_BLOCKS = 4096
"""A line number is found by counting lines, which is fast within this many blocks of a source's start."""


class BlockIssues(NamedTuple):
    """One block's bad rows and remarks. The lists hold (index in the block, reason or kind of remark)."""

    row_count: int
    skipped: list[tuple[int, str]]
    remarks: list[tuple[int, str]]


@dataclass(frozen=True, order=True)
class _Note:
    block_number: int
    row: int
    text: str
    block: Block = field(compare=False)

    def place(self) -> str:
        return self.block.locate(self.row)

    def __str__(self) -> str:
        return f"{self.place()}: {self.text.rstrip('.')}."


class BadRowLog:
    def __init__(self, source: Source) -> None:
        self.rows = self.skipped = 0
        self.remarks: Counter[str] = Counter()
        self._name, self._strict, self._path = source.name, source.strict, source.path
        self._counted = bytearray()
        self._first_bad: _Note | None = None
        self._to_log: list[_Note] = []
        self._logged = self._skipped_reported = 0
        self._first_remark: dict[str, _Note] = {}
        self._remarks_reported: Counter[str] = Counter()

    def record(self, number: int, issues: BlockIssues, block: Block | None) -> None:
        """`block` is needed only where there are bad rows or remarks."""
        if self._strict and issues.skipped and block is not None:
            note = _Note(number, *min(issues.skipped), block)
            raise InputError(f"{note}\nFix the row, or take `strict` off {self._name} to skip bad rows.")
        if number >= len(self._counted):
            self._counted += bytes(number + 1 - len(self._counted))
        if self._counted[number]:
            return
        self._counted[number] = True
        self.rows += issues.row_count
        if block is not None:
            self._record_notes(number, issues, block)

    def looks_broken(self) -> bool:
        return self.rows >= MIN_ROWS_TO_JUDGE and self.skipped > MAX_BAD_SHARE * self.rows

    def broken(self) -> InputError:
        return InputError(
            f"{self._name}: {self.skipped:,} of the {self.rows:,} rows read are bad, which is over "
            f"{MAX_BAD_SHARE:.0%}. The first is {self._first_bad}\n"
            "Fix the rows, check the source's templates, or drop such rows with `filter`."
        )

    def empty(self) -> InputError:
        causes = [self._remark(kind) for kind in self.remarks]
        if self._first_bad:
            causes.append(
                f"{self.skipped:,} of its {self.rows:,} rows are bad. The first is {self._first_bad}"
            )
        elif self.rows and not causes:
            causes.append(f"Its `filter` or `transform` leaves nothing of its {self.rows:,} rows.")
        summary = f"{self._name} is empty: it gives no example to train on."
        return InputError(
            "\n".join([summary, *causes, f"Fix {redact(self._path or 'the source')}, or leave it out."])
        )

    def log_bad_rows(self, near_only: bool = False) -> None:
        while self._to_log and not (near_only and self._to_log[0].block_number >= _NEAR_BLOCKS):
            logger.warning(f"{self._to_log.pop(0)} The row is skipped.")
            self._logged += 1

    def report(self) -> None:
        """Log every warning that has not been logged yet."""
        self.log_bad_rows()
        if self.skipped > max(1, self._skipped_reported):
            logger.warning(f"{self._name}: skipped {self.skipped:,} bad rows of the {self.rows:,} read.")
        for kind in self.remarks - self._remarks_reported:
            logger.warning(self._remark(kind))
        self._skipped_reported, self._remarks_reported = self.skipped, self.remarks.copy()

    def _record_notes(self, number: int, issues: BlockIssues, block: Block) -> None:
        self.skipped += len(issues.skipped)
        for row, reason in sorted(issues.skipped)[:MAX_ROWS_LOGGED]:
            note = _Note(number, row, reason, block)
            self._first_bad = min(note, self._first_bad or note)
            insort(self._to_log, note)
        del self._to_log[MAX_ROWS_LOGGED - self._logged :]
        for row, kind in issues.remarks:
            self.remarks[kind] += 1
            note = _Note(number, row, kind, block)
            self._first_remark[kind] = min(note, self._first_remark.get(kind, note))

    def _remark(self, kind: str) -> str:
        return describe_remark(kind, self.remarks[kind], self._first_remark[kind].place())
