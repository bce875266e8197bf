"""What a model, as it stands, gives for held-out examples. No pass is made twice."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from tunestream.train.base_model import BaseModel
from tunestream.train.microbatch import MicroBatching
from tunestream.train.scores import HeldOut
from tunestream.train.weights import Weights

T = TypeVar("T")
Advance = Callable[[float], None]
"""It is told how many more examples are done."""


def _no_progress(title: str, total: int) -> AbstractContextManager[Advance]:
    return nullcontext(lambda examples: None)


def in_batches(
    base: BaseModel, micro: MicroBatching, examples: Sequence[Any], forward: Callable[[Sequence[Any]], Any]
) -> NDArray[Any]:
    """A row for each example, as `forward` gives one for each of a micro-batch."""
    with torch.no_grad():
        return micro.fitting(examples, lambda: _pass(base, micro, examples, forward))


def _pass(
    base: BaseModel,
    micro: MicroBatching,
    examples: Sequence[Any],
    forward: Callable[[Sequence[Any]], Any],
    prepare: Callable[[Sequence[Any]], None] = lambda examples: None,
    advance: Advance = lambda examples: None,
) -> NDArray[Any]:
    parts = micro.cut(examples, packed=base.forward.is_packed)
    batches, rows = [[examples[index] for index in part] for part in parts], []
    for batch in batches:
        prepare(batch)
    with base.running():
        for batch in batches:
            rows.append(_as_array(forward(batch)))
            advance(len(batch))
    return np.concatenate(rows)[np.argsort(np.concatenate(parts))]


def _as_array(rows: Any) -> NDArray[Any]:
    """A list holds rows of unlike shapes."""
    if isinstance(rows, list):
        return np.fromiter(map(_as_array, rows), object)
    return torch.as_tensor(rows).cpu().numpy()


@dataclass
class Outputs:
    base: BaseModel
    held_out: HeldOut
    micro: MicroBatching
    weights: Weights | None = None
    """The weights that are attached just now."""
    guess: Any = None
    """Where it is given, this output stands for the model's on every example."""
    max_new_tokens: int | None = None
    base_passes: dict[str, Any] | None = None
    """The `passes` of the untrained model, where that was loaded separately."""
    progress: Callable[[str, int], AbstractContextManager[Advance]] = _no_progress
    passes: dict[str, Any] = field(default_factory=dict)
    """The result of each pass, by its name."""

    @cached_property
    def examples(self) -> list[Any]:
        return self.held_out.all()

    def of(
        self,
        forward: Callable[[Sequence[Any]], Any],
        prepare: Callable[[Sequence[Any]], None] = lambda examples: None,
    ) -> NDArray[Any]:
        """`forward` gives a row for each example of a micro-batch. `prepare` sees each before any is run."""
        if self.guess is not None:
            return np.full((len(self.examples), *np.shape(self.guess)), self.guess, np.float32)

        def attempt(advance: Advance) -> NDArray[Any]:
            return _pass(self.base, self.micro, self.examples, forward, prepare, advance)

        return self.once(forward.__name__, attempt)

    def once(self, name: str, attempt: Callable[[Advance], T]) -> T:
        """Make a pass, unless it has been made. `attempt` starts again if memory runs out."""
        if name not in self.passes:
            with torch.no_grad(), self.progress(name.replace("_", " "), len(self.examples)) as advance:
                self.passes[name] = self.micro.fitting(self.examples, lambda: attempt(advance))
        found: T = self.passes[name]
        return found
