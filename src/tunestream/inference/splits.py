"""Where a stored study has put given rows: in its test set, or in its training data."""

import logging
import math
from collections.abc import Iterable
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import Any

from tunestream.data.examples import Example
from tunestream.data.shards.reader import Mode
from tunestream.errors import InputError
from tunestream.inference.reading import Rows, StudyReader
from tunestream.inference.stored_study import StoredStudy

logger = logging.getLogger("tunestream")

SCANNED_BYTES = 64 << 20
"""Of each training source, in looking for overlap. A stream's holdout lies within its first few."""


class Splits:
    """Rows go by their group's hash, so they are still found in a file that has been edited or has grown."""

    def __init__(self, reader: StudyReader) -> None:
        self.reader, self._study = reader, reader.study
        self._held_out: dict[str, list[int]] = self._study.splits["held_out"]
        self.is_given = bool(self._study.sources("test"))
        """Otherwise its test set is held out of its data."""
        self.faults: list[str] = []
        """Why some of the test rows can't be read."""

    @cached_property
    def test_rows(self) -> list[Rows]:
        given = self._study.sources("test")
        groups = None if given else set(self._held_out.get("test", ()))
        found = []
        for stored in given or (self._study.sources("data") if groups else ()):
            try:
                found.append(self.reader.read_own(stored, groups, self.bytes_to_search(stored["name"])))
            except InputError as error:
                self.faults.append(str(error).partition("\n")[0])
        return found

    def bytes_to_search(self, name: str) -> float:
        """For the test rows of a source."""
        modes = self._study.splits.get("modes", {})
        is_streamed = modes.get(f"test/{name}", modes.get(f"data/{name}")) == Mode.STREAMED
        is_unsized = any(use.name == name and not use.sized for use in self._study.described.sources)
        return SCANNED_BYTES if is_streamed or is_unsized else math.inf

    @cached_property
    def test_groups(self) -> set[int]:
        if self.is_given:
            return {example.group for rows in self.test_rows for example in rows.all()}
        return set(self._held_out.get("test", ()))

    def trained(self, examples: Iterable[Example]) -> set[int]:
        """Those of their groups that its training data has, or that of a study whose model it began from."""
        groups = {example.group for example in examples}
        return set().union(*(splits._in_training_data(groups) for splits in self._lineage))

    @cached_property
    def _lineage(self) -> list["Splits"]:
        found = {self._study.path.resolve(): self}
        study = self._study
        while (folder := Path(study.base_name).parent).is_absolute() and folder.resolve() not in found:
            try:
                study = StoredStudy(folder, trust_remote_code=study.is_trusted, finished=False)
                found[folder.resolve()] = Splits(StudyReader(study, study.task.reads, study.setup.max_length))
            except InputError:  # As a rule it is no study.
                break
        return list(found.values())

    def _in_training_data(self, groups: set[int]) -> set[int]:
        wanted = groups.difference(*self._held_out.values())
        found: set[int] = set()
        for stored in self._unchanged_sources if wanted else ():
            rows = self.reader.read_own(stored, wanted, SCANNED_BYTES)
            found |= wanted & {example.group for example in rows.all()}
            if not rows.whole:
                self._say_unchecked(f"all but {SCANNED_BYTES >> 20} MB of {stored['name']}", "it is large")
        return found

    @cached_property
    def _unchanged_sources(self) -> list[dict[str, Any]]:
        """A row that was added since the study was not trained on."""
        found = []
        for stored in self._study.sources("data"):
            try:
                with closing(self.reader.open_own(stored)) as source:
                    fingerprint = source.reader.fingerprint()
            except InputError:
                self._say_unchecked(stored["name"], "it can no longer be read")
                continue
            if fingerprint == self._study.identity["content"].get(f"data/{stored['name']}"):
                found.append(stored)
            else:
                self._say_unchecked(stored["name"], "it has changed since")
        return found

    def _say_unchecked(self, what: str, cause: str) -> None:
        logger.info(f"Overlap with {what}, the training data of {self._study.name}, is unknown: {cause}.")
