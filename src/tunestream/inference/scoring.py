"""One model's scores on given examples, in several metrics, with no pass made twice."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import psutil
import torch
from numpy.typing import NDArray

from tunestream import wording
from tunestream.config.scoring import Metric
from tunestream.data.labels import listed
from tunestream.errors import InputError, suggest
from tunestream.inference.progress import progress
from tunestream.inference.reading import StudyReader
from tunestream.store.result import conclusion_of
from tunestream.tasks.classify import counts_of
from tunestream.tasks.dpo import DirectPreference, win_counts
from tunestream.tasks.sft import Supervised
from tunestream.train.base_model import BaseModel
from tunestream.train.device import free_memory, release_memory, tuned_cpu
from tunestream.train.evaluation import Evaluator, in_bits_per_byte, judged
from tunestream.train.generation import Answer, answer_room
from tunestream.train.memory import Footprint
from tunestream.train.microbatch import MicroBatching
from tunestream.train.references import require_references
from tunestream.train.scores import HeldOut, Scores

logger = logging.getLogger("tunestream")

PREFERENCE = "preference_accuracy"
_WORTH_COLLECTING = 2 << 30


@dataclass
class Scored:
    scores: dict[str, Scores] = field(default_factory=dict)
    """By the metric's name."""
    answers: dict[str, list[Answer]] = field(default_factory=dict)
    """By source, as the next two are."""
    confidence: dict[str, list[float]] = field(default_factory=dict)
    log_odds: dict[str, NDArray[np.float64]] = field(default_factory=dict)

    @property
    def values(self) -> dict[str, float]:
        return {name: scores.value for name, scores in self.scores.items()}


class Scorer:
    def __init__(
        self, reader: StudyReader, held_out: HeldOut, metrics: Sequence[Metric], classes: Sequence[str] = ()
    ) -> None:
        """`classes` may be more than the study's, so that its counts line up with another's."""
        self._study, self._encoder = reader.study, reader.encoder
        self._held_out, self._metrics = held_out, metrics
        self._classes = list(classes or self._study.setup.labels)
        self._numbers = {label: number for number, label in enumerate(self._classes)}
        self._check_labels()
        for metric in metrics:
            require_references(held_out.examples, metric)

    def _check_labels(self) -> None:
        known = self._study.setup.labels
        for name, examples in self._held_out.examples.items():
            if unknown := sorted({e.label for e in examples if e.label is not None} - set(known)):
                raise InputError(
                    f"{name} has labels that {self._study.name} does not know: {listed(unknown)}.\n"
                    f"Spell them as its training data did, or take those rows out. "
                    f"{suggest(unknown[0], known)}"
                )

    def base(self, metrics: Sequence[Metric] | None = None) -> Scored | None:
        if self._study.has_majority_baseline:
            return self._majority()
        logger.info(f"Scoring the base model, {wording.printable(self._study.base_name)}.")
        self._make_room()
        model = self._study.load_base()
        return self._score(model, metrics or self._metrics, None, answers=False) if model else None

    def best(self, base: Scored | None, *, answers: bool = False) -> Scored:
        """Preferences are measured against `base`."""
        logger.info(f"Scoring the model of {self._study.name}.")
        if base is None and any(metric.name == PREFERENCE for metric in self._metrics):
            raise InputError(
                f"{PREFERENCE} is measured against the base model. Put it back, or use --metric loss."
            )
        self._make_room()
        return self._score(self._study.load_best(), self._metrics, base, answers=answers)

    def _make_room(self) -> None:
        """Only a collection frees the last model, and takes longer than scoring a small one."""
        if torch.accelerator.is_available() or psutil.Process().memory_info().rss > _WORTH_COLLECTING:
            release_memory()

    def _majority(self) -> Scored:
        """The classes' shares in training. Format 1 stored none, so there these examples' own stand in."""
        sources = self._held_out.examples
        counts = Counter(example.label for found in sources.values() for example in found)
        shares_C = torch.tensor(
            conclusion_of(self._study.result).class_shares or [counts[label] for label in self._classes]
        )
        log_shares_C = (shares_C / shares_C.sum()).log()
        return self._classified({n: log_shares_C.expand(len(found), -1) for n, found in sources.items()})

    def _score(
        self, model: BaseModel, metrics: Sequence[Metric], base: Scored | None, *, answers: bool
    ) -> Scored:
        held_out, sources, found = self._held_out, self._held_out.examples, Scored()
        if model.labels:
            with self._evaluator(model, "classes") as evaluator:
                own = {name: evaluator.class_logits(examples) for name, examples in sources.items()}
            logits = {name: torch.full((len(own[name]), len(self._classes)), -torch.inf) for name in own}
            for name in own:
                logits[name][:, [self._numbers[label] for label in model.labels]] = own[name]
            return self._classified(logits)
        with self._evaluator(model, "loss") as evaluator:
            losses = evaluator.score(held_out, Metric(name="loss"), None).counts
        if answers or any(metric.generates for metric in metrics):
            asking = [metric for metric in metrics if metric.generates] or [self._study.metric]
            given = [metric.max_new_tokens for metric in asking if metric.max_new_tokens]
            most_tokens = max(given or map(answer_room, sources.values()))
            with self._evaluator(model, "answers") as evaluator:
                found.answers = {name: evaluator.answers(each, most_tokens) for name, each in sources.items()}
        for metric in metrics:
            if metric.generates:
                found.scores[metric.label] = judged(held_out, metric, found.answers)
                continue
            counts = losses
            if metric.name == "bits_per_byte":
                counts = {
                    n: in_bits_per_byte(losses[n], sources[n], self._encoder.tokenizer) for n in sources
                }
            elif metric.name == PREFERENCE:
                with self._evaluator(model, "preferences") as evaluator:
                    log_odds = DirectPreference(model).log_odds
                    found.log_odds = {
                        name: evaluator.outputs(each, log_odds) for name, each in sources.items()
                    }
                counts = {n: win_counts(found.log_odds[n] - (base or found).log_odds[n]) for n in sources}
            elif metric.name not in ("loss", "perplexity"):
                with self._evaluator(model, metric.label) as evaluator:
                    counts = evaluator.score(held_out, metric, None).counts
            found.scores[metric.label] = held_out.scores(metric, counts)
        return found

    def _classified(self, logits: dict[str, torch.Tensor]) -> Scored:
        found, sources, classes = Scored(), self._held_out.examples, self._classes
        true = {n: torch.tensor([self._numbers[str(e.label)] for e in each]) for n, each in sources.items()}
        for name, examples in sources.items():
            found.confidence[name], said = (column.tolist() for column in logits[name].softmax(1).max(1))
            found.answers[name] = [
                Answer(self._encoder.text_of(example), str(example.label), classes[number])
                for example, number in zip(examples, said, strict=True)
            ]
        for metric in self._metrics:
            found.scores[metric.label] = (
                judged(self._held_out, metric, found.answers)
                if metric.generates
                else self._held_out.scores(
                    metric, {n: counts_of(logits[n], true[n], metric.label) for n in true}
                )
            )
        return found

    @contextmanager
    def _evaluator(self, model: BaseModel, title: str) -> Iterator[Evaluator]:
        footprint, device = Footprint.of(model, rank=0, copies=0), model.device
        tokens = footprint.micro_batching(free_memory(device), 1, device.type == "cpu").tokens
        task = Supervised if self._study.task is DirectPreference else self._study.task
        with tuned_cpu(), progress(f"  {title}", len(self._held_out)) as advance:
            yield Evaluator(task(model), self._encoder.tokenizer, MicroBatching(tokens), advance)
