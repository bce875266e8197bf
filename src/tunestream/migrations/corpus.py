"""A stored study keeps the holdout, the classes and the training rows that it began with."""

import logging
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, ClassVar

from xxhash import xxh3_64_intdigest

from tunestream.data.corpus import Corpus
from tunestream.data.labels import listed
from tunestream.data.shuffle import Shuffle
from tunestream.data.survey import Survey
from tunestream.data.training import ExampleStream
from tunestream.migrations.changed_rows import refuse_changed_rows
from tunestream.migrations.hashes import format_1_digest, format_1_fingerprint
from tunestream.migrations.holdout import released_samples
from tunestream.migrations.positions import TRIAL_WARMUP, converted

logger = logging.getLogger("tunestream")


def exact_group_of(text: str) -> int:
    """Format 1 names its holdout by the hashes of prompts as they are spelled."""
    return xxh3_64_intdigest(text.replace("\r\n", "\n").strip().encode())


class Format1Corpus(Corpus):
    """It trained on the rows that its data shares with a given set, so those don't count in its test."""

    _KEPT_APART: ClassVar[dict[str, list[str]]] = {"test": ["validation", "data"]}
    _OVERLAP_OUTCOME = "This study began by training on them."
    fingerprint_of = staticmethod(format_1_fingerprint)

    def check_unchanged(self) -> None:
        for label, key in self._own.items():
            stored: Any = self._content.get(label)
            if stored and "outputs" not in stored:
                reader = self._sources.open(key).reader
                is_same = stored["digest"] == format_1_digest(reader)
                stored |= {"outputs": {}, "digest": reader.digest() if is_same else stored["digest"]}
        super().check_unchanged()

    def start_hashing(self) -> Callable[[], None]:
        if self._folder and not self._is_guard:
            refuse_changed_rows(self, self._sources, self._folder)
        return super().start_hashing()

    def _meet_new_classes(self, name: str, labels: set[str]) -> None:
        for label in sorted(labels):
            self._warn_once(
                f"Examples labelled {listed([label])} are left out, since the study keeps the classes that "
                "it began with. A new study would have them all."
            )


class EarlyFormat1Corpus(Format1Corpus):
    """It sampled a source in blocks, and held out without regard to classes."""

    @property
    def is_stratified(self) -> bool:
        return False

    def start_hashing(self) -> Callable[[], None]:
        new = {label: key for label, key in self._own.items() if label not in self._content}
        finish = super().start_hashing()

        def store() -> None:
            finish()
            for label, key in new.items():
                origin = self._sources.open(key).reader.origin
                if origin.files and origin.fingerprint() != self._content[label]["digest"]:
                    logger.warning(
                        f"Release 0.1.0 hashed only parts of {key[1]}, so an edit since then may have gone "
                        "unnoticed. From now on its whole content is checked."
                    )

        return store

    @cached_property
    def _scored(self) -> dict[str, list[Survey]]:
        return {}

    def _scored_samples(self, role: str) -> list[Survey]:
        if role not in self._scored:
            sources = [self._sources.open(key) for key in self._sources.in_use(role)]
            groups = self._split_of.keys() if role == "data" else None
            samples = zip(sources, self._sources.surveyed(role), strict=True)
            self._scored[role] = released_samples(list(samples), self._sources.extent(role), groups)
        return self._scored[role]

    def _stream(self, shuffles: list[Shuffle], shares: list[float]) -> ExampleStream:
        held = self._split_of

        class Converting(ExampleStream):
            def load_state_dict(self, state: Mapping[str, Any]) -> None:
                if state["position"] and "format" not in state:
                    state = {"position": converted(state["position"], shuffles, TRIAL_WARMUP, held)}
                super().load_state_dict(state)

        return Converting(shuffles, shares)
