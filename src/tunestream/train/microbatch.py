"""Cut a batch into micro-batches by tokens, and into smaller ones when memory runs out."""

import logging
import math
from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from tunestream.train.device import is_out_of_memory, release_memory, trim_memory

T = TypeVar("T")
logger = logging.getLogger("tunestream")


@dataclass
class MicroBatching:
    tokens: int
    checkpointing: bool = False
    held: int = field(default=0, compare=False)
    """The tokens whose activations fit at once, for a loss that needs a whole batch."""
    pass_tokens: int = field(default=2**20, compare=False)
    """One more pass costs as much as this many tokens: the host's time, or reading all weights again."""

    def cut(self, examples: Sequence[Sized], *, packed: bool) -> list[list[int]]:
        """Indices into `examples`. An example longer than the limit goes alone."""
        lengths = [len(example) for example in examples]
        if not packed:
            return _cut_for_padding(lengths, self.tokens, self.pass_tokens)
        # Even parts: a last one of a few tokens would waste a pass over the weights.
        even = sum(lengths) / math.ceil(sum(lengths) / self.tokens)
        parts: list[list[int]] = []
        filled = math.inf
        for index, length in enumerate(lengths):
            if filled >= even or filled + length > self.tokens:
                parts.append([])
                filled = 0
            parts[-1].append(index)
            filled += length
        return parts

    def fitting(self, examples: Sequence[Sized], attempt: Callable[[], T]) -> T:
        """Call `attempt` until it fits in memory. It must start afresh each time."""
        trim_memory()
        while True:
            try:
                return attempt()
            except Exception as error:
                if not is_out_of_memory(error) or not self._shrink(examples):
                    raise
            # Only here is the failed pass's traceback gone, and its tensors with it.
            release_memory()

    def _shrink(self, examples: Sequence[Sized]) -> bool:
        longest, in_use = max(map(len, examples)), min(self.tokens, sum(map(len, examples)))
        self.held = 0
        if in_use > longest:
            self.tokens = max(longest, in_use // 2)
        elif not self.checkpointing:
            self.checkpointing = True
        else:
            return False
        logger.warning("Out of memory. Trying again with %s; the gradient is the same.", self)
        return True

    def __str__(self) -> str:
        return f"micro-batches of {self.tokens:,} tokens{' and gradient checkpointing' * self.checkpointing}"


def _cut_for_padding(lengths: list[int], limit: int, pass_tokens: int) -> list[list[int]]:
    """Parts of like lengths, with the least sum of padded tokens and of `pass_tokens` for each part."""
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    costs, ends = np.zeros(len(order) + 1), [0] * len(order)
    for start in reversed(range(len(order))):
        width = max(1, lengths[order[start]])
        rest = costs[start + 1 : start + 1 + max(1, limit // width)]
        totals = pass_tokens + width * np.arange(1, len(rest) + 1) + rest
        costs[start], ends[start] = totals.min(), start + 1 + int(totals.argmin())
    parts, start = [], 0
    while start < len(order):
        parts.append(order[start : (start := ends[start])])
    return parts
