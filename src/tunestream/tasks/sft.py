"""Supervised fine-tuning: predict each trained token."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from numpy.typing import NDArray

from tunestream.config.hyperparameters import Hyperparameters
from tunestream.config.scoring import ANSWER_METRICS, Direction
from tunestream.text.examples import Example, Tokens
from tunestream.train.task import Task

if TYPE_CHECKING:
    from torch import Tensor


def trained_counts(sequences: Sequence[Tokens]) -> list[int]:
    return [int(np.count_nonzero(tokens.trained[1:])) for tokens in sequences]


class Supervised(Task):
    name, title = "sft", "supervised fine-tuning"
    metrics: ClassVar[Mapping[str, Direction]] = {
        "loss": "minimize",
        "perplexity": "minimize",
        "bits_per_byte": "minimize",
        "token_accuracy": "maximize",
        **dict.fromkeys(ANSWER_METRICS, "maximize"),
    }

    def terms(self, examples: Sequence[Example]) -> int:
        return sum(trained_counts([example.tokens for example in examples]))

    def summed_loss(self, examples: Sequence[Example], hparams: Hyperparameters) -> Tensor:
        return -self.base.log_probabilities([example.tokens for example in examples]).sum()

    def counts(self, examples: Sequence[Example], metric: str) -> NDArray[np.float64]:
        sequences = [example.tokens for example in examples]
        if metric == "token_accuracy":
            values_T = self.base.hits(sequences)
        else:
            values_T = -self.base.log_probabilities(sequences)
        sizes = trained_counts(sequences)
        sums = np.add.reduceat(values_T.cpu().double().numpy(), np.cumsum([0, *sizes[:-1]]))
        return np.column_stack([sums, sizes])


TASK = Supervised
