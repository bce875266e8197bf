"""Text classification, with an encoder or a decoder."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from tunestream.config.defaults import Scale, batch_sizes, learning_rates
from tunestream.config.hyperparameters import Hyperparameters
from tunestream.config.scoring import Direction
from tunestream.errors import InputError, suggest
from tunestream.text.examples import Example, ExampleKind
from tunestream.train.task import Task

if TYPE_CHECKING:
    from torch import Tensor

    from tunestream.train.base_model import BaseModel


class Classification(Task):
    name, title = "classify", "text classification"
    reads = ExampleKind.LABELLED
    metrics: ClassVar[Mapping[str, Direction]] = {
        "loss": "minimize",
        "accuracy": "maximize",
        "macro_f1": "maximize",
    }
    suggested_model = "distilbert/distilbert-base-uncased"

    @classmethod
    def default_space(cls, scale: Scale) -> dict[str, Any]:
        # A fitted head leaves the adapters little to learn, and a high rate soon undoes it.
        rates = learning_rates(scale, factor=1 if scale.method == "full" else 1 / 3)
        return super().default_space(scale) | {
            "learning_rate": rates,
            "batch_size": batch_sizes(scale, usual=16),
            "head_init": "probe",
        }

    def __init__(self, base: BaseModel, folder: Path | None = None) -> None:
        super().__init__(base)
        self._numbers: dict[str | None, int] = {label: i for i, label in enumerate(base.labels)}

    def uses_dropout(self, hparams: Hyperparameters) -> bool:
        """A fitted head magnifies small differences between features, and so dropout's noise too."""
        return hparams.head_init != "probe" or self.base.new_head is None

    def _predict(self, examples: Sequence[Example]) -> tuple[Tensor, Tensor]:
        for example in examples:
            if example.label not in self._numbers:
                advice = suggest(str(example.label), self.base.labels)
                raise InputError(
                    f'{example.source}: the label "{example.label}" is new to this study. {advice}'
                )
        classes = np.array([self._numbers[example.label] for example in examples], np.int64)
        logits_BC = self.base.class_logits([example.tokens.ids for example in examples])
        return logits_BC, self.base.tensor(classes)

    def summed_loss(self, examples: Sequence[Example], hparams: Hyperparameters) -> Tensor:
        import torch.nn.functional as F

        return F.cross_entropy(*self._predict(examples), reduction="sum")

    def counts(self, examples: Sequence[Example], metric: str) -> NDArray[np.float64]:
        logits_BC, classes_B = self._predict(examples)
        return counts_of(logits_BC.cpu(), classes_B.cpu(), metric)


def counts_of(logits_BC: Tensor, classes_B: Tensor, metric: str) -> NDArray[np.float64]:
    import torch.nn.functional as F

    if metric == "macro_f1":
        classes = np.full(len(classes_B), logits_BC.shape[1], np.float64)
        return np.column_stack([logits_BC.argmax(1).numpy(), classes_B.numpy(), classes])
    if metric == "accuracy":
        values_B = logits_BC.argmax(1) == classes_B
    else:
        values_B = F.cross_entropy(logits_BC, classes_B, reduction="none")
    return np.column_stack([values_B.double().numpy(), np.ones(len(classes_B))])


TASK = Classification
