"""Supervised fine-tuning: predict each trained token."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tunestream.data.examples import Example, Tokens
from tunestream.tasks.task import Task
from tunestream.train.recipe import Recipe


def trained_counts(sequences: Sequence[Tokens]) -> list[int]:
    return [int(np.count_nonzero(tokens.trained[1:])) for tokens in sequences]


class Supervised(Task):
    def terms(self, examples: Sequence[Example]) -> int:
        return sum(trained_counts([example.tokens for example in examples]))

    def summed_loss(self, examples: Sequence[Example], recipe: Recipe) -> Tensor:
        return -self.network.log_probabilities([example.tokens for example in examples]).sum()

    def counts(self, examples: Sequence[Example], metric: str) -> NDArray[np.float64]:
        sequences = [example.tokens for example in examples]
        if metric == "token_accuracy":
            values_T = self.network.hits(sequences)
        else:
            values_T = -self.network.log_probabilities(sequences)
        sizes = trained_counts(sequences)
        sums = np.add.reduceat(values_T.cpu().double().numpy(), np.cumsum([0, *sizes[:-1]]))
        return np.column_stack([sums, sizes])
