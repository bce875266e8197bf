"""Tagging: a text's entities. The loss is the cross-entropy of each word's BIO tag, at its first token."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tunestream.config.hyperparameters import Hyperparameters
from tunestream.config.scoring import Metric
from tunestream.config.source import Source
from tunestream.config.study import Study
from tunestream.data.examples import RowExample
from tunestream.data.labels import listed
from tunestream.data.rows import Row
from tunestream.errors import InputError
from tunestream.store.records import Description
from tunestream.tasks.classifier.head_classes import check_labels, head_classes
from tunestream.tasks.classifier.rows import ids_of
from tunestream.tasks.fields import FieldTask
from tunestream.tasks.formulas import Share
from tunestream.tasks.head_task import HeadTask, best_shift
from tunestream.tasks.tagging.rows import UNTAGGED, Entity, TaggedTexts, entities_in
from tunestream.tasks.task import Facts, pipeline_code
from tunestream.text.shapes import UnknownShape
from tunestream.text.shapes.cells import structure
from tunestream.train.pretrained import load_config
from tunestream.train.scores import Array, Formula

if TYPE_CHECKING:
    from torch import Tensor

    from tunestream.data.corpus import Corpus
    from tunestream.tasks.tagging.model import Tagger
    from tunestream.train.microbatch import MicroBatching
    from tunestream.train.outputs import Outputs

logger = logging.getLogger("tunestream")

_PROBED_TOKENS = 16384
_F1 = Share("maximize")


class Tagging(FieldTask, HeadTask[RowExample]):
    name, title, pipeline, rows = "tag", "tagging", "token-classification", TaggedTexts
    suggested_model, baseline = "distilbert/distilbert-base-cased", "majority tag"
    metrics: ClassVar[Mapping[str, Formula]] = {
        "f1": _F1,
        "precision": _F1,
        "recall": _F1,
        "loss": Formula("minimize"),
    }
    rate_factors, token_ids = (1, 3), staticmethod(ids_of)
    stand_ins: ClassVar[Mapping[str, Any]] = {"label": UNTAGGED}
    base: Tagger

    @classmethod
    def shape(cls, source: Source, rows: Sequence[Row]) -> str:
        texts, labels = (cls.first_cells(source, rows, role) for role in ("text", "label"))
        if labels and not any(map(_has_places, texts, labels)):
            fix = "Give a tag for each word, or spans with a start, an end and a label."
            raise UnknownShape(source, f"its labels, such as {str(labels[0])[:40]!r}, mark no words. {fix}")
        return super().shape(source, rows)

    @classmethod
    def suits(cls, source: Source, rows: Sequence[Row]) -> bool:
        texts, labels = (cls.first_cells(source, rows, role) for role in ("text", "label"))
        return 2 * sum(map(_has_places, texts, labels)) > len(labels)

    @classmethod
    def survey(cls, study: Study, corpus: Corpus) -> Facts:
        if not (
            kinds := sorted({tag[2:] for e in corpus.every_example() for tag in e.values["tags"]} - {""})
        ):
            raise InputError("No row has an entity. Name the right column with --label.")
        tags = ["O", *(f"{prefix}-{kind}" for kind in kinds for prefix in "BI")]
        own = head_classes(load_config(study), "Token")
        if own and (lacking := [tag for tag in tags if tag not in own]):
            logger.warning(
                f"The model's head has the tags {listed(own)}, and lacks {listed(lacking)}, so a new head is "
                "trained. To keep the model's own, use its names for the entities."
            )
        return {"classes": own if set(tags) <= set(own) else tags}

    @classmethod
    def check_examples(cls, facts: Facts, name: str, examples: Sequence[RowExample], metric: Metric) -> None:
        check_labels(name, (tag for example in examples for tag in example.values["tags"]), facts["classes"])

    @classmethod
    def texts(cls, encoder: Any, example: RowExample) -> dict[str, str]:
        return {"prompt": example.values["text"], "reference": _listed(_located(example, _true(example)))}

    @classmethod
    def as_json(cls, encoder: Any, example: RowExample) -> dict[str, Any]:
        values = example.values
        return {
            "input_ids": values["ids"],
            "text": values["text"],
            "entities": _located(example, _true(example)),
        }

    @classmethod
    def load_model(cls, study: Study, facts: Facts, dtype: str) -> Tagger:
        from tunestream.tasks.tagging.model import Tagger

        keeps_head = head_classes(load_config(study), "Token") == facts["classes"]
        return Tagger(study, dtype, facts["classes"], keeps_head=keeps_head, problem_type=None)

    def setup(self) -> dict[str, Any]:
        return {"labels": self.base.classes}

    def uses_dropout(self, hparams: Hyperparameters) -> bool:
        """It soon learns the training set's words by heart, and did a little better with it in each run."""
        return True

    def terms(self, examples: Sequence[RowExample]) -> int:
        return sum(len(range(*example.values["own"])) for example in examples)

    def logits(self, examples: Sequence[RowExample]) -> Tensor:
        wanted = [np.array(example.values["firsts"][slice(*example.values["own"])]) for example in examples]
        return self.base.token_logits(ids_of(examples), wanted)

    def targets(self, examples: Sequence[RowExample]) -> NDArray[np.int64]:
        self.check_examples(self.facts, "A source with no known end", examples, Metric(name="loss"))
        tags = (tag for example in examples for tag in example.values["tags"][slice(*example.values["own"])])
        return np.array([self.base.numbers[tag] for tag in tags], np.int64)

    def split(self, rows: Tensor, examples: Sequence[RowExample]) -> list[Tensor]:
        return list(rows.split([self.terms([example]) for example in examples]))

    def fit_head(self, examples: Sequence[RowExample], micro: MicroBatching) -> Sequence[Tensor]:
        count = sum(tokens <= _PROBED_TOKENS for tokens in accumulate(map(len, examples)))
        return super().fit_head(examples[: count + 1], micro)

    def tags(self, examples: Sequence[RowExample]) -> list[Tensor]:
        """The logits of all of each window, since an entity may reach beyond its own words."""
        wanted = [np.array(example.values["firsts"]) for example in examples]
        return list(self.base.token_logits(ids_of(examples), wanted).split(list(map(len, wanted))))

    def _logits(self, outputs: Outputs, shifts: Any) -> list[Array]:
        pairs = zip(outputs.examples, outputs.of(self.tags), strict=True)
        shape = len(self.base.classes)
        return [
            np.broadcast_to(found + np.array(shifts or 0.0), (len(e.values["tags"]), shape))
            for e, found in pairs
        ]

    def _said(self, outputs: Outputs, shifts: Any) -> list[set[Entity]]:
        return [
            _own(example, [self.base.classes[tag] for tag in logits_WC.argmax(1)])
            for example, logits_WC in zip(outputs.examples, self._logits(outputs, shifts), strict=True)
        ]

    def _counts(self, outputs: Outputs, shifts: Any, true: Sequence[set[Entity]]) -> Array:
        """For each example, how many entities were right, said and true."""
        pairs = zip(self._said(outputs, shifts), true, strict=True)
        return np.array([[len(said & wanted), len(said), len(wanted)] for said, wanted in pairs], float)

    def calibrate(self, validation: Outputs) -> list[float] | None:
        """Entities are rare, so a model that is unsure says O too often for the best F1."""
        if self.base.last_layer.bias is None:
            return None
        true = list(map(_true, validation.examples))

        def shifts(of_o: float) -> list[float]:
            return [of_o * (name == "O") for name in self.base.classes]

        def f1(of_o: float) -> float:
            right, said, wanted = self._counts(validation, shifts(of_o), true).sum(0)
            return float(_F1.of_totals(np.array([2 * right, said + wanted])))

        return shifts(best_shift(f1))

    def statistics(self, outputs: Outputs, metric: Metric) -> ArrayLike:
        if metric.name == "loss":
            return list(map(self._loss, outputs.examples, self._logits(outputs, self.calibration)))
        right, said, true = self._counts(outputs, self.calibration, list(map(_true, outputs.examples))).T
        return np.column_stack(
            [right, {"precision": said, "recall": true}.get(metric.label, (said + true) / 2)]
        )

    def _loss(self, example: RowExample, logits_WC: Array) -> list[float]:
        own_WC, true_W = logits_WC[slice(*example.values["own"])], self.targets([example])
        losses_W = np.logaddexp.reduce(own_WC, axis=1) - own_WC[np.arange(len(true_W)), true_W]
        return [losses_W.sum(), len(true_W)]

    def predict(self, outputs: Outputs) -> list[dict[str, Any]]:
        found = map(_located, outputs.examples, self._said(outputs, self.calibration))
        return [{"answer": _listed(entities), "entities": entities} for entities in found]

    def predict_rows(self, outputs: Outputs, rows: Sequence[slice]) -> list[dict[str, Any]]:
        found = self.predict(outputs)
        return [
            {"prediction": [each for window in found[row] for each in window["entities"]]} for row in rows
        ]

    def guess(self, examples: Sequence[RowExample]) -> list[float]:
        """The logarithm of each tag's share."""
        sizes_C = np.bincount(self.targets(examples), minlength=len(self.base.classes)) + 0.5
        return [float(value) for value in np.log(sizes_C / sizes_C.sum())]

    @classmethod
    def auto_class(cls, described: Description) -> str:
        return "AutoModelForTokenClassification"

    @classmethod
    def loading_code(cls, described: Description, folder: str, **options: Any) -> str:
        settings = f'aggregation_strategy="first", stride={described.setup.max_length // 4}'
        return pipeline_code(cls.pipeline, described, folder, settings)


