"""The checkpoint of a trial that counts: its weights, its scores, and when the trial should stop."""

import math
import operator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tunestream.finetune.context import TrainingContext
from tunestream.finetune.facts import Assessment
from tunestream.finetune.plan import RunLength
from tunestream.search.ranking import Ranking, SortKey
from tunestream.train.loop import Run
from tunestream.train.weights import Weights
from tunestream.verdict.bootstrap import paired_gain


@dataclass(frozen=True)
class Kept:
    mark: int
    """The place in the run where it was scored, in tokens."""
    tokens: int
    """Those trained by then: the whole batches that end at or before `mark`."""
    assessment: Assessment
    read: int = 0
    """`Run.read` by then, where that was stored."""


class ScoredRun:
    """A run with its validation curve. It is what a trial's checkpoint holds."""

    def __init__(self, context: TrainingContext, run: Run, length: RunLength, ranking: Ranking) -> None:
        self._context, self.run, self._length, self._ranking = context, run, length, ranking
        self.kept: Kept | None = None
        self.curve: list[tuple[int, float]] = []
        self.stop_cause: str | None = None
        self._weights: dict[str, Tensor] | None = None
        """The kept weights, once the run has moved on from them."""
        self._one_run: dict[str, Any] | None = None
        """What it kept of its first run, once it has done better by training on."""

    @property
    def has_candidate(self) -> bool:
        """Whether the kept checkpoint may be the trial's result, whatever follows it."""
        kept, length = self.kept, self._length
        return bool(kept and kept.tokens and (length.keeps_best or kept.mark >= length.full))

    def before_training(self) -> None:
        if self.has_candidate and self._weights is None:
            self._weights = self._averages()

    def _averages(self) -> dict[str, Tensor]:
        return {name: values.to("cpu", copy=True) for name, values in self.run.average.items()}

    def score(self, mark: int) -> None:
        with self.run.weights.replaced_by(self.run.average):
            found = self._context.assess(self.run.weights)
        self.add(mark, found)

    def add(self, mark: int, found: Assessment) -> None:
        self.curve.append((mark, found["value"]))
        kept = self.kept if self.has_candidate else None
        # A run without pauses scores no such place, so it is kept only while it is better.
        is_pause = kept and kept.mark < self._length.full and kept.mark % self._context.sizes.epoch_tokens
        replaces = operator.le if is_pause else operator.lt
        if kept is None or replaces(self._sort_key(found), self._sort_key(kept.assessment)):
            if kept and kept.mark <= self._length.full < mark:
                self._one_run = {"kept": vars(kept), "kept_weights": self._weights or self._averages()}
            self.kept, self._weights = Kept(mark, self.run.tokens, found, self.run.read), None
        elif self._has_turned(mark, found, kept):
            self.stop_cause = "Stopped early: its score no longer improved."

    def _sort_key(self, found: Assessment) -> SortKey:
        return self._ranking.sort_key(found["value"], {**found, **found.get("required", {})})

    def _has_turned(self, mark: int, found: Assessment, kept: Kept) -> bool:
        """Within its full run, a trial stops only once it is clearly worse, two epochs after its best.

        Past that, it goes on only while it gains. A share of right answers often ties, so it gets two tries.
        """
        since, length, metric = 1.01 * (mark - kept.mark), self._length, self._context.metric
        if mark > length.full:
            patience = length.full * (1 if metric.label in ("loss", "perplexity", "bits_per_byte") else 2)
            return since >= patience and not self._context.task.still_learns(
                self.run.history, mark - patience
            )
        if mark == length.full or since < 2 * self._context.sizes.epoch_tokens:
            return False
        now, best = map(self._context.scores_of, (found, kept.assessment))
        return math.isnan(now.value) or paired_gain([(now, best)], self._ranking, self.run.seed).is_harm

    def state_dict(self) -> dict[str, Any]:
        kept = self.kept and vars(self.kept)
        own = {"kept": kept, "kept_weights": self._weights, "one_run": self._one_run, "curve": self.curve}
        return self.run.state_dict() | own

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.run.load_state_dict(self._context.upgraded(state, self.run.weights))
        self.kept = Kept(**state["kept"]) if state.get("kept") else None
        self._weights, self.curve = state.get("kept_weights"), state.get("curve", [])
        self._one_run = state.get("one_run")


@dataclass
class KeptWeights:
    """Loads only the kept checkpoint from a `ScoredRun`'s state."""

    weights: Weights
    context: type[TrainingContext]
    of_one_run: bool = False
    """The checkpoint from before it trained on."""
    kept: Kept | None = None
    """None where the checkpoint holds only the end of its run."""

    def state_dict(self) -> dict[str, Any]:
        return {"weights": self.weights.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = state | ((self.of_one_run and state.get("one_run")) or {})
        self.kept = Kept(**state["kept"]) if state.get("kept") else None
        state = self.context.upgraded(state, self.weights)
        self.weights.load_state_dict(state.get("kept_weights") or state["average"] or state["weights"])
