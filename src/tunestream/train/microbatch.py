"""Cut a batch into micro-batches by tokens, and into smaller ones when memory runs out."""

import logging
import math
from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass, field
from typing import TypeVar

from tunestream.train.device import is_out_of_memory, release_memory, trim_memory

T = TypeVar("T")
logger = logging.getLogger("tunestream")


@dataclass
class MicroBatching:
    tokens: int
    checkpointing: bool = False
    held: int = field(default=0, compare=False)
    """The tokens whose activations fit at once, for a loss that needs a whole batch."""

    def cut(self, examples: Sequence[Sized], *, packed: bool) -> list[list[int]]:
        """Indices into `examples`. An example longer than the limit goes alone."""
        lengths = [len(example) for example in examples]
        if not packed:
            return _cut_for_padding(lengths, self.tokens)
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


def _cut_for_padding(lengths: list[int], limit: int) -> list[list[int]]:
    parts: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if not parts or (len(parts[-1]) + 1) * lengths[parts[-1][0]] > limit:
            parts.append([])
        parts[-1].append(index)
    return parts
