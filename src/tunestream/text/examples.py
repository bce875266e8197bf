"""Examples as training gets them."""

from dataclasses import dataclass
from enum import StrEnum

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

IGNORE = -100


class ExampleKind(StrEnum):
    """What rows are read as. Token caches and saved stream states hold the values."""

    COMPLETION = "sft"
    """Tokens with a mask of the trained ones: a chat, a prompt with its answer, or plain text."""
    PREFERENCE = "dpo"
    """A prompt with a chosen and a rejected answer."""
    LABELLED = "classify"
    """A text with its class."""


@dataclass(frozen=True, slots=True)
class Tokens:
    ids: NDArray[np.int32]
    trained: NDArray[np.bool_]
    """Whether each token is a target. The first never is: nothing comes before it."""

    def __len__(self) -> int:
        return len(self.ids)

    def labels(self) -> NDArray[np.int64]:
        """Unshifted, and IGNORE where untrained."""
        return np.where(self.trained, self.ids, IGNORE).astype(np.int64)


@dataclass(frozen=True, slots=True)
class Example:
    source: str
    tokens: Tokens
    """Of a preference pair, the prompt with the chosen answer."""
    group: int
    """A 64-bit hash of the prompt, or of the source's `group`. It decides the split."""
    rejected: Tokens | None = None
    label: str | None = None

    @property
    def digest(self) -> int:
        return xxh3_64_intdigest(
            np.concatenate([side.ids for side in (self.tokens, self.rejected) if side]).data
        )

    def __len__(self) -> int:
        """Input tokens, as weights, lengths and budgets count them."""
        return len(self.tokens) + (len(self.rejected) if self.rejected else 0)