def _has_places(text: Any, label: Any) -> bool:
    """Whether the label is spans, or has a tag for each word."""
    words, tags = (structure(cell, of_texts=True) for cell in (text, label))
    words, tags = (cell.split() if isinstance(cell, str) else cell for cell in (words, tags))
    if not isinstance(tags, list) or not tags:
        return isinstance(tags, Mapping) and "entities" in tags
    return (
        isinstance(tags[0], Mapping | list | tuple) or isinstance(text, list) or len(tags) == len(words) > 1
    )


def _own(example: RowExample, tags: Sequence[str]) -> set[Entity]:
    """By words, the entities that begin in the window's own words."""
    return {entity for entity in entities_in(tags) if entity.start in range(*example.values["own"])}


def _true(example: RowExample) -> set[Entity]:
    return _own(example, example.values["tags"])


def _located(example: RowExample, entities: set[Entity]) -> list[dict[str, Any]]:
    """By characters of the row's whole text."""
    text, spans, offset = (example.values[key] for key in ("text", "spans", "offset"))
    found = []
    for first, stop, label in sorted(entities):
        words = text[spans[first][0] : (end := spans[stop - 1][1])].lstrip()
        found.append({"start": offset + end - len(words), "end": offset + end, "label": label, "text": words})
    return found


def _listed(entities: Sequence[Mapping[str, Any]]) -> str:
    return "; ".join(f"{entity['text']} ({entity['label']})" for entity in entities)


TASK = Tagging
