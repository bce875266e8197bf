"""Reranking: a query, its passage, and perhaps negatives.

A cross-encoder must pick the passage from among hard negatives (Gao et al., 2021).
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from tunestream.config.defaults import Scale, batch_sizes
from tunestream.config.hyperparameters import Hyperparameters
from tunestream.data.examples import RowExample
from tunestream.tasks.retrieval.mining import Miner
from tunestream.tasks.retrieval.query_task import QueryTask
from tunestream.tasks.retrieval.ranking import BY_QUERY, ByQuery, judge
from tunestream.tasks.retrieval.reranking_task import JoinedPairs, RerankingTask
from tunestream.train.scores import Formula

if TYPE_CHECKING:
    from torch import Tensor

    from tunestream.train.microbatch import MicroBatching
    from tunestream.train.outputs import Outputs

MINED, CANDIDATES = 3, 10
"""A query's negatives in training by default, and all of its passages in scoring."""
_PROBED = 512


class Candidates(JoinedPairs):
    def measured(self, query: str, passages: list[str]) -> dict[str, Any]:
        """Mined negatives count as passages of the same length."""
        found = super().measured(query, passages)
        return found | {"cost": found["cost"] * (len(passages) + MINED) // len(passages)}


class Reranking(RerankingTask, QueryTask):
    name, title, rows = "rerank", "reranking", Candidates
    metrics: ClassVar[Mapping[str, Formula]] = {
        **dict.fromkeys(("ndcg", "mrr", "auc"), BY_QUERY),
        "loss": ByQuery("minimize"),
    }
    sequences, scoring_work = 1 + MINED, 0.45 * CANDIDATES / (1 + MINED)

    @classmethod
    def default_space(cls, scale: Scale) -> dict[str, Any]:
        return super().default_space(scale) | {"batch_size": batch_sizes(scale), "mined_negatives": MINED}

    def _pairs(self, example: RowExample, mined: int) -> list[tuple[str, str]]:
        passages = example.values["passage"], *self._miner.negatives(example, mined)
        return [(example.values["query"], passage) for passage in passages]

    def summed_loss(self, examples: Sequence[RowExample], hparams: Hyperparameters) -> Tensor:
        import torch

        lists = [self._pairs(example, hparams.mined_negatives) for example in examples]
        logits = self.pair_logits([pair for pairs in lists for pair in pairs])[:, 0]
        return -torch.stack([each.log_softmax(0)[0] for each in logits.split(list(map(len, lists)))]).sum()

    # A new head is fitted to tell each passage from one negative.

    def fit_head(self, examples: Sequence[RowExample], micro: MicroBatching) -> Sequence[Tensor]:
        return super().fit_head(examples[:_PROBED], micro)

    def logits(self, examples: Sequence[RowExample]) -> Tensor:
        return self.pair_logits([self._pairs(example, 1)[end] for example in examples for end in (0, -1)])

    def targets(self, examples: Sequence[RowExample]) -> NDArray[np.float32]:
        return np.tile(np.array([1, 0], np.float32), len(examples))

    def split(self, rows: Tensor, examples: Sequence[RowExample]) -> list[Tensor]:
        return list(rows.split(2))

    def judged(self, examples: Sequence[RowExample], outputs: Outputs) -> dict[str, dict[str, Any]]:
        """A query that has no negatives gets those that BM25 finds among its source's held-out passages."""
        miner, wrong = Miner(examples, self._encoder), dict[str, set[str]]()
        for example in examples:
            mined = 0 if example.values["negatives"] else CANDIDATES - 1
            wrong.setdefault(example.values["query"], set()).update(miner.negatives(example, mined))
        lists = {query: sorted(own | wrong[query]) for query, own in miner.right.items()}
        logits = iter(self._scores([(q, p) for q, each in lists.items() for p in each], outputs))
        return {
            query: judge(np.fromiter(logits, float, len(passages)), gains_P, passages)
            for query, passages in lists.items()
            for gains_P in [np.array([float(p in miner.right[query]) for p in passages])]
        }


TASK = Reranking
