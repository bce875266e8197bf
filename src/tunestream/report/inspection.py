"""A study's examples, made by the code that training uses."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Self

import numpy as np

from tunestream.config.models import each_model
from tunestream.config.study import Study
from tunestream.data.census import Census
from tunestream.data.corpus import Corpus
from tunestream.tasks import task_of
from tunestream.text.examples import Example, Tokens
from tunestream.text.inheritance import with_inherited_templates
from tunestream.text.tokenising import Encoder
from tunestream.train.common_holdout import plan_holding_out, text_columns, with_whole_texts
from tunestream.train.tokenizer import load_tokenizer, max_length_for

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
        self.encoder = Encoder(load_tokenizer(study), task_of(study).reads, max_length_for(study))
        # Only what decides the splits.
        census = Census(Census.of(study, classifies=task_of(study).classifies()).seconds)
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
            yield json.dumps(self._model | place | self._body(example)) + "\n"

    def lengths(self) -> dict[tuple[str, str], Lengths]:
        """By role and name."""
        limit = max([_MEASURED, *(source.examples for source in self.corpus.summaries() if source.exact)])
        found: dict[tuple[str, str], Lengths] = {}
        for role, _, _, example in self.examples(limit):
            lengths = found.setdefault((role, example.source), Lengths())
            lengths.examples += 1
            for side in filter(None, (example.tokens, example.rejected)):
                lengths.each.append(len(side))
                lengths.trained += int(side.trained.sum())
        return found

    def examples(self, limit: int | None) -> Iterator[tuple[str, int, str, Example]]:
        """(the source's role, row, split, example)."""
        given = {"validation": self.study.validation, "test": self.study.test}
        for row, split, example in self.corpus.in_file_order(limit):
            yield split if given.get(split) else "data", row, split, example

    def shares(self) -> dict[str, float]:
        shares = self.study.train.mixture or self.corpus.default_shares()
        return {name: share / (sum(shares.values()) or 1) for name, share in shares.items()}

    def stretches(self, tokens: Tokens) -> Iterator[tuple[str, bool]]:
        """The text in order, and whether each stretch is trained."""
        ids, shown = tokens.ids.tolist(), 0
        for start, stop in pairwise(_switches(tokens)):
            # Decoded from the start, since many tokenizers drop a space at the front.
            text = self._decode(ids[:stop])
            yield text[shown:], bool(tokens.trained[start])
            shown = len(text)

    def _body(self, example: Example) -> dict[str, Any]:
        if example.rejected is not None:
            return {"chosen": self._side(example.tokens), "rejected": self._side(example.rejected)}
        if example.label is None:
            return self._side(example.tokens)
        ids = example.tokens.ids.tolist()
        return {"input_ids": ids, "label": example.label, "text": self._decode(ids)}

    def _side(self, tokens: Tokens) -> dict[str, Any]:
        ids = tokens.ids.tolist()
        runs = [ids[start:stop] for start, stop in pairwise(_switches(tokens)) if tokens.trained[start]]
        return {
            "input_ids": ids,
            "labels": tokens.labels().tolist(),
            "text": self._decode(ids),
            "trained": [self._decode(run) for run in runs],
        }

    def _decode(self, ids: list[int]) -> str:
        return str(self.encoder.tokenizer.decode(ids, clean_up_tokenization_spaces=False))


def inspections(study: Study) -> Iterator[Inspection]:
    """One for each model, all with the first one's holdout."""
    study = with_inherited_templates(study)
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


def _switches(tokens: Tokens) -> list[int]:
    return [0, *(np.flatnonzero(np.diff(tokens.trained)) + 1).tolist(), len(tokens)]
