"""Embeddings for retrieval: a query, its passage, and perhaps negatives.

Each query must pick its passage from all those of the batch (Henderson et al., 2017).
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from tunestream.config.defaults import Scale
from tunestream.data.examples import RowExample
from tunestream.store.records import Description
from tunestream.tasks.retrieval.embedding_task import EmbeddingTask
from tunestream.tasks.retrieval.mining import right_passages
from tunestream.tasks.retrieval.query_task import QueryTask
from tunestream.tasks.retrieval.ranking import BY_QUERY, ByQuery, judge
from tunestream.tasks.retrieval.rows import Pairs
from tunestream.train.scores import Formula

if TYPE_CHECKING:
    from torch import Tensor

    from tunestream.train.microbatch import MicroBatching
    from tunestream.train.outputs import Outputs
    from tunestream.train.weights import Weights


class Embedding(EmbeddingTask, QueryTask):
    name, title, rows = "embed", "embedding queries and passages", Pairs
    metrics: ClassVar[Mapping[str, Formula]] = {
        **dict.fromkeys(("ndcg", "mrr", "recall"), BY_QUERY),
        "loss": ByQuery("minimize"),
    }

    @classmethod
    def default_space(cls, scale: Scale) -> dict[str, Any]:
        return super().default_space(scale) | {"mined_negatives": {"choices": [0, 1], "prior": 0}}

    def backward(
        self, batch: Sequence[RowExample], weights: Weights, micro: MicroBatching, scale: float = 1
    ) -> Tensor:
        """A passage is there once, however many queries have it, and is no negative for any of them."""
        from torch.nn.functional import cross_entropy

        queries, own = ([example.values[key] for example in batch] for key in ("query", "passage"))
        wrong = [text for e in batch for text in self._miner.negatives(e, weights.hparams.mined_negatives)]
        passages, right = list(dict.fromkeys(own + wrong)), right_passages(batch)
        true_Q = np.array([passages.index(passage) for passage in own])
        known = [right[query] | self._miner.right.get(query, set()) for query in queries]
        is_hidden_QP = np.array([[passage in each for passage in passages] for each in known])
        is_hidden_QP[np.arange(len(batch)), true_Q] = False

        def loss(queries_QD: Tensor, passages_PD: Tensor) -> Tensor:
            logits_QP = self.base.scale * queries_QD @ passages_PD.T
            logits_QP = logits_QP.masked_fill(self.base.tensor(is_hidden_QP), -np.inf)
            return scale * cross_entropy(logits_QP, self.base.tensor(true_Q))

        return self.base.backward([(queries, "query"), (passages, "document")], loss, micro)

    def judged(self, examples: Sequence[RowExample], outputs: Outputs) -> dict[str, dict[str, Any]]:
        """Each query searches all passages and negatives of its source's held-out rows."""
        right = right_passages(examples)
        passages = sorted({t for e in examples for t in (e.values["passage"], *e.values["negatives"])})
        numbers, judged = {passage: number for number, passage in enumerate(passages)}, {}
        queries_QD, passages_PD = self.base.embed(
            [([*right], "query"), (passages, "document")], outputs.micro
        )
        for (query, own), query_D in zip(right.items(), queries_QD, strict=True):
            gains_P = np.bincount([numbers[passage] for passage in own], minlength=len(passages))
            scores_P = self.base.scale * (passages_PD @ query_D).double().numpy()
            judged[query] = judge(scores_P, gains_P.astype(float), passages)
        return judged

    @classmethod
    def loading_code(cls, described: Description, folder: str, **options: Any) -> str:
        """Plain `encode` leaves out the prompts that it was trained with."""
        return f"{super().loading_code(described, folder)}  # Use encode_query and encode_document."


TASK = Embedding
