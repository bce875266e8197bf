"""Regression: a text or a pair, and a number. The loss is the squared error in standard deviations."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tunestream.config.scoring import Metric
from tunestream.config.source import Source
from tunestream.config.study import Study
from tunestream.data.encoder import Encoding
from tunestream.data.examples import RowExample
from tunestream.data.rows import Row
from tunestream.errors import InputError
from tunestream.store.records import Description
from tunestream.tasks.classifier.head_classes import head_classes
from tunestream.tasks.classifier.rows import TextsEncoder, has_pairs, ids_of
from tunestream.tasks.fields import SCORE, TEXT, TEXT_PAIR, FieldTask, Role, number_in
from tunestream.tasks.formulas import Explained, Spearman
from tunestream.tasks.head_task import HeadTask
from tunestream.tasks.task import Facts, pipeline_code
from tunestream.text.shapes.fields import Record
from tunestream.train.pretrained import load_config
from tunestream.train.scores import Array, Formula

if TYPE_CHECKING:
    from torch import Tensor

    from tunestream.data.corpus import Corpus
    from tunestream.tasks.classifier.model import Classifier
    from tunestream.train.outputs import Outputs


class ScoredTexts(TextsEncoder):
    roles: ClassVar[Mapping[str, Role]] = {"text": TEXT, "text_pair": TEXT_PAIR, "label": SCORE}

    def encode_row(self, row: Record) -> Encoding:
        return self.labelled(row, number_in(row["label"]))


class Regression(FieldTask, HeadTask[RowExample]):
    """The loaded head answers in standard deviations from the mean, so that one rate suits any unit."""

    name, title, baseline, rows = "regress", "regression", "mean", ScoredTexts
    metrics: ClassVar[Mapping[str, Formula]] = {
        "rmse": Formula("minimize", finish=np.sqrt),
        "mae": Formula("minimize"),
        "r2": Explained("maximize"),
        "spearman": Spearman("maximize"),
    }
    penalties = 10, 1, 1e-1, 1e-2, 1e-3
    token_ids = staticmethod(ids_of)

    @classmethod
    def shape(cls, source: Source, rows: Sequence[Row]) -> str:
        cls.first_numbers(source, rows)
        return super().shape(source, rows)

    @classmethod
    def suits(cls, source: Source, rows: Sequence[Row]) -> bool:
        return len(cls.first_numbers(source, rows)) > 2

    @classmethod
    def was_trained_for(cls, study: Study) -> bool:
        return len(head_classes(config := load_config(study))) == 1 and config.problem_type == "regression"

    @classmethod
    def survey(cls, study: Study, corpus: Corpus) -> Facts:
        labels_N = _labels(sample := corpus.sample())
        if labels_N.min() == labels_N.max():
            raise InputError(f"Every row has the label {labels_N[0]:g}. Name the right column with --label.")
        return {
            "mean": float(labels_N.mean()),
            "spread": float(labels_N.std()),
            "text_pairs": has_pairs(sample),
        }

    @classmethod
    def texts(cls, encoder: Any, example: RowExample) -> dict[str, str]:
        return {
            "prompt": "\n\n".join(example.values["texts"]),
            "reference": f"{example.values['label']:.15g}",
        }

    @classmethod
    def load_model(cls, study: Study, facts: Facts, dtype: str) -> Classifier:
        from tunestream.tasks.classifier.model import Classifier

        base = Classifier(
            study, dtype, ["score"], keeps_head=cls.was_trained_for(study), problem_type="regression"
        )
        if not base.new_head:
            layer = base.last_layer
            standardised = {layer.weight: layer.weight / facts["spread"]}
            if layer.bias is not None:
                standardised[layer.bias] = (layer.bias - facts["mean"]) / facts["spread"]
            base.rewrite(standardised)
        return base

    @property
    def _centre(self) -> float:
        """A decoder's head has no bias to take the mean."""
        return 0.0 if self.base.last_layer.bias is None else float(self.facts["mean"])

    def folded(self, weight_CD: Tensor, bias_C: Tensor) -> tuple[Tensor, Tensor]:
        return weight_CD * self.facts["spread"], bias_C * self.facts["spread"] + self._centre

    def logits(self, examples: Sequence[RowExample]) -> Tensor:
        return self.base.logits(ids_of(examples))

    def targets(self, examples: Sequence[RowExample]) -> NDArray[np.float32]:
        return np.asarray((_labels(examples) - self._centre) / self.facts["spread"], np.float32)

    def criterion(self, logits_NC: Tensor, targets: Tensor) -> Tensor:
        return (logits_NC[:, 0] - targets).square().mean()

    def _said(self, outputs: Outputs) -> Array:
        return np.asarray(outputs.of(self.logits)[:, 0].astype(float) * self.facts["spread"] + self._centre)

    def statistics(self, outputs: Outputs, metric: Metric) -> ArrayLike:
        said_N, true_N = self._said(outputs), _labels(outputs.examples)
        if metric.name in ("r2", "spearman"):
            return np.column_stack([said_N, true_N])
        return np.column_stack([abs(said_N - true_N) ** (1 + (metric.name == "rmse")), np.ones(len(true_N))])

    def predict(self, outputs: Outputs) -> list[dict[str, Any]]:
        return [{"answer": f"{value:.6g}"} for value in self._said(outputs)]

    def predict_rows(self, outputs: Outputs, rows: Sequence[slice]) -> list[dict[str, Any]]:
        return [{"prediction": value} for value in self._said(outputs).tolist()]

    def guess(self, examples: Sequence[RowExample]) -> list[float]:
        return [float(self.targets(examples).mean())]

    @classmethod
    def loading_code(cls, described: Description, folder: str, **options: Any) -> str:
        return pipeline_code(cls.pipeline, described, folder, 'function_to_apply="none", truncation=True')


def _labels(examples: Sequence[RowExample]) -> Array:
    return np.array([example.values["label"] for example in examples], float)


TASK = Regression
