"""A stored study's model and its base model on given examples, in several metrics."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import psutil
import torch

from tunestream import wording
from tunestream.config.scoring import Metric
from tunestream.errors import InputError
from tunestream.inference.progress import progress
from tunestream.inference.reading import StudyReader
from tunestream.store.result import conclusion_of
from tunestream.tasks.task import Facts, Task
from tunestream.train.base_model import BaseModel
from tunestream.train.device import free_memory, release_memory, tuned_cpu
from tunestream.train.memory import Footprint
from tunestream.train.outputs import Outputs
from tunestream.train.scores import HeldOut, Scores

logger = logging.getLogger("tunestream")

_WORTH_COLLECTING = 2 << 30


@dataclass(frozen=True)
class Scored:
    scores: dict[str, Scores]
    """By the metric's name."""
    predictions: list[dict[str, Any]]
    """In the order of `HeldOut.all`, if they were asked for or a metric needed them."""
    passes: dict[str, Any]
    is_guess: bool

    @property
    def values(self) -> dict[str, float]:
        return {name: scores.value for name, scores in self.scores.items()}


class Scorer:
    def __init__(
        self,
        reader: StudyReader,
        held_out: HeldOut,
        metrics: Sequence[Metric],
        compared: Sequence[Facts] = (),
    ) -> None:
        """Making one refuses examples that can't be scored. `compared` are the facts of two studies."""
        self._reader, self._study, self._held_out, self._metrics = reader, reader.study, held_out, metrics
        self._facts = compared or [self._study.facts]
        for name, examples in held_out.examples.items():
            for metric in metrics:
                reader.task.check_examples(self._study.facts, name, examples, metric)

    def run(self, *, with_base: bool, predicts: bool = False) -> tuple[Scored | None, Scored]:
        """The base model's scores, where it is to be had, and the study's. One is loaded at a time."""
        study, base = self._study, None
        relative = [metric for metric in self._metrics if self._reader.task.formula(metric).needs_base]
        has_no_head = study.setup.majority_baseline
        if not has_no_head and (wanted := self._metrics if with_base else relative):
            logger.info(f"Scoring the base model, {wording.printable(study.base_name)}.")
            _make_room()
            if (model := study.load_base()) and not (has_no_head := bool(model.new_head)):
                base = self._score(self._task(model), wanted)
            del model
        if relative and base is None:
            raise InputError(
                f"{relative[0].label} is measured against the base model. Put it back, or use --metric loss."
            )
        logger.info(f"Scoring the model of {study.name}.")
        _make_room()
        task = self._task(study.load_best())
        if with_base and has_no_head:
            stored = conclusion_of(study.result).guess
            guess = task.guess(self._held_out.all()) if stored is None else stored
            base = None if guess is None else self._score(task, self._metrics, guess=guess)
        return base, self._score(task, self._metrics, predicts, base_passes=base and base.passes)

    def _task(self, model: BaseModel) -> Task:
        task = self._reader.task(model, self._reader.encoder, self._study.facts)
        task.align(self._facts)
        return task

    def _score(self, task: Task, metrics: Sequence[Metric], predicts: bool = False, **others: Any) -> Scored:
        device, asking = task.base.device, [metric for metric in metrics if metric.generates]
        outputs = Outputs(
            task.base,
            self._held_out,
            Footprint.of(task.base, 0, 0).micro_batching(free_memory(device), 1, device.type == "cpu"),
            max_new_tokens=max(metric.max_new_tokens or 0 for metric in asking or [self._study.metric]),
            progress=lambda title, total: progress(f"  {title}", total),
            **others,
        )
        with tuned_cpu():
            scores = {metric.label: task.score(outputs, metric) for metric in metrics}
            is_guess = outputs.guess is not None
            predictions = task.predictions(outputs) if (predicts or asking) and not is_guess else []
        return Scored(scores, predictions, outputs.passes, is_guess)


def _make_room() -> None:
    """Only a collection frees the last model, and takes longer than scoring a small one."""
    if torch.accelerator.is_available() or psutil.Process().memory_info().rss > _WORTH_COLLECTING:
        release_memory()
