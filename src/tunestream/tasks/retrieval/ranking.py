"""The metrics of one query's ranking of passages."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from xxhash import xxh32_intdigest

from tunestream.train.scores import Array, Formula

DEPTH = 10


class ByQuery(Formula):
    """A query counts once, however many rows it has."""

    def counted_in(self, examples: Sequence[Any]) -> list[int]:
        first: dict[str, int] = {}
        return [first.setdefault(example.values["query"], index) for index, example in enumerate(examples)]

    def by_example(self, counts: Array) -> Array:
        return np.nan_to_num(super().by_example(counts), nan=1)


BY_QUERY = ByQuery("maximize")


def judge(scores_P: Array, gains_P: Array, passages: Sequence[str]) -> dict[str, Any]:
    """A passage is right from half of the highest gain. Ties fall by chance, or the first would win them."""
    chance = np.random.default_rng(xxh32_intdigest(passages[int(gains_P.argmax())].encode()))
    order = np.lexsort((chance.random(len(scores_P)), -scores_P))
    is_right_P, discounts = (
        gains_P[order] >= gains_P.max() / 2,
        1 / np.log2(2 + np.arange(min(DEPTH, len(order)))),
    )
    ranks, ideal = np.flatnonzero(is_right_P), np.sort(gains_P)[::-1][:DEPTH] @ discounts
    wrong_above = ranks - np.arange(len(ranks))
    found = {
        "ndcg": gains_P[order[:DEPTH]] @ discounts / (ideal or 1),
        "mrr": (ranks[0] < DEPTH) / (ranks[0] + 1),
        "recall": (ranks < DEPTH).mean(),
        "auc": 1 - wrong_above.mean() / max(1, len(order) - len(ranks)),
        "loss": np.logaddexp.reduce(scores_P) - np.logaddexp.reduce(scores_P[order[ranks]]),
    }
    is_scored = np.isfinite(scores_P).all()
    metrics = {name: float(value) if is_scored else np.nan for name, value in found.items()}
    return metrics | {"answer": passages[order[0]], "rank": int(ranks[0]) + 1}
