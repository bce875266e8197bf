"""Text classification, with an encoder or a decoder."""

from collections.abc import Sequence

import numpy as np
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from tunestream.data.examples import Example
from tunestream.errors import InputError, suggest
from tunestream.tasks.task import Task
from tunestream.train.base_model import BaseModel
from tunestream.train.device import to_device
from tunestream.train.recipe import Recipe


class Classification(Task):
    def __init__(self, network: BaseModel) -> None:
        super().__init__(network)
        self._numbers: dict[str | None, int] = {label: i for i, label in enumerate(network.labels)}

    def _predict(self, examples: Sequence[Example]) -> tuple[Tensor, Tensor]:
        for example in examples:
            if example.label not in self._numbers:
                advice = suggest(str(example.label), self.network.labels)
                raise InputError(
                    f'{example.source}: the label "{example.label}" is new to this study. {advice}'
                )
        classes = np.array([self._numbers[example.label] for example in examples], np.int64)
        logits_BC = self.network.class_logits([example.tokens.ids for example in examples])
        return logits_BC, to_device(classes, self.network.device)

    def summed_loss(self, examples: Sequence[Example], recipe: Recipe) -> Tensor:
        return F.cross_entropy(*self._predict(examples), reduction="sum")

    def counts(self, examples: Sequence[Example], metric: str) -> NDArray[np.float64]:
        logits_BC, classes_B = (tensor.cpu() for tensor in self._predict(examples))
        if metric == "macro_f1":
            said, true = (F.one_hot(c, logits_BC.shape[1]).numpy() for c in (logits_BC.argmax(1), classes_B))
            return np.hstack([2 * said * true, said + true]).astype(np.float64)
        if metric == "accuracy":
            values_B = logits_BC.argmax(1) == classes_B
        else:
            values_B = F.cross_entropy(logits_BC, classes_B, reduction="none")
        return np.column_stack([values_B.double().numpy(), np.ones(len(examples))])
