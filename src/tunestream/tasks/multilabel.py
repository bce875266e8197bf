"""Classification with any number of labels for a text or a pair. The loss is binary cross-entropy."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tunestream.config.scoring import Metric
from tunestream.config.source import Source
from tunestream.config.study import Study
from tunestream.data import columns as usual
from tunestream.data.encoder import Encoding
from tunestream.data.examples import RowExample
from tunestream.data.labels import as_number
from tunestream.data.rows import Row
from tunestream.errors import InputError
from tunestream.store.records import Description
from tunestream.tasks.classifier.head_classes import check_labels, head_classes, in_head_order
from tunestream.tasks.classifier.rows import TextsEncoder, has_pairs, ids_of
from tunestream.tasks.fields import TEXT, TEXT_PAIR, FieldTask, Role, text_in
from tunestream.tasks.formulas import Share
from tunestream.tasks.head_task import HeadTask, best_shift
from tunestream.tasks.task import Facts, pipeline_code
from tunestream.text.shapes import UnknownShape
from tunestream.text.shapes.cells import as_text, is_empty, structure
from tunestream.text.shapes.fields import Record, columns_of, records_in
from tunestream.train.pretrained import load_config
from tunestream.train.scores import Array, Formula

if TYPE_CHECKING:
    from torch import Tensor

    from tunestream.data.corpus import Corpus
    from tunestream.tasks.classifier.model import Classifier
    from tunestream.train.outputs import Outputs

_PROBLEM = "multi_label_classification"
_OWN_THRESHOLD = 30
"""A label with this many validation examples gets a threshold of its own. The others share one."""
_F1 = Share("maximize")


def labels_in(cell: Any) -> list[str]:
    """From a list, from names between commas, or from a 0 or 1 for each class."""
    if is_empty(cell := structure(cell, of_texts=True)):
        return []
    if not isinstance(cell, list | tuple | Mapping):
        cell = re.split("[,;|]", as_text(cell))
    elif isinstance(cell, Mapping) or any(isinstance(label, Mapping | list) for label in cell):
        raise ValueError("its labels are no list of names")
    elif len(cell) > 2 and set(cell) <= {0, 1}:
        cell = np.flatnonzero(cell).tolist()
    return sorted({text_in(label).strip() for label in cell if not is_empty(label)})


class TextsWithLabels(TextsEncoder):
    roles: ClassVar[Mapping[str, Role]] = {
        "text": TEXT,
        "text_pair": TEXT_PAIR,
        "label": Role(
            ("label", "completion"),
            ("labels", "intents", "categories", "classes", "topics", "tags", "genres", *usual.ANY_LABEL),
        ),
    }

    def encode_row(self, row: Record) -> Encoding:
        return self.labelled(row, labels_in(row["label"]))


class MultiLabel(FieldTask, HeadTask[RowExample]):
    name, variant_of, title = "multilabel", "classify", "classification with several labels"
    baseline, rows = "majority answer", TextsWithLabels
    metrics: ClassVar[Mapping[str, Formula]] = {
        "micro_f1": _F1,
        "macro_f1": _F1,
        "accuracy": Formula("maximize"),
        "loss": Formula("minimize"),
    }
    rate_factors, token_ids = (1, 3), staticmethod(ids_of)
    _counted: Sequence[str] = ()

    @classmethod
    def shape(cls, source: Source, rows: Sequence[Row]) -> str:
        cells = [structure(cell, of_texts=True) for cell in cls.first_cells(source, rows)]
        lists = [[as_number(str(x)) for x in (cell if isinstance(cell, list) else [cell])] for cell in cells]
        if any(each and None not in each and any(x and x % 1 for x in each) for each in lists):
            raise UnknownShape(
                source, "its labels are scores, not classes. Name another column with --label."
            )
        if cells and all(cell in ([0, 0], [0, 1], [1, 0], [1, 1]) for cell in cells):
            fix = "Write lists of the classes' names there, with `transform`."
            raise UnknownShape(
                source, f"its labels, such as {cells[0]}, may mark classes or number them. {fix}"
            )
        return super().shape(source, rows)

    @classmethod
    def suits(cls, source: Source, rows: Sequence[Row]) -> bool:
        cells = [structure(cell, of_texts=True) for cell in cls.first_cells(source, rows)]
        lists = [cell for cell in cells if isinstance(cell, list) and len(cell) > 1]
        are_flat = not any(isinstance(item, list | Mapping) for cell in lists for item in cell)
        return bool(lists) and are_flat and not columns_of(records_in(rows)).find(["tokens", "words"])

    @classmethod
    def was_trained_for(cls, study: Study) -> bool:
        return bool(head_classes(config := load_config(study))) and config.problem_type == _PROBLEM

    @classmethod
    def _own_classes(cls, study: Study, labels: Sequence[str]) -> list[str] | None:
        return in_head_order(head_classes(load_config(study)), labels) if cls.was_trained_for(study) else None

    @classmethod
    def survey(cls, study: Study, corpus: Corpus) -> Facts:
        if not (labels := sorted({label for e in corpus.every_example() for label in e.values["label"]})):
            raise InputError("No row has a label. Name the right column with --label.")
        classes = cls._own_classes(study, labels) or labels
        return {"labels": labels, "classes": classes, "text_pairs": has_pairs(corpus.sample())}

    @classmethod
    def check_examples(cls, facts: Facts, name: str, examples: Sequence[RowExample], metric: Metric) -> None:
        check_labels(name, (label for e in examples for label in e.values["label"]), facts["classes"])

    @classmethod
    def texts(cls, encoder: Any, example: RowExample) -> dict[str, str]:
        return {
            "prompt": "\n\n".join(example.values["texts"]),
            "reference": ", ".join(example.values["label"]),
        }

    @classmethod
    def load_model(cls, study: Study, facts: Facts, dtype: str) -> Classifier:
        from tunestream.tasks.classifier.model import Classifier

        keeps_head = cls._own_classes(study, facts["labels"]) == facts["classes"]
        return Classifier(study, dtype, facts["classes"], keeps_head=keeps_head, problem_type=_PROBLEM)

    def setup(self) -> dict[str, Any]:
        return {"labels": self.base.classes}

    def logits(self, examples: Sequence[RowExample]) -> Tensor:
        return self.base.logits(ids_of(examples))

    def targets(self, examples: Sequence[RowExample]) -> NDArray[np.float32]:
        self.check_examples(self.facts, "A source with no known end", examples, Metric(name="loss"))
        true_NC = np.zeros((len(examples), len(self.base.classes)), np.float32)
        for row, example in zip(true_NC, examples, strict=True):
            row[[self.base.numbers[label] for label in example.values["label"]]] = 1
        return true_NC

    def criterion(self, logits_NC: Tensor, targets: Tensor) -> Tensor:
        """Summed over the labels, so that their number doesn't dilute the gradient."""
        from torch.nn.functional import binary_cross_entropy_with_logits

        return binary_cross_entropy_with_logits(logits_NC, targets, reduction="sum") / len(targets)

    def calibrate(self, validation: Outputs) -> list[float] | None:
        """The shifts that put each label's best threshold at 0.5. A decoder's head has no bias for them."""
        if self.base.last_layer.bias is None:
            return None
        logits_NC, true_NC = validation.of(self.logits), self.targets(validation.examples)

        def f1(labels: Any, shift: float) -> float:
            return float(
                _F1.of_totals(_counts(logits_NC[:, labels] + shift > 0, true_NC[:, labels]).sum((0, 2)))
            )

        shared = best_shift(partial(f1, slice(None)))
        sizes = enumerate(true_NC.sum(0))
        return [best_shift(partial(f1, [label])) if n >= _OWN_THRESHOLD else shared for label, n in sizes]

    def _logits(self, outputs: Outputs) -> Array:
        return np.asarray(outputs.of(self.logits) + np.array(self.calibration or 0.0))

    def align(self, studies: Sequence[Facts]) -> None:
        self._counted = sorted({name for facts in studies for name in facts["classes"]})

    def statistics(self, outputs: Outputs, metric: Metric) -> ArrayLike:
        logits_NC, true_NC = self._logits(outputs), self.targets(outputs.examples)
        counts_N2C = _counts(logits_NC > 0, true_NC)
        if metric.name == "micro_f1":
            return np.asarray(counts_N2C.sum(2))
        if metric.name == "macro_f1":
            places = [self.base.numbers.get(name, -1) for name in self._counted or self.base.classes]
            return np.pad(counts_N2C, [(0, 0), (0, 0), (0, 1)])[:, :, places].reshape(len(true_NC), -1)
        losses_N = (np.logaddexp(0, logits_NC) - true_NC * logits_NC).mean(1)
        is_right_N = ((logits_NC > 0) == true_NC).all(1)
        return np.column_stack([losses_N if metric.name == "loss" else is_right_N, np.ones(len(true_NC))])

    def predict(self, outputs: Outputs) -> list[dict[str, Any]]:
        said = [
            {
                self.base.classes[label]: float(1 / (1 + np.exp(-row[label])))
                for label in np.flatnonzero(row > 0)
            }
            for row in self._logits(outputs)
        ]
        return [{"answer": ", ".join(sorted(labels)), "labels": labels} for labels in said]

    def predict_rows(self, outputs: Outputs, rows: Sequence[slice]) -> list[dict[str, Any]]:
        said = (each["labels"] for each in self.predict(outputs))
        return [{"prediction": [*labels], "confidence": [*labels.values()]} for labels in said]

    def guess(self, examples: Sequence[RowExample]) -> list[float]:
        """The logit of each label's share."""
        sizes_C = self.targets(examples).sum(0)
        return [float(value) for value in np.log((sizes_C + 0.5) / (len(examples) - sizes_C + 0.5))]

    @classmethod
    def loading_code(cls, described: Description, folder: str, **options: Any) -> str:
        code = pipeline_code(cls.pipeline, described, folder, "top_k=None, truncation=True")
        return f"{code}  # A label is present above 0.5."


def _counts(said_NC: NDArray[np.bool_], true_NC: NDArray[np.float32]) -> Array:
    return np.stack([2.0 * said_NC * true_NC, said_NC + true_NC], axis=1)


TASK = MultiLabel
