"""The length of a run and the space, as a pure function of the study and of what was measured."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from tunestream import wording
from tunestream.config.defaults import Scale
from tunestream.config.study import Study
from tunestream.config.training import LengthRange
from tunestream.config.units import Length
from tunestream.errors import InputError
from tunestream.finetune.space import space_for
from tunestream.search.mixture import Mixture
from tunestream.search.space import Space

STEPS = 100
"""A step is a hundredth of a run's tokens, so trials with different batch sizes compare at equal cost."""
_MOST_EPOCHS = 8


@dataclass(frozen=True)
class Sizes:
    """Of the training data."""

    tokens: Mapping[str, int]
    """One epoch of each source."""
    examples: int
    shares: Mapping[str, float]
    """The default mixture."""
    known: bool = True
    """If not, an epoch is only the start of some source."""

    @property
    def epoch_tokens(self) -> int:
        return sum(self.tokens.values())

    @property
    def example_tokens(self) -> float:
        return self.epoch_tokens / max(1, self.examples)

    def spelled(self, tokens: int) -> str:
        return wording.length(tokens, self.epoch_tokens if self.known else None)

    def length(self, tokens: int, least: int | None = None) -> Length:
        return Length.of(tokens, self.epoch_tokens if self.known else None, least)


@dataclass(frozen=True)
class RunLength:
    """In tokens."""

    full: int
    """One full run: the default trial's, and what every trial is compared at."""
    schedule: int
    longest: int
    """How far a promising trial may be trained on."""
    keeps_best: bool

    @classmethod
    def exactly(cls, tokens: int, schedule: int | None = None) -> "RunLength":
        """A run that ends here, with its last checkpoint."""
        return cls(tokens, schedule or tokens, tokens, keeps_best=False)

    @property
    def is_searched(self) -> bool:
        return self.longest > self.full

    def tokens_at(self, step: int) -> int:
        return self.full * step // STEPS


@dataclass(frozen=True)
class Plan:
    length: RunLength
    space: Space

    @property
    def priors(self) -> dict[str, Any]:
        return {name: dimension.prior for name, dimension in self.space.dimensions.items()}

    @property
    def searches_mixture(self) -> bool:
        return isinstance(self.space.dimensions.get("mixture"), Mixture)

    @property
    def copies(self) -> int:
        """Of the trained weights, that a run holds besides their gradient: Adam's two, and any average."""
        averaging = self.space.dimensions.get("weight_averaging")
        return 3 + bool(averaging and (averaging.width or averaging.prior))

    @property
    def highest_rank(self) -> int:
        rank = self.space.dimensions.get("lora_rank")
        return int(rank.values[-1]) if rank and rank.values else 0


def plan(study: Study, sizes: Sizes, model: Scale, shortened: int | None = None) -> Plan:
    """`model` has what the loaded model and the device show.

    `shortened` is the full run's length, where a time budget can't pay for the one wanted.
    """
    length, fixed = run_length(study, sizes, shortened), study.train.fixed
    examples = length.schedule / sizes.example_tokens
    scale = replace(
        model, examples=examples, batch_size=fixed.get("batch_size"), schedule=fixed.get("schedule")
    )
    return Plan(length, space_for(study, scale, sizes.shares, sizes.tokens))


def run_length(study: Study, sizes: Sizes, shortened: int | None = None) -> RunLength:
    train, epoch, given = study.train, sizes.epoch_tokens, study.length_range
    if train.length:
        full = longest = train.length.tokens(epoch)
    else:
        bounds = given or LengthRange()
        low, high = (bound.tokens(epoch) if bound else 0 for bound in (bounds.low, bounds.high))
        full = shortened or low or min(epoch, high or epoch)
        longest = (
            (high or max(full, _MOST_EPOCHS * epoch)) if given or _searches_length_unasked(study) else full
        )
        if longest < full:
            raise InputError(f"search.length: low ({bounds.low}) is above high ({bounds.high}). Swap them.")
    schedule = train.schedule_length.tokens(epoch) if train.schedule_length else full
    return RunLength(full, schedule, longest, keeps_best=train.keep != "last")


def _searches_length_unasked(study: Study) -> bool:
    """Not where `final_length` has chosen it, nor where repeats of unknown length must fit into a time."""
    timed_repeats = study.confirm and study.budget.unit == "seconds"
    return study.train.keep != "last" and not study.final_length and not timed_repeats


def budget_in_runs(study: Study, sizes: Sizes, length: RunLength) -> float:
    """Of a budget in runs or tokens. A higher `search.length.low` makes no budget larger."""
    unit = length.full if study.train.length else min(length.full, sizes.epoch_tokens)
    return study.budget.amount / (length.full / unit if study.budget.unit == "runs" else length.full)


def final_length(study: Study, sizes: Sizes) -> int | None:
    return study.final_length.tokens(sizes.epoch_tokens) if study.final_length else None
