"""The length of a run and the space, as a pure function of the study and of what was measured."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tunestream.config.hyperparameters import Scale
from tunestream.config.study import Study
from tunestream.config.units import Length
from tunestream.finetune.space import space_for
from tunestream.search.space import Space


@dataclass(frozen=True)
class Sizes:
    """Of the training data and the model."""

    tokens: Mapping[str, int]
    """One epoch of each source."""
    examples: int
    shares: Mapping[str, float]
    """The default mixture."""
    width: int

    @property
    def epoch_tokens(self) -> int:
        return sum(self.tokens.values())

    @property
    def example_tokens(self) -> float:
        return self.epoch_tokens / max(1, self.examples)


@dataclass(frozen=True)
class Plan:
    length: int
    """Tokens in one full run."""
    space: Space

    @property
    def priors(self) -> dict[str, Any]:
        return {name: dimension.prior for name, dimension in self.space.dimensions.items()}

    @property
    def highest_rank(self) -> int:
        rank = self.space.dimensions.get("lora_rank")
        return int(rank.values[-1]) if rank and rank.values else 0


def plan(study: Study, sizes: Sizes, length: int | None = None) -> Plan:
    """`length` overrides the study's, where a time budget can't pay for that."""
    length = length or wanted_length(study, sizes)
    scale = Scale(study.train.method, sizes.width, length / sizes.example_tokens)
    return Plan(length, space_for(study, scale, sizes.shares, sizes.tokens))


def wanted_length(study: Study, sizes: Sizes) -> int:
    return (study.train.length or Length(1, "epochs")).tokens(sizes.epoch_tokens)


def final_length(study: Study, sizes: Sizes) -> int | None:
    return study.final_length.tokens(sizes.epoch_tokens) if study.final_length else None
