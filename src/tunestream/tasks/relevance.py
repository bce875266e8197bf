"""Reranking with labelled pairs: a query, a passage, and its relevance. The loss is binary cross-entropy."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tunestream.config.scoring import Metric
from tunestream.config.study import Study
from tunestream.data.examples import RowExample
from tunestream.errors import InputError
from tunestream.tasks.formulas import AreaUnderCurve
from tunestream.tasks.retrieval.ranking import BY_QUERY, judge
from tunestream.tasks.retrieval.reranking_task import JoinedPairs, RerankingTask
from tunestream.tasks.retrieval.rows import ScoredPairs
from tunestream.tasks.task import Facts
from tunestream.train.scores import Formula

if TYPE_CHECKING:
    from torch import Tensor

    from tunestream.data.corpus import Corpus
    from tunestream.train.outputs import Outputs


class JudgedPairs(JoinedPairs, ScoredPairs):
    def grouped(self, query: str, passage: str, label: float) -> dict[str, Any]:
        return {"key": query, "links": [passage] * (label > 0)}


class Relevance(RerankingTask):
    name, variant_of, title, rows = "relevance", "rerank", "reranking labelled pairs", JudgedPairs
    metrics: ClassVar[Mapping[str, Formula]] = {
        "auc": AreaUnderCurve("maximize"),
        **dict.fromkeys(("ndcg", "mrr"), BY_QUERY),
        "loss": Formula("minimize"),
    }

    @classmethod
    def survey(cls, study: Study, corpus: Corpus) -> Facts:
        low, high = (pick(e.values["label"] for e in corpus.sample()) for pick in (min, max))
        if low == high:
            raise InputError(
                f"Every pair has the label {low:g}. Add wrong passages, or drop the column to mine them."
            )
        held_out = [found for split in ("validation", "test") for found in corpus.held_out(split).values()]
        return super().survey(study, corpus) | {"low": low, "high": high, "ranks": all(map(_lists, held_out))}

    @classmethod
    def check_examples(cls, facts: Facts, name: str, examples: Sequence[RowExample], metric: Metric) -> None:
        if metric.label in ("ndcg", "mrr") and not _lists(examples):
            raise InputError(
                f"{name} has no query with a better and a worse passage to rank. Use the metric auc."
            )

    @classmethod
    def reported_metrics(cls, facts: Facts) -> list[str]:
        return list(cls.metrics) if facts["ranks"] else ["auc", "loss"]

    def logits(self, examples: Sequence[RowExample]) -> Tensor:
        return self.pair_logits(
            [(example.values["query"], example.values["passage"]) for example in examples]
        )

    def targets(self, examples: Sequence[RowExample]) -> NDArray[np.float32]:
        """From 0 to 1."""
        labels, ends = (
            [example.values["label"] for example in examples],
            [self.facts["low"], self.facts["high"]],
        )
        return np.asarray(np.interp(labels, ends, [0, 1]), np.float32)

    def statistics(self, outputs: Outputs, metric: Metric) -> ArrayLike:
        logits_N, true_N = outputs.of(self.logits)[:, 0].astype(float), self.targets(outputs.examples)
        if metric.name == "auc":
            return np.column_stack([logits_N, true_N >= 0.5])
        if metric.name == "loss":
            return np.column_stack([np.logaddexp(0, logits_N) - true_N * logits_N, np.ones(len(true_N))])
        rows = np.zeros((len(true_N), 2))
        for places in _lists(outputs.examples):
            passages = [outputs.examples[place].values["passage"] for place in places]
            rows[places] = judge(logits_N[places], true_N[places].astype(float), passages)[metric.label], 1
        return rows

    def predict(self, outputs: Outputs) -> list[dict[str, Any]]:
        return [{"answer": f"{logit:.6g}"} for logit in outputs.of(self.logits)[:, 0]]


def _lists(examples: Sequence[RowExample]) -> list[list[int]]:
    """The places of each query's pairs, where their labels differ."""
    places = defaultdict(list)
    for place, example in enumerate(examples):
        places[example.source, example.values["query"]].append(place)
    return [each for each in places.values() if len({examples[place].values["label"] for place in each}) > 1]


TASK = Relevance
