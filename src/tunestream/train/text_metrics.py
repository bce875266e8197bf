"""The built-in metrics of a generated answer. Each gives one row of counts: see `Scores`."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import orjson
import regex
from numpy.typing import NDArray

TextMetric = Callable[[str, Sequence[str]], list[float]]
"""Of an answer and its references."""

# Chinese, Japanese, Tibetan, the scripts of South East Asia, and full-width punctuation.
_WITHOUT_SPACES = regex.compile(
    r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Tibetan}\p{Line_Break=Complex_Context}\u3000-\u30ff\uff00-\uffef]"
)
_WORD = regex.compile(r"(?V1)[[\p{L}\p{M}\p{Nd}]--\p{Variation_Selector}]+")

CORPUS_LEVEL = ("bleu", "chrf")
"""Their rows are sacrebleu's n-gram statistics, which are summed before a score is computed."""


@cache
def _sacrebleu(name: str, sentence: bool = False) -> Any:
    from sacrebleu import BLEU, CHRF

    return BLEU(effective_order=sentence) if name == "bleu" else CHRF()


def _spaced(text: str) -> str:
    """In a script without spaces each character is a word, as in sacrebleu's `zh` and `char` tokenizers."""
    return str(_WITHOUT_SPACES.sub(r" \g<0> ", text))


def _statistics(
    name: str, spaced: Callable[[str], str], answer: str, references: Sequence[str]
) -> list[float]:
    # sacrebleu has no public call for chrF's statistics. Its own significance tests use these two.
    streams = [[spaced(reference)] for reference in references]
    return list(_sacrebleu(name)._extract_corpus_statistics([spaced(answer)], streams)[0])


def from_statistics(name: str, totals: NDArray[np.float64], *, sentence: bool = False) -> NDArray[np.float64]:
    """Leading axes are kept. A lone `sentence` is not scored 0 for being under four words long."""
    compute = _sacrebleu(name, sentence)._compute_score_from_stats
    return np.apply_along_axis(lambda row: float(compute(row.tolist()).score), -1, totals)


def _rouge_l(word: Any, answer: str, references: Sequence[str]) -> list[float]:
    from rouge_score.rouge_scorer import RougeScorer

    # Its own tokenizer drops all but a to z and digits.
    tokenizer = SimpleNamespace(tokenize=lambda text: word.findall(_spaced(text.lower())))
    return [
        RougeScorer(["rougeL"], tokenizer=tokenizer).score_multi(references, answer)["rougeL"].fmeasure,
        1,
    ]


def _valid_json(answer: str, references: Sequence[str]) -> list[float]:
    try:
        orjson.loads(answer)  # Python's own parser takes NaN, which is no JSON.
    except orjson.JSONDecodeError:
        return [0, 1]
    return [1, 1]


TEXT_METRICS: dict[str, TextMetric] = {
    "bleu": partial(_statistics, "bleu", _spaced),
    "chrf": partial(_statistics, "chrf", str),
    "rouge_l": partial(_rouge_l, _WORD),
    "valid_json": _valid_json,
}
FORMAT_1_METRICS = TEXT_METRICS | {
    "bleu": partial(_statistics, "bleu", str),
    "rouge_l": partial(_rouge_l, regex.compile("[a-z0-9]+")),
}
