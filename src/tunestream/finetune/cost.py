"""How fast this machine trains and scores, and what a time budget can pay for at that pace."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tunestream.finetune.context import TrainingContext
from tunestream.finetune.plan import STEPS, RunLength, final_length
from tunestream.tuning.settings import check_seconds

_PROBE_SECONDS = 0.4
_HANDOVER_SECONDS = 1.5
_SAMPLE_SHARE, _SHORTEST_SAMPLE = 0.03, 4
# Writing one token takes a pass over all weights, which costs about as much as training on this many.
_WRITTEN_TOKEN = 35
# The samples of base, default and best, and the answers to the worst examples.
_SAMPLE_BATCHES = 4


@dataclass(frozen=True)
class Throughput:
    """Seconds a token."""

    training: float
    scoring: float

    @classmethod
    def measure(cls, context: TrainingContext, params: Mapping[str, Any]) -> "Throughput":
        """On a throwaway run. The first pass of each kind warms up, and is not counted."""
        validation = context.held_out("validation")
        size = max(1, min(params["batch_size"], context.micro.tokens * len(validation) // validation.tokens))
        probe = {**params, "batch_size": size, "learning_rate": 1e-9}
        with context.training(probe, 2**62, context.study.seed, fresh=False) as (run, _):
            updates = run.updates_until(2**62)
            next(updates)
            began, before = time.perf_counter(), run.tokens
            for _update in updates:
                if time.perf_counter() - began > _PROBE_SECONDS:
                    break
            training = (time.perf_counter() - began) / max(1, run.tokens - before)
            some = validation.thinned(max(run.tokens, 2 * context.micro.tokens) / validation.tokens, least=1)
            began = time.perf_counter()
            context.score(some, run.weights)
        return cls(training, (time.perf_counter() - began) / some.tokens)


def scoring_work(context: TrainingContext) -> float:
    """Scoring a token against training on one. It is counted, not timed, so that decisions repeat."""
    if context.cost_ratio != 1:  # It trains on generated tokens, and a greedy one takes about as long.
        return context.cost_ratio * context.task_type.scoring_work
    return 4.0 if context.metric.generates and context.task_type.generates else context.task_type.scoring_work


def pause_cost(context: TrainingContext, length: RunLength) -> float:
    """One evaluation and checkpoint, in steps."""
    tokens = sum(context.held_out(split).tokens for split in ("validation", "guard"))
    return (tokens * scoring_work(context) + context.choices.checkpoint_tokens) / (length.full / STEPS)


@dataclass(frozen=True)
class CostModel:
    """The seconds of a study's parts."""

    context: TrainingContext
    throughput: Throughput

    def scoring(self, *splits: str) -> float:
        return self.throughput.scoring * sum(self.context.held_out(split).tokens for split in splits)

    @property
    def pause(self) -> float:
        checkpoint = self.context.choices.checkpoint_tokens * self.throughput.training
        return self.scoring("validation", "guard") + checkpoint

    def repeats(self, length: int) -> float:
        """The runs of `final_length` and `confirm`, for the winner and the default."""
        study = self.context.study
        length = final_length(study, self.context.sizes) or length
        runs = 2 * (study.confirm + bool(study.final_length))
        return runs * (length * self.throughput.training + self.pause + self.scoring("test"))

    @property
    def verdict(self) -> float:
        written = self.context.choices.sample_tokens if self.context.task_type.generates else 0
        samples = _SAMPLE_BATCHES * written * _WRITTEN_TOKEN
        finalists = 3 if self.context.study.train.length else 4
        return finalists * self.scoring("test") + samples * self.throughput.training + _HANDOVER_SECONDS

    def sample_tokens_within(self, seconds: float) -> int:
        """The report's sample answers only illustrate, so they get little of a short budget."""
        affordable = _SAMPLE_SHARE * seconds / (_SAMPLE_BATCHES * _WRITTEN_TOKEN * self.throughput.training)
        return max(_SHORTEST_SAMPLE, min(self.context.choices.sample_tokens, int(affordable)))

    def after_search(self, length: int) -> float:
        return self.verdict + self.repeats(length)

    def share_to_hold_out(self, seconds: float) -> float:
        """All of it, unless the scoring that no study can do without would take over half of the time."""
        needed = 4 * self.pause + 3 * self.scoring("test")
        return 1.0 if needed <= seconds / 2 else max(0.0, seconds / 3 / needed)

    def length_within(self, seconds: float, wanted: int, worth: float) -> int:
        """Of a run, so that `worth` of them fit."""
        study = self.context.study
        room = seconds - self.after_search(0) - (1 + 2 * worth) * min(self.pause, seconds / 30)
        runs = worth + (0 if study.final_length else 2 * study.confirm)
        fitting = max(1, int(room / runs / self.throughput.training))
        return wanted if wanted <= fitting else int(float(f"{fitting:.2g}"))

    def refuse_if_short(self, seconds: float, length: int) -> None:
        needed = 2 * self.pause + length * self.throughput.training + self.after_search(length)
        speed = f"{1 / self.throughput.training:,.0f} tokens a second"
        run = f"one full run of {length:,} tokens and its scores, at {speed}"
        check_seconds(self.context.study.budget, seconds, needed, run, "a shorter train.length")
