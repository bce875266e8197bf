"""What can be learned about a study before it is written down: its task, its sources' shapes and sizes."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice

from tunestream.config.source import Source
from tunestream.config.study import Study
from tunestream.data.first_rows import first_rows
from tunestream.data.rows import Row
from tunestream.errors import InputError
from tunestream.report.inspection import Inspection
from tunestream.report.inspection_view import lengths_in_words, size_in_words
from tunestream.tasks import possible_tasks
from tunestream.tasks.choice import suited_tasks
from tunestream.text.shapes import UnknownShape
from tunestream.train.pretrained import model_kind

logger = logging.getLogger("tunestream")

ROLES = ("data", "validation", "test")


@dataclass
class Found:
    source: Source
    notes: list[str] = field(default_factory=list)
    guesses: Mapping[str, str] = field(default_factory=dict)
    """Where the columns fit no shape, the keys that would name them."""


class Findings:
    """Without a model, no tokenizer is fetched and no tokens are counted."""

    def __init__(self, study: Study, *, has_model: bool, has_data: bool) -> None:
        self.has_model, self.has_data, self.rewards = has_model, has_data, study.reward
        self.max_length: int | None = None
        self.sources = {role: [Found(source) for source in getattr(study, role)] for role in ROLES}
        everything = [found for role in ROLES for found in self.sources[role]] if has_data else []
        samples = [_sample(found) for found in everything]
        read = [(found.source, rows) for found, rows in zip(everything, samples, strict=True)]
        tasks = possible_tasks(study)
        if has_model:
            kind = model_kind(study)
            tasks = [task for task in tasks if kind in task.models] or tasks
        suited = suited_tasks(tasks, read)
        own = [task for task in suited if has_model and task.was_trained_for(study)]
        self.task = (own or suited or tasks)[0]
        self.task_key = study.task if study.task == self.task.name else self.task.family()
        self.model = study.model if has_model else self.task.suggested_model
        for found, rows in zip(everything, samples, strict=True):
            self._note_shape(found, rows)
        if has_model and has_data and not any(found.guesses for found in everything):
            self._count_tokens(study.model_copy(update={"task": self.task.name}))

    def _note_shape(self, found: Found, rows: Sequence[Row]) -> None:
        try:
            found.notes.append(f"Read as: {self.task.shape(found.source, rows)}")
        except UnknownShape as unknown:
            found.notes.append(
                "These columns fit no known shape. Check the guesses below and uncomment them."
            )
            found.guesses = unknown.guesses
            logger.warning("%s\nThe study file has these as comments: check and uncomment them.", unknown)

    def _count_tokens(self, study: Study) -> None:
        with Inspection(study) as inspection:
            self.max_length = inspection.max_length
            lengths = inspection.lengths()
            for summary in inspection.corpus.summaries():
                found = next(each for each in self.sources[summary.role] if each.source.name == summary.name)
                found.notes += [
                    f"Size: {size_in_words(summary)}",
                    f"Lengths: {lengths_in_words(summary, lengths[summary.role, summary.name])}",
                ]


def _sample(found: Found) -> Sequence[Row]:
    rows, format = first_rows(found.source)
    if not rows:
        raise InputError(f"{found.source.name} is empty, or its first rows can't be read. Check the file.")
    columns = dict.fromkeys(str(name) for row in rows for name in row)
    found.notes += [f"Format: {format}", f"Columns: {', '.join(islice(columns, 40))}"]
    return rows
