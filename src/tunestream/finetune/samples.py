"""A few held-out prompts, answered by each finalist, for the report."""

import logging
from collections import Counter
from typing import Any

from tunestream.finetune.context import TrainingContext
from tunestream.text.examples import Example
from tunestream.train.generation import Answer, generate

logger = logging.getLogger("tunestream")

_COUNT = 4


def illustrations(context: TrainingContext, examples: list[Example], most_tokens: int) -> list[Answer]:
    """Answers for the report. A failure gives none, since it must not cost the study its model."""
    try:
        return generate(context.base, context.encoder.tokenizer, examples, most_tokens)
    except Exception as error:
        logger.warning("The report lacks sample answers: %s: %s", type(error).__name__, error)
        return []


class Samples:
    def __init__(self, context: TrainingContext) -> None:
        self._context = context
        held_out = context.held_out("test") or context.held_out("validation")
        # Short ones, which are quick to answer and to read, from each source in turn.
        ranked = [
            (rank, example)
            for examples in held_out.examples.values()
            for rank, example in enumerate(sorted(examples[:: max(1, len(examples) // 8)], key=len))
        ]
        self._examples = [example for _, example in sorted(ranked, key=lambda pair: pair[0])[:_COUNT]]
        self._latest: list[Answer] = []

    def answers(self, context: TrainingContext) -> list[str | None]:
        """Of the context's model as it stands. Another of the study's models has its own tokens."""
        examples = self._examples
        if context is not self._context:
            own, other = (_by_place(each) for each in (self._context, context))
            places = {id(example): place for place, example in own.items()}
            examples = [other[place] for example in examples if (place := places[id(example)]) in other]
        is_whole = len(examples) == len(self._examples)
        found = illustrations(context, examples, context.choices.sample_tokens) if is_whole else []
        self._latest = self._latest or found
        return [answer.text for answer in found] or [None] * len(self._examples)

    def side_by_side(self, answers: dict[str, list[str | None]]) -> list[dict[str, Any]]:
        return [
            {"source": self._examples[index].source, "prompt": answer.prompt, "reference": answer.reference}
            | {
                name: answers[name][index] if name in answers else None
                for name in ("base", "default", "best")
            }
            for index, answer in enumerate(self._latest)
        ]


def _by_place(context: TrainingContext) -> dict[tuple[str, int, int], Example]:
    """The held-out examples by source, group and place in the group."""
    found, seen = {}, Counter[tuple[str, int]]()
    for examples in (context.held_out("test") or context.held_out("validation")).examples.values():
        for example in examples:
            seen[key := (example.source, example.group)] += 1
            found[*key, seen[key]] = example
    return found
