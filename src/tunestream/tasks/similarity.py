"""Embeddings for similarity: a pair of texts and a score.

Of two pairs in a batch, the one with the higher score must be the more alike (CoSENT: Su, 2022).
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from tunestream.config.scoring import Metric
from tunestream.data.examples import RowExample
from tunestream.tasks.formulas import Spearman
from tunestream.tasks.retrieval.embedding_task import EmbeddingTask
from tunestream.tasks.retrieval.rows import ScoredPairs
from tunestream.train.scores import Array, Formula

if TYPE_CHECKING:
    from torch import Tensor

    from tunestream.tasks.retrieval.embedder import Texts
    from tunestream.train.microbatch import MicroBatching
    from tunestream.train.outputs import Outputs
    from tunestream.train.weights import Weights


class Similarity(EmbeddingTask):
    name, variant_of, title, rows = "similarity", "embed", "embedding scored pairs", ScoredPairs
    roles = None, None
    metrics: ClassVar[Mapping[str, Formula]] = {"spearman": Spearman("maximize")}

    def backward(
        self, batch: Sequence[RowExample], weights: Weights, micro: MicroBatching, scale: float = 1
    ) -> Tensor:
        import torch

        labels_B = np.array([example.values["label"] for example in batch])
        is_lower_BB = self.base.tensor(labels_B[:, None] < labels_B)

        def loss(first_BD: Tensor, second_BD: Tensor) -> Tensor:
            logits_B = self.base.scale * (first_BD * second_BD).sum(1)
            excess_BB = (logits_B[:, None] - logits_B).masked_fill(~is_lower_BB, -np.inf)
            return scale * torch.cat([logits_B.new_zeros(1), excess_BB.flatten()]).logsumexp(0)

        return self.base.backward(_sides(batch), loss, micro)

    def _similarities(self, outputs: Outputs) -> Array:
        sides = _sides(outputs.examples)
        first_ND, second_ND = outputs.once("vectors", lambda _: self.base.embed(sides, outputs.micro))
        return (first_ND * second_ND).sum(1).double().numpy()

    def statistics(self, outputs: Outputs, metric: Metric) -> ArrayLike:
        return np.column_stack([self._similarities(outputs), [e.values["label"] for e in outputs.examples]])

    def predict(self, outputs: Outputs) -> list[dict[str, Any]]:
        return [{"answer": f"{value:.6g}"} for value in self._similarities(outputs)]


def _sides(examples: Sequence[RowExample]) -> list[Texts]:
    return [([example.values[key] for example in examples], None) for key in ("query", "passage")]


TASK = Similarity
