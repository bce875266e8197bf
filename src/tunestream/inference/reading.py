"""Read a source for a stored study's model: with the study's own columns and templates, where they fit."""

import logging
import math
from collections.abc import Container, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import combinations, count
from pathlib import PurePath
from typing import Any

import numpy as np
import pyarrow as pa

from tunestream import wording
from tunestream.config.source import Source
from tunestream.data.encoded import Encoded
from tunestream.data.encoded_source import EncodedSource
from tunestream.data.examples import Example
from tunestream.errors import InputError
from tunestream.inference.progress import progress
from tunestream.inference.stored_study import StoredStudy
from tunestream.store.records import PLAIN_TEXT
from tunestream.tasks.task import Task

logger = logging.getLogger("tunestream")

_DISPENSABLE = (
    *("load", "group", "filter", "conversation", "rejected", "chosen", "completion", "label"),
    *("transform", "text_pair", "text", "prompt"),
)
"""A source's keys that new data may not fit. The earlier ones are the first to be left out."""
_NO_ANSWERS = (
    "Name one with --completion. To get the model's answers, pipe the prompts into `tunestream chat`. "
    "To score the rows as plain text, name their column with --text."
)
_WHICH_FILES = ("data_files", "data_dir", "split", "name", "revision")


@dataclass
class Rows:
    """Some or all rows of one source. A row goes by its place, which is the same for every tokenizer."""

    source: Source
    examples: dict[int, list[Example]] = field(default_factory=dict)
    """In file order. A long row gives several."""
    numbers: dict[int, int] = field(default_factory=dict)
    """From 1."""

    def without(self, groups: Container[int]) -> "Rows":
        kept = {place: [e for e in found if e.group not in groups] for place, found in self.examples.items()}
        return replace(self, examples={place: found for place, found in kept.items() if found})

    def all(self) -> list[Example]:
        return [example for found in self.examples.values() for example in found]


class StudyReader:
    def __init__(self, study: StoredStudy, task: type[Task], encoder: Any) -> None:
        study.check_functions()
        self.study, self.task, self.encoder = study, task, encoder

    def read_new(self, given: Source) -> Rows:
        """All of it, with a line on how it was read and a warning for each bad row."""
        source, misfit = self._fitted(given)
        with closing(source):
            rows = _scan(source, judged=True)
            logger.info(f"{source.name}: {source.shape}; {wording.counted(len(rows.all()), 'example')}")
            if misfit:
                logger.warning(misfit)
            source.bad_rows.report()
        return rows

    def read_own(self, stored: dict[str, Any], groups: Container[int] | None, most_bytes: float) -> Rows:
        """Of one of the study's sources, the rows in which one of `groups` occurs."""
        with closing(self.open_own(stored)) as source:
            return _scan(source, groups=groups, most_bytes=most_bytes)

    def open_own(self, stored: dict[str, Any]) -> EncodedSource:
        if not stored.keys() & {"path", "generator"}:
            raise InputError(f"{stored['name']} was an object in Python, which a study does not keep.")
        return EncodedSource(Source.parse(stored | {"strict": False}), self.encoder)

    def read_same(self, theirs: Rows, most_bytes: float) -> Rows:
        """The rows that another study has read."""
        origin = theirs.source.model_dump(include={"path", "generator", "name", "load"})
        with closing(self._fitted(Source.parse(origin))[0]) as source:
            return _scan(source, places=theirs.examples, most_bytes=most_bytes)

    def _fitted(self, given: Source) -> tuple[EncodedSource, str | None]:
        """And a warning, if keys had to be left out."""
        own, errors = given.model_dump(exclude_defaults=True), list[InputError]()
        for settings, unfit in self._ways(given):
            try:
                loading = {"load": settings.get("load", {}) | given.load}
                source = EncodedSource(Source.parse(settings | own | loading), self.encoder)
            except InputError as error:
                errors.append(error)
                continue
            if self._lacks_answers(source):
                source.close()
                errors.append(InputError(f"{given.name} has no column with answers to score.\n{_NO_ANSWERS}"))
                continue
            if not unfit:
                return source, None
            return source, (
                f"{given.name} is read without the {wording.listed(unfit)} that {self.study.name} gave its "
                f"own data. {str(errors[0]).splitlines()[0]}"
            )
        shapes = dict.fromkeys(use.shape for use in self.study.described.sources)
        was_read = f"\n{self.study.name} read its own data as {' and as '.join(shapes)}."
        raise InputError(f"{errors[-1]}{was_read if 'column' in str(errors[-1]) else ''}") from None

    def _lacks_answers(self, source: EncodedSource) -> bool:
        """A lone column is read as plain text. For a model of chats it rather holds prompts."""
        is_text = source.source.text or source.shape.startswith(f'{PLAIN_TEXT} in "text"')
        knows_text = any(use.is_plain_text for use in self.study.described.sources)
        return source.shape.startswith(PLAIN_TEXT) and not is_text and not knows_text

    def _ways(self, given: Source) -> list[tuple[dict[str, Any], list[str]]]:
        """The study's sources as they are, the most particular first, and then with ever fewer keys."""
        ranked = []
        for stored in self.study.sources("test", "validation", "data"):
            settings, is_same = _settings_for(given, stored), stored.get("path") == given.path
            keys = [key for key in _DISPENSABLE if key in settings]
            for unfit in (part for size in range(len(keys) + 1) for part in combinations(keys, size)):
                kept = {key: value for key, value in settings.items() if key not in unfit}
                ranked.append(((len(unfit), not is_same, -len(kept)), kept, list(unfit)))
        ways: dict[str, tuple[dict[str, Any], list[str]]] = {}
        for _, kept, left_out in sorted(ranked, key=lambda way: way[0]):
            ways.setdefault(repr(kept), (kept, left_out))
        return list(ways.values())


