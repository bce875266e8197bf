"""Direct preference optimisation (Rafailov et al., 2023)."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from tunestream.config.defaults import Scale, learning_rates
from tunestream.config.hyperparameters import Hyperparameters
from tunestream.config.scoring import Metric
from tunestream.tasks.language import decoding
from tunestream.tasks.language.reference_table import ReferenceTable
from tunestream.tasks.sft import Supervised, trained_counts
from tunestream.tasks.task import Critic, Part, Task
from tunestream.text.examples import Example, ExampleKind, Tokens
from tunestream.train.scores import Formula

if TYPE_CHECKING:
    from torch import Tensor

    from tunestream.train.microbatch import MicroBatching
    from tunestream.train.outputs import Outputs
    from tunestream.train.weights import Weights


class DirectPreference(Supervised):
    """The metrics that it inherits are those of the chosen answers."""

    name, title = "dpo", "preference tuning (DPO)"
    reads, sequences = ExampleKind.PREFERENCE, 2
    stand_ins: ClassVar[Mapping[str, Any]] = {"chosen": "A", "rejected": "B"}
    metrics: ClassVar[Mapping[str, Formula]] = {
        "preference_accuracy": Formula("maximize", needs_base=True),
        **Supervised.metrics,
    }

    @classmethod
    def general(cls) -> type[Task]:
        return Supervised

    @classmethod
    def texts(cls, encoder: Any, example: Example) -> dict[str, str]:
        rejected = decoding.prompt_and_reference(encoder.tokenizer, _sides(example)["rejected"])
        return super().texts(encoder, example) | {"rejected": rejected["reference"]}

    @classmethod
    def as_json(cls, encoder: Any, example: Example) -> dict[str, Any]:
        return {name: decoding.as_json(encoder.tokenizer, side) for name, side in _sides(example).items()}

    @classmethod
    def as_parts(cls, encoder: Any, example: Example) -> list[Part]:
        sides = _sides(example).items()
        return [(f"{name}:\n", decoding.stretches(encoder.tokenizer, side)) for name, side in sides]

    @classmethod
    def default_space(cls, scale: Scale) -> dict[str, Any]:
        return super().default_space(scale) | {
            "learning_rate": learning_rates(scale, factor=0.1),
            "beta": {"low": 0.01, "high": 0.5, "log": True, "prior": 0.1},
        }

    @cached_property
    def _reference(self) -> ReferenceTable:
        self.base.keep_pristine_on_device()
        # In 16 bits, rounding differs from batch to batch by more than a trained model's margins do at first.
        is_rounded = self.base.dtype.itemsize < 4
        file = self._folder and self._folder / "reference.db"
        return ReferenceTable(file, self.base.fingerprint, by_batch=is_rounded)

    def critic(self, sample: Sequence[Example], micro: MicroBatching) -> Critic | None:
        from tunestream.tasks.critics import of_preferences

        return of_preferences(sample, self.base, micro)

    def summed_loss(self, examples: Sequence[Example], hparams: Hyperparameters) -> Tensor:
        from torch.nn.functional import logsigmoid

        return -logsigmoid(hparams.beta * self.margins(examples)).sum()

    def terms(self, examples: Sequence[Example]) -> int:
        return len(examples)

    def uses_dropout(self, hparams: Hyperparameters) -> bool:
        """The reference is computed without it, and noise would pass for a preference."""
        return False

    def before_loss(self, examples: Sequence[Example], weights: Weights) -> None:
        """Fill in the base model's log odds."""
        import torch

        def compute(passes: list[Sequence[Example]]) -> list[float]:
            with torch.no_grad(), weights.detached(), self.base.running():
                return torch.cat([self.log_odds(each) for each in passes]).tolist()

        self._reference.fill(examples, compute)

    def log_odds(self, examples: Sequence[Example]) -> Tensor:
        """log p(chosen) - log p(rejected). Both answers follow one copy of the prompt: see `PrefixTree`."""
        import torch

        sides = [side for example in examples for side in _sides(example).values()]
        parts = self.base.log_probabilities(sides).split(trained_counts(sides))
        sums = torch.stack([part.sum() for part in parts])
        return sums[0::2] - sums[1::2]

    def margins(self, examples: Sequence[Example]) -> Tensor:
        return self.log_odds(examples) - self.base.tensor(np.array(self._reference[examples], np.float32))

    def statistics(self, outputs: Outputs, metric: Metric) -> ArrayLike:
        """The margin's sign doesn't depend on beta. Within rounding of 0 it is a tie, and counts half."""
        if metric.name != "preference_accuracy":
            return super().statistics(outputs, metric)
        if outputs.weights:
            margins = outputs.of(self.margins, partial(self.before_loss, weights=outputs.weights))
        else:
            margins = outputs.of(self.log_odds) - (outputs.base_passes or outputs.passes)["log_odds"]
        wins = np.where(abs(margins) < 1e-3, 0.5, (1 + np.sign(margins)) / 2)
        return np.column_stack([wins, np.ones(len(margins))])


def _sides(example: Example) -> dict[str, Tokens]:
    assert example.rejected
    return {"chosen": example.tokens, "rejected": example.rejected}


TASK = DirectPreference
