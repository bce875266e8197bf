"""A stored study's model and its base model on given examples, in several metrics."""

import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import psutil
import torch
from tqdm import tqdm

from tunestream import wording
from tunestream.config.scoring import Metric
from tunestream.errors import InputError
from tunestream.inference.reading import StudyReader
from tunestream.store.result import conclusion_of
from tunestream.tasks.task import Facts, Task
from tunestream.train.device import free_memory, release_memory, tuned_cpu
from tunestream.train.memory import Footprint
from tunestream.train.microbatch import MicroBatching
from tunestream.train.outputs import Advance, Outputs
from tunestream.train.scores import HeldOut, Scores

logger = logging.getLogger("tunestream")

SECONDS_BETWEEN_LOGS = 10.0
_WORTH_COLLECTING = 2 << 30


class Scored(NamedTuple):
    scores: dict[str, Scores]
    """By the metric's name."""
    predictions: list[dict[str, Any]]
    """In the order of `HeldOut.all`, if they were asked for or a metric needed them."""
    passes: dict[str, Any]
    is_guess: bool
    fields: dict[str, float]

    @property
    def values(self) -> dict[str, float]:
        return {name: scores.value for name, scores in self.scores.items()}


def score(
    reader: StudyReader,
    held_out: HeldOut,
    metrics: Sequence[Metric],
    compared: Sequence[Facts],
    *,
    with_base: bool,
    predicts: bool,
    load: Callable[[], Task] | None = None,
    title: str = "",
) -> tuple[Scored | None, Scored]:
    """The base model's scores, where it is to be had, and the study's. One model is loaded at a time."""
    study, base = reader.study, None

    def scored(task: Task, metrics: Sequence[Metric], predicts: bool = False, **others: Any) -> Scored:
        task.align(compared)
        micro, asking = micro_batching(task), [metric for metric in metrics if metric.generates]
        most = max(metric.max_new_tokens or 0 for metric in asking or [study.metric])
        outputs = Outputs(task.base, held_out, micro, max_new_tokens=most, progress=progress, **others)
        with tuned_cpu():
            scores, is_guess = {m.label: task.score(outputs, m) for m in metrics}, outputs.guess is not None
            predictions = task.predictions(outputs) if (predicts or asking) and not is_guess else []
        fields = {k: v for metric in asking for k, v in task.by_field(outputs, metric).items()}
        return Scored(scores, predictions, outputs.passes, is_guess, fields)

    relative = [metric for metric in metrics if reader.task.formula(metric).needs_base]
    has_no_head = study.setup.majority_baseline
    if not has_no_head and (with_base or relative):
        _begin(f"the base model, {wording.printable(study.base_name)}")
        if (model := study.load_base()) and not (has_no_head := bool(model.new_head)):
            base = scored(reader.task(model, reader.encoder, study.facts), metrics if with_base else relative)
        del model
    if relative and base is None:
        raise InputError(f"{relative[0].label} needs the base model. Put it back, or use --metric loss.")
    _begin(title or "the model of " * study.is_study + study.name)
    task = load() if load else reader.task(study.load_best(), reader.encoder, study.facts)
    if with_base and has_no_head:
        stored = conclusion_of(study.result).guess
        guess = task.guess(held_out.all()) if stored is None else stored
        base = None if guess is None else scored(task, metrics, guess=guess)
    return base if with_base else None, scored(task, metrics, predicts, base_passes=base and base.passes)


def micro_batching(task: Task) -> MicroBatching:
    device = task.base.device
    return Footprint.of(task.base, 0, 0).micro_batching(free_memory(device), 1, device.type == "cpu")


def _begin(model: str) -> None:
    logger.info(f"Scoring {model}.")
    # Only a collection frees the last model, and it takes longer than scoring a small one.
    if torch.accelerator.is_available() or psutil.Process().memory_info().rss > _WORTH_COLLECTING:
        release_memory()


@contextmanager
def progress(title: str, total: int) -> Iterator[Advance]:
    is_log = not sys.stderr.isatty()
    gap = SECONDS_BETWEEN_LOGS if is_log else 0.2
    line = f"  {title}: {{percentage:.0f}}% after {{elapsed}}, {{remaining}} to go"
    with tqdm(total=total, bar_format=line, leave=is_log, delay=gap, mininterval=gap, miniters=0) as bar:
        yield bar.update
