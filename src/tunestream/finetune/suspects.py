"""Before the search: the training rows that look wrong, so that it can try leaving them out.

A task's critic scores a sample of the rows, and decoys that it has made wrong on purpose. Hardly any right
row scores like the worse decoys, so the rows that do give the share of wrong ones (Storey, 2002).
"""

import logging
import math
from collections.abc import Iterator
from itertools import islice

import numpy as np

from tunestream import wording
from tunestream.data.examples import Example
from tunestream.finetune.context import TrainingContext
from tunestream.search.dimensions import Array
from tunestream.store.records import SuspectRow
from tunestream.tasks.task import Critic

logger = logging.getLogger("tunestream")

_LEAST_SHARE, _MOST_SHARE = 0.03, 0.7
"""Of the rows, in the decoys' tail. Above the second, the critic can't tell right rows from wrong ones."""
_FLATNESS = 0.6
_LEAST_GROUPS = 48
_AT_ONCE, _QUOTED, _QUOTED_CHARACTERS = 1024, 20, 300


def threshold(scores: Array, decoys: Array, harm: float = 3) -> float:
    """Above it, rows are better left out. It is infinite unless some are wrong beyond doubt."""
    tail = float(np.clip(64 / len(scores), 0.1, 0.25))
    count, expected = (scores > np.quantile(decoys, 1 - tail)).sum(), tail * len(scores)
    error = 2 * math.sqrt(count)
    is_blind = count + error > _MOST_SHARE * expected and np.median(scores) > np.quantile(decoys, 0.01)
    if count - error < _LEAST_SHARE * expected or is_blind:
        return math.inf
    # Wrong rows spread as decoys do. Rows that are merely hard thin out toward the worst decoys.
    if count / expected < _FLATNESS * 2 * (scores > np.median(decoys)).mean():
        return math.inf
    cuts = np.sort(scores)
    wrong = count / expected * (1 - np.searchsorted(np.sort(decoys), cuts, "right") / len(decoys))
    right = 1 - np.searchsorted(cuts, cuts, "right") / len(cuts) - wrong
    half = len(cuts) // 2  # Most rows stay.
    return float(cuts[half + np.argmax((harm * wrong - right)[half:])])


def find_suspects(context: TrainingContext) -> list[SuspectRow]:
    """The most suspect first. All rows are read only if the sample has some."""
    sample = context.task.training_sample()
    is_varied = len({example.group for example in sample}) >= _LEAST_GROUPS
    critic = context.task.critic(sample, context.micro) if is_varied else None
    if not critic or (cut := threshold(critic.scores, critic.decoys, critic.harm)) == math.inf:
        return []
    logger.info("Some training rows look wrong, so all are checked.")
    decoys, found = np.sort(critic.decoys), {}
    for row, example, score in _scored_rows(context, critic):
        if score > cut:
            found[example.source, row] = score, example
    suspects: list[SuspectRow] = []
    for (source, row), (score, example) in sorted(found.items(), key=lambda item: -item[1][0]):
        texts = context.task.texts(context.encoder, example) if len(suspects) < _QUOTED else {}
        quotes = {key: texts[key][-_QUOTED_CHARACTERS:] for key in ("prompt", "reference") if texts}
        rank = round(float(np.searchsorted(decoys, score) / len(decoys)), 3)
        suspects.append(SuspectRow(source=source, row=row, score=rank, **quotes))
    logger.info("Suspects: %s.", wording.counted(len(suspects), "row"))
    return suspects


def _scored_rows(context: TrainingContext, critic: Critic) -> Iterator[tuple[int, Example, float]]:
    for source in (name for name, tokens in context.sizes.tokens.items() if tokens):
        given = set(context.study.train.leave_out.get(source, ()))
        rows = (each for each in context.corpus.training_rows(source) if each[0] not in given)
        while part := list(islice(rows, _AT_ONCE)):
            scores = critic.score([example for _, example in part])
            yield from ((row, example, score) for (row, example), score in zip(part, scores, strict=True))
