"""Direct preference optimisation: favour the chosen answer more than the base model does."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from tunestream.data.examples import Example
from tunestream.tasks.sft import Supervised, trained_counts
from tunestream.tasks.task import Task
from tunestream.train.base_model import BaseModel
from tunestream.train.device import to_device
from tunestream.train.recipe import Recipe
from tunestream.train.reference import ReferenceTable
from tunestream.train.weights import Weights


class DirectPreference(Task):
    uses_dropout = False  # The reference is computed without it, and noise would pass for a preference.

    def __init__(self, network: BaseModel, reference_file: Path | None = None) -> None:
        super().__init__(network)
        self.reference = ReferenceTable(reference_file)

    def prepare(self, examples: Sequence[Example], weights: Weights | None) -> None:
        if missing := self.reference.missing(examples):
            with torch.no_grad(), weights.detached() if weights else nullcontext(), self.network.running():
                # One pair a pass: rounding must not depend on which trial met the pair first.
                log_odds = torch.cat([self._log_odds([example]) for example in missing])
            self.reference.add(missing, log_odds.tolist())

    def _log_odds(self, examples: Sequence[Example]) -> Tensor:
        """log p(chosen) - log p(rejected). Both answers follow one copy of the prompt: see `Layout`."""
        sides = [side for example in examples for side in (example.tokens, example.rejected) if side]
        parts = self.network.log_probabilities(sides).split(trained_counts(sides))
        sums = torch.stack([part.sum() for part in parts])
        return sums[0::2] - sums[1::2]

    def _margins(self, examples: Sequence[Example]) -> Tensor:
        reference = np.array([self.reference[example] for example in examples], np.float32)
        return self._log_odds(examples) - to_device(reference, self.network.device)

    def summed_loss(self, examples: Sequence[Example], recipe: Recipe) -> Tensor:
        return -F.logsigmoid(recipe.beta * self._margins(examples)).sum()

    def counts(self, examples: Sequence[Example], metric: str) -> NDArray[np.float64]:
        if metric != "preference_accuracy":
            return Supervised(self.network).counts(examples, metric)
        # The margin's sign doesn't depend on beta. Within rounding of 0 it is a tie, and counts half.
        margins = self._margins(examples).cpu().double().numpy()
        wins = np.where(abs(margins) < 1e-3, 0.5, (1 + np.sign(margins)) / 2)
        return np.column_stack([wins, np.ones(len(examples))])
