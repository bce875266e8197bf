"""The account of one source's bad rows and remarks. Each block counts once, however often it is used."""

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

MOST_BAD = 0.1
FEWEST_ROWS_TO_JUDGE = 100
ROWS_NAMED = 20
_NEAR_BLOCKS = 4096
"""A line number is found by counting lines, which takes no time this near a source's start."""


class Account(NamedTuple):
    """What became of one block's rows. The lists hold (index in the block, reason or kind of remark)."""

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
        self._to_name: list[_Note] = []
        self._named = self._skipped_told = 0
        self._first_remark: dict[str, _Note] = {}
        self._remarks_told: Counter[str] = Counter()

    def record(self, number: int, account: Account, block: Block | None) -> None:
        """`block` is needed only where there are bad rows or remarks."""
        if self._strict and account.skipped and block is not None:
            note = _Note(number, *min(account.skipped), block)
            raise InputError(f"{note}\nFix the row, or take `strict` off {self._name} to skip bad rows.")
        if number >= len(self._counted):
            self._counted += bytes(number + 1 - len(self._counted))
        if self._counted[number]:
            return
        self._counted[number] = True
        self.rows += account.row_count
        if block is not None:
            self._record_notes(number, account, block)

    def looks_broken(self) -> bool:
        return self.rows >= FEWEST_ROWS_TO_JUDGE and self.skipped > MOST_BAD * self.rows

    def broken(self) -> InputError:
        return InputError(
            f"{self._name}: {self.skipped:,} of the {self.rows:,} rows read are bad, which is over "
            f"{MOST_BAD:.0%}. The first is {self._first_bad}\n"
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
        head = f"{self._name} is empty: it gives no example to train on."
        return InputError(
            "\n".join([head, *causes, f"Fix {redact(self._path or 'the source')}, or leave it out."])
        )

    def name_bad_rows(self, near_only: bool = False) -> None:
        while self._to_name and not (near_only and self._to_name[0].block_number >= _NEAR_BLOCKS):
            logger.warning(f"{self._to_name.pop(0)} The row is skipped.")
            self._named += 1

    def report(self) -> None:
        """Warn of all that the user has not heard yet."""
        self.name_bad_rows()
        if self.skipped > max(1, self._skipped_told):
            logger.warning(f"{self._name}: skipped {self.skipped:,} bad rows of the {self.rows:,} read.")
        for kind in self.remarks - self._remarks_told:
            logger.warning(self._remark(kind))
        self._skipped_told, self._remarks_told = self.skipped, self.remarks.copy()

    def _record_notes(self, number: int, account: Account, block: Block) -> None:
        self.skipped += len(account.skipped)
        for row, reason in sorted(account.skipped)[:ROWS_NAMED]:
            note = _Note(number, row, reason, block)
            self._first_bad = min(note, self._first_bad or note)
            insort(self._to_name, note)
        del self._to_name[ROWS_NAMED - self._named :]
        for row, kind in account.remarks:
            self.remarks[kind] += 1
            note = _Note(number, row, kind, block)
            self._first_remark[kind] = min(note, self._first_remark.get(kind, note))

    def _remark(self, kind: str) -> str:
        return describe_remark(kind, self.remarks[kind], self._first_remark[kind].place())
