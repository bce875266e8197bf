"""The built-in metrics of a generated answer. Each gives one row of counts: see `Scores`."""

import logging
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

logger = logging.getLogger("tunestream")

CORPUS_LEVEL = ("bleu", "chrf")
"""Their rows are sacrebleu's n-gram statistics, which are summed before a score is computed."""


@cache
def _sacrebleu(name: str, sentence: bool = False) -> Any:
    from sacrebleu import BLEU, CHRF

    return BLEU(effective_order=sentence) if name == "bleu" else CHRF()


def _statistics(name: str, answer: str, reference: str) -> list[float]:
    # sacrebleu has no public call for chrF's statistics. Its own significance tests use these two.
    return list(_sacrebleu(name)._extract_corpus_statistics([answer], [[reference]])[0])


def from_statistics(name: str, totals: NDArray[np.float64], *, sentence: bool = False) -> NDArray[np.float64]:
    """Leading axes are kept. A lone `sentence` is not scored 0 for being under four words long."""
    compute = _sacrebleu(name, sentence)._compute_score_from_stats
    return np.apply_along_axis(lambda row: float(compute(row.tolist()).score), -1, totals)


@cache
def _rouge() -> Any:
    from rouge_score import rouge_scorer, tokenizers

    # Left to choose its tokenizer, it logs a line, and so configures the root logger.
    return rouge_scorer.RougeScorer(["rougeL"], tokenizer=tokenizers.DefaultTokenizer())


@cache
def _warn_of_other_scripts() -> None:
    logger.warning("rouge_l sees only a to z and digits, so it is blind to much of this text. Use chrf.")


def _rouge_l(answer: str, reference: str) -> list[float]:
    letters = [character.isascii() for character in reference if character.isalpha()]
    if 2 * sum(letters) < len(letters):
        _warn_of_other_scripts()
    return [_rouge().score(reference, answer)["rougeL"].fmeasure, 1]


def _valid_json(answer: str, reference: str) -> list[float]:
    try:
        orjson.loads(answer)  # Python's own parser takes NaN, which is no JSON.
    except orjson.JSONDecodeError:
        return [0, 1]
    return [1, 1]


TEXT_METRICS: dict[str, Callable[[str, str], list[float]]] = {
    **{name: partial(_statistics, name) for name in CORPUS_LEVEL},
    "rouge_l": _rouge_l,
    "valid_json": _valid_json,
}
