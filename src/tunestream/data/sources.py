"""A study's sources by role, each opened and surveyed when first needed."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial

from tunestream.config.source import Source
from tunestream.data.cache.folder import key_of
from tunestream.data.census import Census, has_an_end
from tunestream.data.encoded_source import EncodedSource
from tunestream.data.encoder import Encoder
from tunestream.data.shards.reader import Mode
from tunestream.data.survey import Extent, Overlap, Survey, survey
from tunestream.data.threads import map_in_threads
from tunestream.errors import InputError

logger = logging.getLogger("tunestream")

ROLES = ("data", "validation", "test")
Key = tuple[str, str]
"""A role and a source's name."""

_TRAINING_SURVEY, _LABEL_SURVEY, _GIVEN_SURVEY = Extent(6, 2), Extent(32, 16), Extent(32, 2)


class Sources:
    def __init__(
        self,
        roles: Mapping[str, Sequence[Source]],
        encoder: Encoder,
        modes: Mapping[str, str],
        census: Census,
    ) -> None:
        self.sources = {(role, source.name): source for role, sources in roles.items() for source in sources}
        self._encoder, self._modes, self._census = encoder, modes, census
        self._opened: dict[Key, EncodedSource] = {}
        self.surveys: dict[Key, Survey] = {}
        self._overlaps: dict[tuple[str, ...], Overlap] = {}
        for role, sources in roles.items():
            if (sources or role == "data") and not self.in_use(role):
                raise InputError(f"No source under `{role}` has a weight above 0. Give at least one a share.")

    def in_use(self, *roles: str) -> list[Key]:
        return [key for key, source in self.sources.items() if key[0] in roles and source.weight != 0]

    def open(self, key: Key) -> EncodedSource:
        if key not in self._opened:
            opening = partial(EncodedSource, self.sources[key], self._encoder)
            self._opened[key] = source = opening(mode=self._modes.get("/".join(key)))
            is_unsized = source.reader.origin.size is None and not source.window(0).last
            seconds = self._census.seconds
            if key[0] == "data" and is_unsized and seconds and has_an_end(source, seconds):
                source.close()
                self._opened[key] = opening(mode=Mode.PREPARED)
        return self._opened[key]

    def opened(self) -> list[EncodedSource]:
        return [self._opened[key] for key in self.sources if key in self._opened]

    def surveyed(self, *roles: str) -> list[Survey]:
        keys = self.in_use(*roles)
        new = [key for key in keys if key not in self.surveys]
        self.surveys.update(zip(new, map_in_threads(self._survey, new), strict=True))
        return [self.surveys[key] for key in keys]

    def _survey(self, key: Key) -> Survey:
        source, size = self.open(key), None
        if (
            key[0] == "data"
            and self._census.sizes
            and source.reader.origin.size
            and not source.window(0).last
        ):
            logger.info(f"Reading {source.name} to its end, to find the length of an epoch.")
            size = sum(table.nbytes for table in source.reader.origin.in_order())
        return survey(source, self.extent(key[0]), size)

    def labels(self) -> set[str]:
        """Of the training data."""
        found: set[str] = set()
        for sample in self.surveyed("data"):
            sampled, counts = {label for _, label in sample.labelled()}, Counter[str]()
            if self._census.classes and sample.sized and not sample.whole:
                logger.info(f"Reading {sample.name} to its end, to find all of its classes.")
                source = self.open(("data", sample.name))
                for records in source.reader.in_order(4096):
                    counts.update(source.encoder.labels([row for _, row in source.reader.rows(records)]))
            unsampled = sum(counts[label] for label in counts.keys() - sampled)
            if not sample.everywhere and unsampled > 0.1 * counts.total():
                raise InputError(
                    f"{sample.name} is sorted by class, and too large to be shuffled in its format.\n"
                    "Shuffle its rows, or store it as uncompressed JSON Lines."
                )
            found |= sampled | counts.keys()
        return found

    def overlap(self, *roles: str) -> Overlap:
        if roles not in self._overlaps:
            self._overlaps[roles] = Overlap(shard for each in self.surveyed(*roles) for shard in each.shards)
        return self._overlaps[roles]

    def sample_hashes(self) -> dict[str, str]:
        """Of the sources whose rows have no other hash: generators, and plain rows, which may be mapped."""
        return {
            "/".join(key): key_of(sorted(sample.groups().items()), sample.cost)
            for key, sample in zip(self.in_use(*ROLES), self.surveyed(*ROLES), strict=True)
            if not self.open(key).is_identified or self.open(key).reader.steps_key
        }

    def extent(self, role: str) -> Extent:
        if role != "data":
            return _GIVEN_SURVEY
        return _LABEL_SURVEY if self._encoder.has_labels else _TRAINING_SURVEY
