"""What follows from a classifier's confusion matrix."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tunestream.store.records import ClassReport, Mistake
from tunestream.train.scores import Array, Formula

_MOST_MISTAKES = 10
_MOST_IN_A_MATRIX = 200


class MacroF1(Formula):
    """A row is the predicted class, the true one, and the number of classes."""

    def terms(self, counts: Array) -> Any:
        """It has a ratio for each class, so it is sparse."""
        from scipy.sparse import csr_array

        said, true, classes = counts.astype(np.int64).T
        values = np.concatenate([2.0 * (said == true), np.ones(2 * len(counts))])
        places = np.tile(np.arange(len(counts)), 3), np.concatenate([true, classes + said, classes + true])
        return csr_array((values, places), shape=(len(counts), 2 * classes[0]))

    def by_example(self, counts: Array) -> Array:
        return np.asarray(counts[:, 0] == counts[:, 1], np.float64)


def class_report(
    classes: list[str],
    predictions: Sequence[Mapping[str, Any]],
    split: str,
    thumbnail: Callable[[int], str] | None = None,
) -> ClassReport:
    numbers = {name: number for number, name in enumerate(classes)}
    cells = Counter((numbers[each["reference"]], numbers[each["answer"]]) for each in predictions)
    matrix = ([cells[true, said] for said in numbers.values()] for true in numbers.values())
    ranked = sorted(enumerate(predictions), key=lambda pair: -pair[1]["confidence"])
    wrong = [(index, each) for index, each in ranked if each["answer"] != each["reference"]]
    mistakes = [
        Mistake(
            text=each["prompt"][:500],
            label=each["reference"],
            predicted=each["answer"],
            confidence=each["confidence"],
            **{"thumbnail": thumbnail(index)} if thumbnail else {},
        )
        for index, each in wrong[:_MOST_MISTAKES]
    ]
    return ClassReport(
        split=split,
        labels=classes,
        confusion=list(matrix) if len(classes) <= _MOST_IN_A_MATRIX else None,
        counts=[[*place, count] for place, count in sorted(cells.items())],
        mistakes=mistakes,
    )
