"""What a task must say for a study to read its rows, train on them and score the result.

Commands that load no model use the class, so a task's file imports torch only inside its methods.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from tunestream.config.hyperparameters import Hyperparameters, Scale, default_space
from tunestream.config.scoring import Direction
from tunestream.text.examples import Example, ExampleKind

if TYPE_CHECKING:
    from torch import Tensor

    from tunestream.train.base_model import BaseModel
    from tunestream.train.weights import Weights


class Task(ABC):
    name: ClassVar[str]
    """The value of a study's `task`, and the name of its file under tasks/."""
    title: ClassVar[str]
    """For the model card."""
    reads: ClassVar[ExampleKind] = ExampleKind.COMPLETION
    metrics: ClassVar[Mapping[str, Direction]]
    """Those that `counts` gives. The first is the default."""
    suggested_model: ClassVar[str] = "HuggingFaceTB/SmolLM2-135M-Instruct"

    @classmethod
    def default_space(cls, scale: Scale) -> dict[str, Any]:
        return default_space(scale)

    @classmethod
    def classifies(cls) -> bool:
        """Whether it trains a classification head. Otherwise it trains a language model."""
        return cls.reads == ExampleKind.LABELLED

    def __init__(self, base: BaseModel, folder: Path | None = None) -> None:
        """`folder` is where a task may keep what it computes once a study."""
        self.base = base

    def prepare(self, examples: Sequence[Example], weights: Weights | None) -> None:  # noqa: B027
        """Called before a micro-batch is trained on, outside any forward pass."""

    def prepare_scoring(self, examples: Sequence[Example], metric: str, weights: Weights | None) -> None:  # noqa: B027
        """The same before they are scored."""

    def uses_dropout(self, hparams: Hyperparameters) -> bool:
        """Whether the base model's own dropout is on in training."""
        return True

    def terms(self, examples: Sequence[Example]) -> int:
        """How many terms a batch's loss is the mean of."""
        return len(examples)

    @abstractmethod
    def summed_loss(self, examples: Sequence[Example], hparams: Hyperparameters) -> Tensor:
        """A sum, so that micro-batches add up to the same gradient however a batch is cut."""

    @abstractmethod
    def counts(self, examples: Sequence[Example], metric: str) -> NDArray[np.float64]:
        """One row an example, whose column totals give the metric: see `Scores`."""
