"""A classifier's held-out predictions: all of its metrics from one pass, its confusion and its mistakes."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from tunestream.config.scoring import Metric
from tunestream.finetune.context import TrainingContext
from tunestream.store.records import ClassReport, Mistake
from tunestream.tasks.classify import Classification, counts_of
from tunestream.text.examples import Example
from tunestream.train.scores import Scores

_MOST_MISTAKES = 10
_MOST_IN_A_MATRIX = 200


@dataclass(frozen=True)
class Predictions:
    context: TrainingContext
    split: str
    logits: dict[str, torch.Tensor]
    """By source."""

    @classmethod
    def of(cls, context: TrainingContext, split: str) -> "Predictions":
        """Of the model as it stands."""
        sources = context.held_out(split).examples.items()
        return cls(context, split, {name: context.evaluator.class_logits(found) for name, found in sources})

    def _classes(self, examples: list[Example]) -> NDArray[np.int64]:
        numbers = {label: number for number, label in enumerate(self.context.base.labels)}
        return np.array([numbers[str(example.label)] for example in examples], np.int64)

    def scores(self, metric: str) -> Scores:
        held_out = self.context.held_out(self.split)
        counts = {
            name: counts_of(self.logits[name], torch.from_numpy(self._classes(found)), metric)
            for name, found in held_out.examples.items()
        }
        return held_out.scores(Metric(name=metric), counts)

    def metrics(self) -> dict[str, float]:
        return {metric: self.scores(metric).value for metric in Classification.metrics}

    def report(self) -> ClassReport:
        labels, tokenizer = self.context.base.labels, self.context.encoder.tokenizer
        examples = [e for found in self.context.held_out(self.split).examples.values() for e in found]
        confidence_N, said_N = (t.numpy() for t in torch.cat(list(self.logits.values())).softmax(1).max(1))
        true_N, numbers = self._classes(examples), range(len(labels))
        cells = Counter(zip(true_N.tolist(), said_N.tolist(), strict=True))
        is_small = len(labels) <= _MOST_IN_A_MATRIX
        wrong = [
            index for index in np.argsort(-confidence_N, kind="stable") if said_N[index] != true_N[index]
        ]
        mistakes = [
            Mistake(
                text=tokenizer.decode(examples[index].tokens.ids, skip_special_tokens=True)[:500],
                label=labels[true_N[index]],
                predicted=labels[said_N[index]],
                confidence=float(confidence_N[index]),
            )
            for index in wrong[:_MOST_MISTAKES]
        ]
        return ClassReport(
            split=self.split,
            labels=labels,
            confusion=[[cells[true, said] for said in numbers] for true in numbers] if is_small else None,
            counts=[[*place, count] for place, count in sorted(cells.items())],
            mistakes=mistakes,
        )
