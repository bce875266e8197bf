"""What a study works out about its data once, and stores: splits, sizes and labels."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NotRequired, TypedDict

from tunestream.data import remarks
from tunestream.data.content import Content
from tunestream.data.holdout import choose_holdout
from tunestream.data.survey import Survey


class Size(TypedDict):
    """Of a source's training split."""

    examples: int
    tokens: int
    known: bool
    """If not, it is the size of the part that was read."""


class SplitPlan(TypedDict):
    held_out: dict[str, list[int]]
    sizes: dict[str, Size]
    labels: list[str]
    modes: NotRequired[dict[str, str]]
    """By role and name, as in "data/support". Release 0.1.0 had none, and sampled in another way."""
    content: NotRequired[dict[str, Content]]
    samples: NotRequired[dict[str, str]]
    """Of sources that can't be hashed, such as generators: a hash of the prompts in their samples."""
    reading: NotRequired[int]
    """Release 0.1.0 had none. It read some rows in another way, and held out without regard to classes."""
    text_pairs: NotRequired[bool]


def make_plan(surveys: Sequence[Survey], splits: Sequence[str], excluded: Collection[int]) -> SplitPlan:
    labelled = sorted(pair for survey in surveys for pair in survey.labelled())
    counts = Counter(label for _, label in labelled)
    # A group with several labels stands for its rarest.
    classes = dict(sorted(labelled, key=lambda pair: -counts[pair[1]]))
    held_out = choose_holdout({survey.name: survey.groups() for survey in surveys}, splits, excluded, classes)
    held = {group for groups in held_out.values() for group in groups}
    noted = {kind for survey in surveys for shard in survey.shards for _, kind in shard.remarks}
    return {
        "held_out": held_out,
        "sizes": {survey.name: _training_size(survey, held) for survey in surveys},
        "labels": sorted(counts),
        "reading": 3,
        "text_pairs": remarks.TEXT_PAIRS in noted,
    }


def _training_size(survey: Survey, held: set[int]) -> Size:
    lengths = [len(example) for example in survey.sampled(held)]
    return {
        "examples": survey.examples - len(lengths),
        "tokens": survey.tokens - sum(lengths),
        "known": survey.sized,
    }
