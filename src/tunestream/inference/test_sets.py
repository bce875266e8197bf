"""A stored study's test rows, read from its files again."""

import math
from contextlib import suppress
from functools import cached_property

from tunestream.data.shards.reader import Mode
from tunestream.errors import InputError
from tunestream.inference.reading import Rows, StudyReader
from tunestream.inference.stored_study import MOVED

_STREAMED_BYTES = 64 << 20
"""A stream's holdout lies within its first few."""
_UNSIZED_BYTES = 8 << 20
"""A generator may be slow, and may never end."""


class TestSet:
    """Rows go by their group's hash, so they are still found in a file that has been edited or has grown."""

    def __init__(self, reader: StudyReader) -> None:
        self.reader, self._study = reader, reader.study
        self._held_out = set(self._study.splits["held_out"].get("test", ()))
        self.is_given = bool(self._study.sources("test"))
        """Otherwise it is held out of the study's data."""
        self.faults: list[str] = []
        """Why some of the rows can't be read."""

    @cached_property
    def rows(self) -> list[Rows]:
        groups, found = None if self.is_given else self._held_out, []
        for stored in self._study.sources("test") or (self._study.sources("data") if groups else ()):
            try:
                found.append(self.reader.read_own(stored, groups, self.bytes_to_search(stored["name"])))
            except InputError as error:
                self.faults.append(str(error).splitlines()[0] + f"\n{MOVED}" * ("path" in stored))
        return found

    @cached_property
    def groups(self) -> set[int]:
        if not self.is_given:
            return self._held_out
        groups = {example.group for rows in self.rows for example in rows.all()}
        for stored in self._study.sources("validation"):
            with suppress(InputError):
                groups -= {e.group for e in self.reader.read_own(stored, None, _STREAMED_BYTES).all()}
        return groups

    def bytes_to_search(self, name: str) -> float:
        if any(use.name == name and not use.sized for use in self._study.described.sources):
            return _UNSIZED_BYTES
        mode = self._study.splits.get("modes", {}).get(f"{'test' if self.is_given else 'data'}/{name}")
        return _STREAMED_BYTES if mode == Mode.STREAMED else math.inf
