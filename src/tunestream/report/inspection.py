"""A study's examples, made by the code that training uses."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from tunestream.config.models import each_model
from tunestream.config.study import Study
from tunestream.data.census import Census
from tunestream.data.corpus import Corpus
from tunestream.data.examples import Example
from tunestream.data.groups import group_of
from tunestream.tasks import task_of
from tunestream.tasks.choice import check_model, with_task
from tunestream.text.inheritance import with_inherited_templates
from tunestream.train.common_holdout import plan_holding_out, text_columns, with_whole_texts

_MEASURED = 1000
"""Examples of a source that is too large to read whole."""


@dataclass
class Lengths:
    """Of a source's examples; for preference pairs, of each side."""

    each: list[int] = field(default_factory=list)
    trained: int = 0
    examples: int = 0

    def at(self, share: float) -> int:
        return int(np.quantile(self.each, share, method="inverted_cdf"))


class Inspection:
    """A context manager, which on leaving warns of all that was skipped or changed."""

    def __init__(self, study: Study, name: str | None = None, plan: dict[str, Any] | None = None) -> None:
        """`name` is that of the model, in a study of several."""
        self.study, self._model = study, {"model": name} if name else {}
        check_model(study)
        self.task = task_of(study)
        self.max_length = self.task.max_length(study)
        self.encoder = self.task.encoder(self.task.processor(study), self.max_length, group_of)
        # Only what decides the splits.
        census = Census(Census.of(study, classifies=self.encoder.has_labels).seconds)
        self.corpus = Corpus(
            study.data,
            study.validation,
            study.test,
            encoder=self.encoder,
            seed=study.seed,
            plan=plan,
            census=census,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        with self.corpus:
            if failure is None:
                self.corpus.report()

    def json_lines(self, limit: int | None) -> Iterator[str]:
        for row, split, example in self.corpus.in_file_order(limit):
            place = {"source": example.source, "row": row, "split": split}
            yield json.dumps(self._model | place | self.task.as_json(self.encoder, example)) + "\n"

    def lengths(self) -> dict[tuple[str, str], Lengths]:
        """By role and name."""
        limit = max([_MEASURED, *(source.examples for source in self.corpus.summaries() if source.exact)])
        found: dict[tuple[str, str], Lengths] = {}
        for role, _, _, example in self.examples(limit):
            lengths = found.setdefault((role, example.source), Lengths())
            lengths.examples += 1
            for length, trained in self.task.lengths(example):
                lengths.each.append(length)
                lengths.trained += trained
        return found

    def examples(self, limit: int | None) -> Iterator[tuple[str, int, str, Example]]:
        """(the source's role, row, split, example)."""
        given = {"validation": self.study.validation, "test": self.study.test}
        for row, split, example in self.corpus.in_file_order(limit):
            yield split if given.get(split) else "data", row, split, example

    def shares(self) -> dict[str, float]:
        shares = self.study.train.mixture or self.corpus.default_shares()
        return {name: share / (sum(shares.values()) or 1) for name, share in shares.items()}


def inspections(study: Study) -> Iterator[Inspection]:
    """One for each model, all with the first one's holdout."""
    study = with_inherited_templates(with_task(study))
    if not study.other_models:
        yield Inspection(study)
        return
    with Inspection(study).corpus as corpus:
        columns, held_out = text_columns(corpus), None
    for name, own in each_model(with_whole_texts(study, columns)).items():
        with Inspection(own).corpus as corpus:
            held_out = corpus.plan()["held_out"] if held_out is None else held_out
            plan = plan_holding_out(corpus, held_out)
        yield Inspection(own, name, plan)
