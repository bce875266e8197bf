"""Prompts that the user's own validation or test data shares with the training data."""

import logging
from collections import Counter
from collections.abc import Iterable

logger = logging.getLogger("tunestream")


class Overlap:
    def __init__(self, split: str, groups: Counter[int]) -> None:
        self.groups = groups
        """How many of the split's examples have each prompt."""
        self._split = split
        self._shared: dict[str, set[int]] = {}
        self._reported = 0

    def add(self, source: str, groups: Iterable[int]) -> None:
        if shared := self.groups.keys() & groups:
            self._shared.setdefault(source, set()).update(shared)

    def report(self, seen_all: bool) -> None:
        shared = dict(self._shared)  # Loading threads may be adding to it.
        examples = sum(self.groups[group] for group in set().union(*shared.values()))
        if examples > self._reported:
            self._reported = examples
            logger.warning(
                f"The {self._split} data overlaps the training data: {'' if seen_all else 'at least '}"
                f"{examples:,} of its {self.groups.total():,} examples have a prompt that is also in "
                f"{', '.join(sorted(shared))}. That flatters the score: take them out of one side."
            )
