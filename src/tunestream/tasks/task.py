"""What a task must say for the loop to train it and for trials to be scored."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tunestream.data.examples import Example
from tunestream.train.base_model import BaseModel
from tunestream.train.recipe import Recipe
from tunestream.train.weights import Weights


class Task(ABC):
    uses_dropout = True
    """Whether the base model's own dropout is on in training."""

    def __init__(self, network: BaseModel) -> None:
        self.network = network

    def prepare(self, examples: Sequence[Example], weights: Weights | None) -> None:  # noqa: B027
        """Called before examples are trained on or scored, outside any forward pass."""

    def terms(self, examples: Sequence[Example]) -> int:
        """How many terms a batch's loss is the mean of."""
        return len(examples)

    @abstractmethod
    def summed_loss(self, examples: Sequence[Example], recipe: Recipe) -> Tensor:
        """A sum, so that micro-batches add up to the same gradient however a batch is cut."""

    @abstractmethod
    def counts(self, examples: Sequence[Example], metric: str) -> NDArray[np.float64]:
        """One row an example, whose column totals give the metric: see `Scores`."""
