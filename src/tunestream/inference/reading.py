"""Read a source for a stored study's model: with the study's own columns and templates, where they fit."""

import logging
import math
from collections.abc import Container, Iterator
from contextlib import closing
from itertools import combinations, count
from pathlib import PurePath
from typing import Any

import numpy as np
import pyarrow as pa

from tunestream import wording
from tunestream.config.source import Source
from tunestream.data.encoded_source import EncodedSource
from tunestream.data.examples import Example
from tunestream.errors import InputError
from tunestream.inference.stored_study import StoredStudy
from tunestream.store.records import PLAIN_TEXT
from tunestream.tasks.task import Task

logger = logging.getLogger("tunestream")

Rows = dict[int, tuple[int, list[Example]]]
"""Each row's number from 1 and its examples, in file order, by its place, which no tokenizer changes."""

_DISPENSABLE = (
    *("load", "group", "filter", "conversation", "rejected", "chosen", "completion", "label"),
    *("transform", "text_pair", "text", "prompt"),
)
"""A source's keys that new data may not fit. The earlier ones are the first to be left out."""
_WHICH_FILES = ("data_files", "data_dir", "split", "name", "revision")


class StudyReader:
    def __init__(self, study: StoredStudy, task: type[Task], max_length: int) -> None:
        self.study, self.task = study, task
        self.encoder = task.scoring_encoder(study.processor, max_length, study.context_class.group_of)

    def read(self, given: Source) -> Rows:
        """All of a new source, with a line on how it was read and a warning for each bad row."""
        with closing(self.open(given)) as source:
            if not (rows := read_rows(source)):
                raise source.bad_rows.empty()
            examples = wording.counted(len(examples_of(rows)), "example")
            logger.info(f"{source.name}: {source.shape}; {examples}")
            source.bad_rows.report()
        return rows

    def open(self, given: Source) -> EncodedSource:
        """With as many keys of one of the study's sources as fit. The keys that `given` has come first."""
        own, errors = given.model_dump(exclude_defaults=True), list[InputError]()
        for unfit, settings in self._attempts(given):
            try:
                load = settings.get("load", {}) | given.load
                source = EncodedSource(Source.parse(settings | own | {"load": load}), self.encoder)
                self._check_answers(source)
            except InputError as error:
                errors.append(error)
                continue
            if unfit:
                logger.warning(
                    f"{given.name} is read without the {wording.listed(unfit)} that {self.study.name} gave "
                    f"its own data. {str(errors[0]).splitlines()[0]}"
                )
            return source
        shapes = " and as ".join(dict.fromkeys(use.shape for use in self.study.described.sources))
        raise InputError(
            f"{errors[-1]}" + f"\n{self.study.name} read its own data as {shapes}." * bool(shapes)
        )

    def _attempts(self, given: Source) -> list[tuple[tuple[str, ...], dict[str, Any]]]:
        """The keys to leave out and those to keep: first all of each source's, and then ever fewer."""
        ranked = []
        for stored in self.study.sources("test", "validation", "data") or [{}]:
            settings = {key: stored[key] for key in (*_DISPENSABLE, "system") if key in stored}
            if is_other := stored.get("path") != given.path:
                settings.pop("load", None)
                settings |= {"load": load} if (load := inherited_load(stored, given)) else {}
            keys = [key for key in _DISPENSABLE if key in settings]
            for unfit in (part for size in range(len(keys) + 1) for part in combinations(keys, size)):
                kept = {key: value for key, value in settings.items() if key not in unfit}
                ranked.append(((len(unfit), is_other, -len(kept)), (unfit, kept)))
        ranked.sort(key=lambda each: each[0])
        return list({repr(attempt): attempt for _, attempt in ranked}.values())

    def _check_answers(self, source: EncodedSource) -> None:
        """A lone column is read as plain text, but for a model of chats it more likely holds prompts."""
        is_meant = source.source.text or source.shape.startswith(f'{PLAIN_TEXT} in "text"')
        knows_text = any(use.is_plain_text for use in self.study.described.sources)
        if source.shape.startswith(PLAIN_TEXT) and not is_meant and not knows_text:
            raise InputError(
                f"{source.name} has no column with answers to score.\nName one with --completion, or plain "
                "text with --text. To get the model's answers, use `tunestream predict`."
            )


def inherited_load(stored: dict[str, Any], given: Source) -> dict[str, Any]:
    """The `load` options of a study's source that hold for another file."""
    same_format = PurePath(stored.get("path", "")).suffix == PurePath(given.path or "").suffix
    return {
        key: value for key, value in stored.get("load", {}).items() if same_format and key not in _WHICH_FILES
    }


def examples_of(rows: Rows) -> list[Example]:
    return [example for _, examples in rows.values() for example in examples]


def read_rows(
    source: EncodedSource, groups: Container[int] | None = None, most_bytes: float = math.inf
) -> Rows:
    """With `groups`, only the rows in which one occurs, and bad rows are passed over."""
    by_place, places, size = dict[int, list[Example]](), [], 0
    for shard, records in _shards(source):
        encoded = source.encode(records, groups)
        if groups is None:
            source.count_bad_rows(shard, encoded)
        places.append(encoded.places)
        pairs = zip(encoded.rows.tolist(), encoded.groups.tolist(), strict=True)
        wanted = {row for row, group in pairs if groups is None or group in groups}
        for index, row in enumerate(encoded.rows.tolist()):
            if row in wanted:
                by_place.setdefault(int(encoded.places[row]), []).append(encoded.example(index, source.name))
        if (size := size + records.nbytes) > most_bytes:
            break
    everything = np.sort(np.concatenate(places))
    return {place: (int(everything.searchsorted(place)) + 1, by_place[place]) for place in sorted(by_place)}


def _shards(source: EncodedSource) -> Iterator[tuple[tuple[int, int], pa.Table]]:
    """In the order in which a study samples them, so its holdout comes first."""
    for number in count():
        window = source.window(number)
        for shard in range(window.shards):
            yield (number, shard), source.reader.windows.shard(number, shard).records()
        if window.last:
            return
