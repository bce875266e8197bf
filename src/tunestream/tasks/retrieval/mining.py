"""Hard negatives: the passages of other rows that share the most words with a query.

They are found by BM25 (Robertson and Zaragoza, 2009), which takes no model, so every trial gets the same.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from tunestream.data.examples import RowExample
from tunestream.tasks.fields import FieldEncoder

_SATURATION, _LENGTH_WEIGHT = 1.2, 0.75


def right_passages(examples: Sequence[RowExample]) -> dict[str, set[str]]:
    """By query."""
    found = defaultdict(set)
    for example in examples:
        found[example.values["query"]].add(example.values["passage"])
    return found


class Miner:
    def __init__(self, examples: Sequence[RowExample], encoder: FieldEncoder) -> None:
        from scipy.sparse import csr_array

        self._encoder, self.right = encoder, right_passages(examples)
        self._passages = sorted({example.values["passage"] for example in examples})
        tokens = encoder.ids(self._passages)
        lengths_P = np.array([len(ids) for ids in tokens])
        places = np.concatenate(tokens), np.repeat(np.arange(len(tokens)), lengths_P)
        self._weights_VP = weights = csr_array(
            (np.ones(len(places[0])), places), (len(encoder.tokenizer), len(tokens))
        )
        holders = np.repeat(np.diff(weights.indptr), np.diff(weights.indptr))
        norms = 1 - _LENGTH_WEIGHT + _LENGTH_WEIGHT * lengths_P[weights.indices] / lengths_P.mean()
        weights.data = (
            np.log((len(tokens) + 1) / (holders + 0.5)) * weights.data / (weights.data + _SATURATION * norms)
        )

    def negatives(self, example: RowExample, count: int) -> list[str]:
        """Its own, and `count` more."""
        query, own = example.values["query"], example.values["negatives"]
        if not count:
            return list(own)
        taken = {example.values["passage"], *own, *self.right.get(query, ())}
        scores_P = self._weights_VP[self._encoder.ids([query])[0]].sum(0)
        best = (self._passages[index] for index in np.argsort(-scores_P, kind="stable")[: count + len(taken)])
        return [*own, *[passage for passage in best if passage not in taken][:count]]
