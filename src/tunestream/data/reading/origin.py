"""A source's records before any is read: its parts, and how to tell its content from any other."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

from tunestream.data.reading import fingerprints
from tunestream.data.reading.files import File
from tunestream.data.reading.records import Part, Tables, shifted
from tunestream.data.rows import FILE_STRIDE

log = logging.getLogger("tunestream")

OPENED_AT_ONCE = 32


@dataclass(frozen=True)
class Origin:
    count: int
    part: Callable[[int], Part]
    format: str
    size: int | None
    """About how many bytes its records take."""
    files: Sequence[File] = ()
    dataset: Any = None
    """A `Dataset` or `MediaFiles`, whose rows can be had by index."""
    variant: str = ""
    """What decides its records besides its files' content and the source's options."""
    fingerprint: Callable[[], str | None] = lambda: None
    """A quick hash, which samples a large source."""
    digest: Callable[[], str | None] = lambda: None
    """A hash of all the content."""

    @classmethod
    def of(cls, part: Part, **known: Any) -> "Origin":
        return cls(1, lambda _: part, part.format, part.size, **known)

    @property
    def remote(self) -> bool:
        return any(file.remote for file in self.files[:1])

    def stamp(self) -> list[list[Any]]:
        if self.remote and len(self.files) > OPENED_AT_ONCE:  # Too many to ask for again.
            return [[file.size, file.version] for file in self.files]
        return [file.stamp() for file in self.files]

    def tables(self, number: int) -> Tables:
        return shifted(self.part(number).tables(), number * FILE_STRIDE)

    def in_order(self) -> Tables:
        for number in range(self.count):
            yield from self.tables(number)

    def locate(self, place: int) -> str:
        number, line = divmod(place, FILE_STRIDE)
        return self.part(number).locate(line)


def of_files(files: Sequence[File], open_file: Callable[[File], Part]) -> Origin:
    """Of many files only the largest is opened now, and stands for the others."""
    filled = _without_empty(files)
    part = lru_cache(OPENED_AT_ONCE)(lambda number: open_file(filled[number]))
    stored = [file.size or 0 for file in filled]
    opened = range(len(filled)) if len(filled) <= OPENED_AT_ONCE else [stored.index(max(stored))]
    parts = list(map(part, opened))
    format = " and ".join(dict.fromkeys(each.format for each in parts))
    size = None if any(each.size is None for each in parts) else sum(each.size or 0 for each in parts)
    if size and len(parts) < len(filled):
        size = size * sum(stored) // max(*stored, 1)
    format += f", {len(filled)} files" * (len(filled) > 1)
    quick, whole = cache(lambda: fingerprints.of_files(files)), lambda: fingerprints.of_content(filled)
    return Origin(len(filled), part, format, size, filled, fingerprint=quick, digest=whole)


def _without_empty(files: Sequence[File]) -> Sequence[File]:
    """Spark and its kin write an empty file for a partition with no rows."""
    filled = [file for file in files if file.size != 0]
    if filled and len(filled) < len(files):
        first = next(file for file in files if file.size == 0)
        log.warning("Left out %d empty file(s), such as %s.", len(files) - len(filled), first.name)
    return filled or files[:1]
