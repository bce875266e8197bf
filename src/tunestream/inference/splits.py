"""Where a stored study has put given rows: in its test set, or in its training data."""

import logging
import math
from collections.abc import Iterable
from contextlib import closing, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from tunestream.data.shards.reader import Mode
from tunestream.errors import InputError, TunestreamError
from tunestream.inference.reading import Rows, StudyReader
from tunestream.inference.stored_study import MOVED, StoredStudy
from tunestream.text.examples import Example

logger = logging.getLogger("tunestream")

SCANNED_BYTES = 64 << 20
"""Of each training source, in looking for overlap. A stream's holdout lies within its first few."""
_UNSIZED_BYTES = 8 << 20
"""A generator may be slow, and may never end."""


class Splits:
    """Rows go by their group's hash, so they are still found in a file that has been edited or has grown."""

    def __init__(self, reader: StudyReader) -> None:
        self.reader, self._study = reader, reader.study
        self._held_out: dict[str, list[int]] = self._study.splits["held_out"]
        self.is_given = bool(self._study.sources("test"))
        """Otherwise its test set is held out of its data."""
        self.faults: list[str] = []
        """Why some of the test rows can't be read."""
        self._said: set[str] = set()

    @cached_property
    def test_rows(self) -> list[Rows]:
        given = self._study.sources("test")
        groups = None if given else set(self._held_out.get("test", ()))
        found = []
        for stored in given or (self._study.sources("data") if groups else ()):
            try:
                found.append(self.reader.read_own(stored, groups, self.bytes_to_search(stored["name"])))
            except InputError as error:
                self.faults.append(str(error).splitlines()[0] + f"\n{MOVED}" * ("path" in stored))
        return found

    def bytes_to_search(self, name: str) -> float:
        """For the test rows of a source."""
        if any(use.name == name and not use.sized for use in self._study.described.sources):
            return _UNSIZED_BYTES
        mode = self._study.splits.get("modes", {}).get(f"{'test' if self.is_given else 'data'}/{name}")
        return SCANNED_BYTES if mode == Mode.STREAMED else math.inf

    @cached_property
    def test_groups(self) -> set[int]:
        if self.is_given:
            return {e.group for rows in self.test_rows for e in rows.all()} - self._given_groups("validation")
        return set(self._held_out.get("test", ()))

    def _given_groups(self, role: str) -> set[int]:
        """Of the study's own validation or test set, if that is still as it was."""
        found: set[int] = set()
        for stored in self._study.sources(role):
            with suppress(TunestreamError):
                if not self._why_unknown(role, stored):
                    found |= {e.group for e in self.reader.read_own(stored, None, SCANNED_BYTES).all()}
        return found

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
                study = StoredStudy(folder, trust_remote_code=study.is_trusted, trial=0)
                found[folder.resolve()] = Splits(StudyReader(study, study.task.reads, study.setup.max_length))
            except InputError:  # As a rule it is no study.
                break
        return list(found.values())

    def _in_training_data(self, groups: set[int]) -> set[int]:
        wanted = groups.difference(*self._held_out.values())
        found: set[int] = set()
        for stored in self._study.sources("data") if wanted else ():
            name = stored["name"]
            try:
                if cause := self._why_unknown("data", stored):
                    self._say_unknown(name, cause)
                    continue
                rows = self.reader.read_own(stored, wanted, SCANNED_BYTES)
            except TunestreamError:
                self._say_unknown(name, "it can no longer be read")
                continue
            found |= wanted & {example.group for example in rows.all()}
            if not rows.whole:
                self._say_unknown(f"all but {SCANNED_BYTES >> 20} MB of {name}", "it is large")
        if found and self._study.context_class.corpus_class.keeps_given_sets_out:
            found -= self._given_groups("validation") | self._given_groups("test")
        return found

    def _why_unknown(self, role: str, stored: dict[str, Any]) -> str | None:
        """A row that was added since the study was not trained on."""
        if not (before := self._study.identity["content"].get(f"{role}/{stored['name']}")):
            return "it was no file"
        with closing(self.reader.open_own(stored)) as source:
            return None if source.reader.fingerprint() == before else "it has changed since"

    def _say_unknown(self, what: str, cause: str) -> None:
        if what not in self._said:
            self._said.add(what)
            logger.info(f"Overlap with {what}, the training data of {self._study.name}, is unknown: {cause}.")
