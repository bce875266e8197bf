"""An example as a prompt with its reference answer."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from tunestream.config.scoring import Metric
from tunestream.errors import InputError
from tunestream.text.examples import Example, Tokens

_TAKE_SEVERAL = ("exact_match", "bleu", "chrf", "rouge_l")


def _answer_span(tokens: Tokens) -> tuple[int, int]:
    """The last trained run. That of a plain text starts at 1."""
    stop = int(np.flatnonzero(tokens.trained)[-1]) + 1
    return int(np.flatnonzero(~tokens.trained[:stop])[-1]) + 1, stop


def split_at_answer(tokens: Tokens) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """The prompt and the answer. A plain text is cut in the middle, to show how a model continues it."""
    start, stop = _answer_span(tokens)
    start = max(1, stop // 2) if start == 1 else start
    return tokens.ids[:start], tokens.ids[start:stop]


def require_references(sources: Mapping[str, Sequence[Example]], metric: Metric) -> None:
    if not metric.generates or metric.is_format_1:
        return
    for name, examples in sources.items():
        if any(example.label is None and _answer_span(example.tokens)[0] == 1 for example in examples):
            raise InputError(
                f"metric: {metric.label} scores answers to prompts, but {name} is read as plain text.\n"
                "Name its columns with --prompt and --completion, score other data, or use the metric loss."
            )


def rows_scored_together(examples: Sequence[Example], metric: Metric) -> list[list[int]]:
    """For each example, those that give its references: all with its prompt, where their answers differ."""
    together = [[index] for index in range(len(examples))]
    if metric.name not in _TAKE_SEVERAL or metric.is_format_1:
        return together
    by_prompt: dict[bytes, dict[int, bytes]] = {}
    for index, example in enumerate(examples):
        prompt, answer = split_at_answer(example.tokens)
        by_prompt.setdefault(prompt.tobytes(), {})[index] = answer.tobytes()
    for answers in by_prompt.values():
        if len(set(answers.values())) > 1:
            for index in (rows := list(answers)):
                together[index] = rows
    return together
