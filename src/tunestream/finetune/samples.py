"""Held-out examples for the report: a few that each finalist answers, and the winner's worst."""

import logging
from collections import Counter
from typing import Any

from tunestream.data.examples import Example
from tunestream.finetune.context import TrainingContext
from tunestream.store.records import ScoredExample, WorstExamples
from tunestream.train.outputs import Outputs
from tunestream.train.scores import HeldOut, Scores

logger = logging.getLogger("tunestream")

_SAMPLES, _WORST = 4, 8
_MOST_CHARACTERS = 2000


class Samples:
    def __init__(self, context: TrainingContext) -> None:
        self._context = context
        # Short ones, which are quick to answer and to read, from each source in turn.
        ranked = [
            (rank, example)
            for examples in context.held_out(context.judging_split).examples.values()
            for rank, example in enumerate(sorted(examples[:: max(1, len(examples) // 8)], key=len))
        ]
        self._examples = [example for _, example in sorted(ranked, key=lambda pair: pair[0])[:_SAMPLES]]

    def answers(self, context: TrainingContext, outputs: Outputs) -> list[str | None]:
        """Of the context's model. Another of the study's models has its own tokens."""
        own, other = _by_place(self._context), _by_place(context)
        places = {id(example): place for place, example in own.items()}
        examples = [other[place] for example in self._examples if (place := places[id(example)]) in other]
        is_whole = len(examples) == len(self._examples)
        return _short_answers(context, examples, outputs) if is_whole else [None] * len(self._examples)

    def side_by_side(self, answers: dict[str, list[str | None]]) -> list[dict[str, Any]]:
        rows = [
            {"source": example.source, "prompt": texts["prompt"], "reference": texts["reference"]}
            | {
                name: answers[name][index] if name in answers else None
                for name in ("base", "default", "best")
            }
            for index, example in enumerate(self._examples)
            for texts in [self._context.task_type.texts(self._context.encoder, example)]
        ]
        return [row for row in rows if any(row[name] is not None for name in answers)]


def _by_place(context: TrainingContext) -> dict[tuple[str, int, int], Example]:
    """The held-out examples by source, group and place in the group."""
    found, seen = {}, Counter[tuple[str, int]]()
    for example in context.held_out(context.judging_split).all():
        seen[key := (example.source, example.group)] += 1
        found[*key, seen[key]] = example
    return found


def worst_examples(context: TrainingContext, outputs: Outputs, scores: Scores) -> WorstExamples:
    """An example with the best score of all is left out, unless all score alike."""
    values, maximizes = scores.by_example(), scores.formula.direction == "maximize"
    order = sorted(range(len(values)), key=lambda index: values[index] if maximizes else -values[index])
    best = values[order[-1]]
    worst = [index for index in order[:_WORST] if values[index] != best or values[order[0]] == best]
    examples = [outputs.examples[index] for index in worst]
    if context.metric.generates:  # The score is that of the whole answer.
        predicted = context.task.predict(outputs)
        answers = [predicted[index]["answer"] for index in worst]
    else:
        answers = _short_answers(context, examples, outputs) if worst else []
    return WorstExamples(
        split=context.judging_split,
        examples=[
            ScoredExample(source=example.source, answer=answer, score=values[index], **texts)
            for index, example, answer in zip(worst, examples, answers, strict=True)
            for texts in [{k: _cut(v) for k, v in context.task.texts(context.encoder, example).items()}]
        ],
    )


def _short_answers(context: TrainingContext, examples: list[Example], whole: Outputs) -> list[str | None]:
    """`whole` is of their split. A failure gives none, since it must not cost the study its model."""
    few = context.outputs(HeldOut({"": examples}, {}), whole.weights, context.choices.sample_tokens)
    outputs = few if context.task.generates else whole
    try:
        answers = dict(zip(map(id, outputs.examples), context.task.predict(outputs), strict=True))
        return [answers[id(example)]["answer"] for example in examples]
    except Exception as error:
        logger.warning("The report lacks sample answers: %s: %s", type(error).__name__, error)
        return [None] * len(examples)


def _cut(text: str) -> str:
    half = _MOST_CHARACTERS // 2
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:half]} [...] {text[-half:]}"
