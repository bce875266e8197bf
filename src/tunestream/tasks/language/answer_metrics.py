"""The built-in metrics of a generated answer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import orjson
import regex

from tunestream.config.scoring import Metric
from tunestream.tasks.language.decoding import split_at_answer
from tunestream.tasks.language.json_fields import json_fields
from tunestream.text.examples import Example
from tunestream.train.scores import Array, Formula

# Chinese, Japanese, Tibetan, the scripts of South East Asia, and full-width punctuation.
_WITHOUT_SPACES = regex.compile(
    r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Tibetan}\p{Line_Break=Complex_Context}\u3000-\u30ff\uff00-\uffef]"
)
_WORD = regex.compile(r"(?V1)[[\p{L}\p{M}\p{Nd}]--\p{Variation_Selector}]+")


@dataclass(frozen=True, kw_only=True)
class AnswerFormula(Formula):
    judge: Callable[[str | None, Sequence[str]], list[float]]
    """The row of one answer against its references. The answer is None if the metric's pattern finds none."""
    pools_references: bool = True
    """Whether a prompt with several different answers counts once, against all of them."""

    def counted_in(self, examples: Sequence[Example]) -> list[int]:
        firsts = list(range(len(examples)))
        by_prompt: dict[tuple[str, bytes], dict[int, bytes]] = {}
        for index, example in enumerate(examples if self.pools_references else ()):
            prompt, answer = split_at_answer(example.tokens)
            by_prompt.setdefault((example.source, prompt.tobytes()), {})[index] = answer.tobytes()
        for answers in by_prompt.values():
            for index in answers if len(set(answers.values())) > 1 else ():
                firsts[index] = next(iter(answers))
        return firsts

    def statistics(
        self, metric: Metric, examples: Sequence[Example], predictions: Sequence[Mapping[str, Any]]
    ) -> list[list[float]]:
        firsts, references = self.counted_in(examples), dict[int, list[str]]()
        for first, prediction in zip(firsts, predictions, strict=True):
            references.setdefault(first, []).append(metric.expected(prediction["reference"]))
        rows = {
            i: self.judge(metric.extract(predictions[i]["answer"]), each) for i, each in references.items()
        }
        return [rows[first] for first in firsts]


@dataclass(frozen=True, kw_only=True)
class CorpusFormula(AnswerFormula):
    """A row is sacrebleu's n-gram statistics, which are summed before a score is computed."""

    name: str

    def of_totals(self, totals: Array, *, sentence: bool = False) -> Array:
        compute = _sacrebleu(self.name, sentence)._compute_score_from_stats
        return np.apply_along_axis(lambda row: float(compute(row.tolist()).score), -1, totals)

    def by_example(self, counts: Array) -> Array:
        """A lone sentence is not scored 0 for being under four words long."""
        return self.of_totals(counts, sentence=True)


@cache
def _sacrebleu(name: str, sentence: bool = False) -> Any:
    from sacrebleu import BLEU, CHRF

    return BLEU(effective_order=sentence) if name == "bleu" else CHRF()


def _spaced(text: str) -> str:
    """In a script without spaces each character is a word, as in sacrebleu's `zh` and `char` tokenizers."""
    return str(_WITHOUT_SPACES.sub(r" \g<0> ", text))


def n_grams(
    name: str, spaced: Callable[[str], str], answer: str | None, references: Sequence[str]
) -> list[float]:
    # sacrebleu has no public call for chrF's statistics. Its own significance tests use these two.
    streams = [[spaced(reference)] for reference in references]
    return list(_sacrebleu(name)._extract_corpus_statistics([spaced(answer or "")], streams)[0])


def rouge_l(word: Any, answer: str | None, references: Sequence[str]) -> list[float]:
    from rouge_score.rouge_scorer import RougeScorer

    # Its own tokenizer drops all but a to z and digits.
    tokenizer = SimpleNamespace(tokenize=lambda text: word.findall(_spaced(text.lower())))
    scores = RougeScorer(["rougeL"], tokenizer=tokenizer).score_multi(references, answer or "")
    return [scores["rougeL"].fmeasure, 1]


def _valid_json(answer: str | None, references: Sequence[str]) -> list[float]:
    try:
        orjson.loads(answer or "")  # Python's own parser takes NaN, which is no JSON.
    except orjson.JSONDecodeError:
        return [0, 1]
    return [1, 1]


ANSWER_FORMULAS = {
    "exact_match": AnswerFormula("maximize", judge=lambda answer, references: [answer in references, 1]),
    "chrf": CorpusFormula("maximize", name="chrf", judge=partial(n_grams, "chrf", str)),
    "bleu": CorpusFormula("maximize", name="bleu", judge=partial(n_grams, "bleu", _spaced)),
    "rouge_l": AnswerFormula("maximize", judge=partial(rouge_l, _WORD)),
    "valid_json": AnswerFormula("maximize", judge=_valid_json, pools_references=False),
    "json_fields": AnswerFormula("maximize", judge=json_fields, pools_references=False),
}
