"""Which examples a stored study's model was trained on."""

from contextlib import closing
from pathlib import Path

import numpy as np

from tunestream.config.source import Source
from tunestream.data.encoded_source import EncodedSource
from tunestream.data.groups import Grouping
from tunestream.errors import InputError
from tunestream.finetune.facts import TRAINED_GROUPS
from tunestream.inference.reading import examples_of, read_rows
from tunestream.inference.stored_study import StoredStudy


def trained_groups(study: StoredStudy, groups: set[int]) -> set[int]:
    """Those of `groups` that it was trained on, or an earlier study whose model it began from."""
    group_of, found, seen = study.context_class.group_of, set[int](), set[Path]()
    while study.path.resolve() not in seen:
        seen.add(study.path.resolve())
        if (file := study.path / TRAINED_GROUPS).is_file():
            found.update(np.intersect1d(np.fromiter(groups, np.uint64), np.fromfile(file, "<u8")).tolist())
        elif study.is_study:
            found |= _search(study, groups.difference(*study.held_out.values()), group_of)
        if (folder := Path(study.base_name).parent).is_absolute() and (folder / "study.db").is_file():
            study = StoredStudy(folder, trust_remote_code=study.is_trusted, trial=0)
    return found


def _search(study: StoredStudy, groups: set[int], group_of: Grouping) -> set[int]:
    """A study that has no record counts as trained on all of its data that is not held out."""
    found = set[int]()
    for stored in study.sources("data") if groups else ():
        study.check_functions()
        content = study.identity["content"].get(f"data/{stored['name']}")
        if not content or not all(use.sized for use in study.described.sources if use.name == stored["name"]):
            raise InputError(f"{stored['name']} was no file.")
        encoder = study.task.encoder(study.processor, study.setup.max_length, group_of)
        with closing(EncodedSource(Source.parse(stored), encoder)) as source:
            if study.context_class.corpus_class.fingerprint_of(source.reader) != content:
                raise InputError(f"{stored['name']} has changed since.")
            found.update(example.group for example in examples_of(read_rows(source, groups)))
    return found & groups
