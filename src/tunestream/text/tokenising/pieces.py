"""Examples on their way into the columns of a `TokenShard`."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tunestream.text.tokenising.vocabulary import Tokenised


class DraftExample(NamedTuple):
    ids: list[int]
    runs: list[tuple[int, int]]
    """The trained stretches, in order."""
    group: int | None = None
    """For a passage of plain text, its own."""
    chosen_length: int = 0
    label: str = ""


# The texts that a row needs tokenised, and what makes its examples of them. It is in two steps so that the
# texts of many rows go to the tokenizer in one call, which uses every core.
Draft = tuple[list[str], Callable[[Sequence[Tokenised]], list[DraftExample]]]


def token_columns(examples: Sequence[DraftExample]) -> dict[str, pa.Array]:
    ids = pa.array([example.ids for example in examples], pa.list_(pa.int32()))
    trained = np.zeros(len(ids.values), np.uint8)
    for example, offset in zip(examples, ids.offsets.to_pylist(), strict=False):
        for start, stop in example.runs:
            trained[offset + start : offset + stop] = 1
    chosen = pa.array([each.chosen_length or len(each.ids) for each in examples], pa.int32())
    return {
        "input_ids": ids,
        "trained": pa.ListArray.from_arrays(ids.offsets, trained),
        "chosen_length": chosen,
    }
