"""Which examples a stored study's model was trained on."""

import logging
import math
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path

import numpy as np

from tunestream.data.examples import Example
from tunestream.errors import InputError, TunestreamError
from tunestream.finetune.facts import TRAINED_GROUPS
from tunestream.inference.reading import StudyReader
from tunestream.inference.stored_study import StoredStudy

logger = logging.getLogger("tunestream")


def trained_groups(reader: StudyReader, examples: Iterable[Example], *, must_know: bool) -> set[int]:
    """Those of the examples' groups that it was trained on, or a study whose model it began from.

    With `must_know`, it is an error if that can't be told.
    """
    groups, found = {example.group for example in examples}, set[int]()
    for study in _lineage(reader.study):
        if (file := study.path / TRAINED_GROUPS).is_file():
            known = np.array(sorted(groups), np.uint64)
            found.update(known[np.isin(known, np.fromfile(file, "<u8"))].tolist())
            continue
        try:
            found |= _search(study, reader, groups)
        except TunestreamError as error:
            fault = f"It can't be told which rows {study.name} was trained on: {str(error).splitlines()[0]}"
            if must_know:
                raise InputError(f"{fault}\nIf these rows are new to it, add --keep-trained.") from None
            logger.warning(fault)
    return found


def _lineage(study: StoredStudy) -> Iterator[StoredStudy]:
    seen = set()
    while study.path.resolve() not in seen:
        seen.add(study.path.resolve())
        yield study
        folder = Path(study.base_name).parent
        if folder.is_absolute() and (folder / "study.db").is_file():
            study = StoredStudy(folder, trust_remote_code=study.is_trusted, trial=0)


def _search(study: StoredStudy, asking: StudyReader, groups: set[int]) -> set[int]:
    """For a study that has no record, as one that is unfinished: all of its data that is not held out."""
    if not (wanted := groups.difference(*study.splits["held_out"].values())):
        return set()
    encoder = study.task.encoder(study.processor, study.setup.max_length, asking.study.context_class.group_of)
    reader, found = StudyReader(study, study.task, encoder), set[int]()
    for stored in study.sources("data"):
        name, content = stored["name"], study.identity["content"]
        if not content.get(f"data/{name}") or not all(
            u.sized for u in study.described.sources if u.name == name
        ):
            raise InputError(f"{name} was no file.")
        with closing(reader.open_own(stored)) as source:
            if study.context_class.corpus_class.fingerprint_of(source.reader) != content[f"data/{name}"]:
                raise InputError(f"{name} has changed since.")
        found.update(example.group for example in reader.read_own(stored, wanted, math.inf).all())
    return wanted & found
