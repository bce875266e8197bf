"""Direct preference optimisation: favour the chosen answer more than the base model does."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from tunestream.config.defaults import Scale, learning_rates
from tunestream.config.hyperparameters import Hyperparameters
from tunestream.config.scoring import Direction
from tunestream.tasks.sft import Supervised, trained_counts
from tunestream.text.examples import Example, ExampleKind
from tunestream.train.reference import ReferenceTable
from tunestream.train.task import Task

if TYPE_CHECKING:
    from torch import Tensor

    from tunestream.train.base_model import BaseModel
    from tunestream.train.weights import Weights


class DirectPreference(Task):
    name, title = "dpo", "preference tuning (DPO)"
    reads = ExampleKind.PREFERENCE
    metrics: ClassVar[Mapping[str, Direction]] = {"preference_accuracy": "maximize", **Supervised.metrics}

    @classmethod
    def default_space(cls, scale: Scale) -> dict[str, Any]:
        return super().default_space(scale) | {
            "learning_rate": learning_rates(scale, factor=0.1),
            "beta": {"low": 0.01, "high": 0.5, "log": True, "prior": 0.1},
        }

    def __init__(self, base: BaseModel, folder: Path | None = None) -> None:
        super().__init__(base)
        # In 16 bits, rounding differs from batch to batch by more than a trained model's margins do at first.
        is_rounded = base.dtype.itemsize < 4
        self.reference = ReferenceTable(
            folder and folder / "reference.db", base.fingerprint, by_batch=is_rounded
        )

    def uses_dropout(self, hparams: Hyperparameters) -> bool:
        """The reference is computed without it, and noise would pass for a preference."""
        return False

    def prepare(self, examples: Sequence[Example], weights: Weights | None) -> None:
        import torch

        def compute(passes: list[Sequence[Example]]) -> list[float]:
            with torch.no_grad(), weights.detached() if weights else nullcontext(), self.base.running():
                return torch.cat([self.log_odds(each) for each in passes]).tolist()

        self.reference.fill(examples, compute)

    def prepare_scoring(self, examples: Sequence[Example], metric: str, weights: Weights | None) -> None:
        if metric == "preference_accuracy":
            self.prepare(examples, weights)

    def log_odds(self, examples: Sequence[Example]) -> Tensor:
        """log p(chosen) - log p(rejected). Both answers follow one copy of the prompt: see `PrefixTree`."""
        import torch

        sides = [side for example in examples for side in (example.tokens, example.rejected) if side]
        parts = self.base.log_probabilities(sides).split(trained_counts(sides))
        sums = torch.stack([part.sum() for part in parts])
        return sums[0::2] - sums[1::2]

    def _margins(self, examples: Sequence[Example]) -> Tensor:
        reference = np.array(self.reference[examples], np.float32)
        return self.log_odds(examples) - self.base.tensor(reference)

    def summed_loss(self, examples: Sequence[Example], hparams: Hyperparameters) -> Tensor:
        from torch.nn.functional import logsigmoid

        return -logsigmoid(hparams.beta * self._margins(examples)).sum()

    def counts(self, examples: Sequence[Example], metric: str) -> NDArray[np.float64]:
        if metric != "preference_accuracy":
            return Supervised(self.base).counts(examples, metric)
        return win_counts(self._margins(examples).cpu().double().numpy())


def win_counts(margins: NDArray[np.float64]) -> NDArray[np.float64]:
    """The margin's sign doesn't depend on beta. Within rounding of 0 it is a tie, and counts half."""
    wins = np.where(abs(margins) < 1e-3, 0.5, (1 + np.sign(margins)) / 2)
    return np.column_stack([wins, np.ones(len(margins))])


TASK = DirectPreference
