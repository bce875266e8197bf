"""The mixture as a parameter: shares of sources that sum to one, any of which may be zero."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tunestream.errors import InputError, suggest
from tunestream.search.dimensions import Array, Dimension, is_number


@dataclass
class Mixture(Dimension):
    sources: list[str]
    also: list[dict[str, float]] = field(default_factory=list)

    @property
    def width(self) -> int:
        return len(self.sources)

    @property
    def always_tried(self) -> list[dict[str, float]]:
        return [dict.fromkeys(self.sources, 1 / self.width), *self.also]

    def check(self, value: Any) -> dict[str, float]:
        """Weights become shares. A source that is left out gets none."""
        if not isinstance(value, Mapping):
            raise InputError(f"{value!r} is no mixture. Give each source's share: {self.always_tried[0]}")
        for source, share in value.items():
            if source not in self.sources:
                raise InputError(f'there is no source "{source}". {suggest(str(source), self.sources)}')
            if not is_number(share) or share < 0:
                raise InputError(f'the share of "{source}" is {share!r}. Give a number, 0 or more.')
        total = sum(value.values())
        if total == 0:
            raise InputError("every share is 0. Give at least one source a share.")
        # Shares that already sum to one keep their last digits, so that stored ones come back exactly.
        total = 1 if abs(total - 1) < 1e-9 else total
        return {source: float(value.get(source, 0) / total) for source in self.sources}

    def encode(self, value: Any) -> Sequence[float]:
        return [value[source] for source in self.sources]

    def decode(self, columns: Array) -> dict[str, float]:
        shares = columns.round(4)
        shares[shares.argmax()] += 1 - shares.sum()
        return dict(zip(self.sources, shares.round(4).tolist(), strict=True))

    def snap(self, columns: Array) -> Array:
        shares = np.maximum(columns, 1e-12)
        shares = shares / shares.sum(1, keepdims=True)
        shares[shares < 0.03 / self.width] = 0
        return np.asarray(shares / shares.sum(1, keepdims=True))

    def spread(self, uniform: Array) -> Array:
        # Normalised exponential draws are uniform over mixtures. The shift leaves a source out now and then.
        return self.snap(-np.log1p(-uniform) - 0.1 * (uniform < uniform.max(1, keepdims=True)))

    def move(self, columns: Array, scale: Array, rng: np.random.Generator) -> Array:
        # Steps in the square root of a share are finer near zero, yet can reach zero and leave it.
        roots = np.sqrt(columns) + scale * 2 / np.sqrt(self.width) * rng.standard_normal(columns.shape)
        return self.snap(np.maximum(roots, 0) ** 2)

    def features(self, columns: Array) -> Array:
        # A useful source's gain is about logarithmic in its share, and a harmful one's cost about linear.
        floor = 0.02 / self.width
        return np.concatenate([np.log1p(columns / floor) / np.log1p(1 / floor), columns], axis=1)

    def describe(self) -> dict[str, Any]:
        return {"mixture": self.sources, "also": self.also}