def _settings_for(given: Source, stored: dict[str, Any]) -> dict[str, Any]:
    settings = {key: stored[key] for key in (*_DISPENSABLE, "system") if key in stored}
    if stored.get("path") != given.path:
        same_format = PurePath(stored.get("path", "")).suffix == PurePath(given.path or "").suffix
        options = settings.pop("load", {}).items()
        if load := {key: value for key, value in options if same_format and key not in _WHICH_FILES}:
            settings["load"] = load
    return settings


def _scan(
    source: EncodedSource,
    *,
    groups: Container[int] | None = None,
    places: Container[int] | None = None,
    most_bytes: float = math.inf,
    judged: bool = False,
) -> Rows:
    """Only the wanted rows are tokenised. With `judged`, too many bad rows are an error."""
    rows, seen, first, size = Rows(source.source), [], source.window(0), 0
    with progress(f"Reading {source.name}", first.shards if first.last else None) as advance:
        for shard, records in _shards(source):
            if size > most_bytes:
                break
            size += records.nbytes
            if places is not None:
                encoded = _encode(source, records, places)
            elif source.shape.startswith(PLAIN_TEXT):  # All of it must be tokenised, so the cache pays.
                encoded = source.load(shard)
            else:
                encoded = source.encode(records, groups)
            if judged:
                source.count_bad_rows(shard, encoded)
            seen.append(encoded.places)
            # A passage of plain text has its group only once it is tokenised.
            pairs = zip(encoded.rows.tolist(), encoded.groups.tolist(), strict=True)
            wanted = {row for row, group in pairs if groups is None or group in groups}
            for index, row in enumerate(encoded.rows.tolist()):
                if row in wanted:
                    place = int(encoded.places[row])
                    rows.examples.setdefault(place, []).append(encoded.example(index, source.name))
            advance(1)
    if judged and not rows.examples:
        raise source.bad_rows.empty()
    rows.examples = dict(sorted(rows.examples.items()))
    numbers = np.searchsorted(np.sort(np.concatenate(seen)), list(rows.examples)) + 1
    rows.numbers = dict(zip(rows.examples, numbers.tolist(), strict=True))
    return rows


def _shards(source: EncodedSource) -> Iterator[tuple[tuple[int, int], pa.Table]]:
    """In the order in which a study samples them, so a stream's holdout comes first."""
    for number in count():
        window = source.window(number)
        for shard in range(window.shards):
            yield (number, shard), source.reader.windows.shard(number, shard).records()
        if window.last:
            return


def _encode(source: EncodedSource, records: pa.Table, places: Container[int]) -> Encoded:
    placed = source.reader.rows(records)
    encoded = source.encoder.encode([row if place in places else None for place, row in placed])
    return replace(encoded, places=np.array([place for place, _ in placed], np.int64))
