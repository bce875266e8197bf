"""Which prompts are held out. They are named by their hashes, once for the whole study, so that
equal prompts share a split in whichever source, and wherever in it, they turn up."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

from tunestream.data.examples import Example

SHARE = 0.1
MOST = {"validation": 200, "test": 500}
_FEWEST_A_SOURCE = 32
"""With many sources the bounds give way, so that each source's score still means something."""
_FEWEST_GROUPS = 10
"""No few large groups may use up a bound: `thin_out` then takes some examples of each."""
_TOO_LARGE = 0.3
"""A prompt or group that makes up this much of its source is held out only if nothing else can be."""


def choose_holdout(
    groups: Mapping[str, Counter[int]], splits: Sequence[str], barred: Collection[int] = ()
) -> dict[str, list[int]]:
    """The hashes of each of `splits`, given how many examples each source's sample has of each hash.

    Validation lies under one threshold and test over another, each of which cuts off a tenth of the
    study's sample. Of these a source gives only the most extreme, up to its part of the bound. The rest
    are trained on, so a large source loses no more than is really used for scoring. A small source that a
    threshold misses gives its most extreme hash, or the score would be blind to that source.
    """
    owners: dict[int, dict[str, int]] = {}
    for name, counts in groups.items():
        for group, examples in counts.items():
            owners.setdefault(group, {})[name] = examples
    totals = {name: counts.total() for name, counts in groups.items()}
    chooser = _Chooser(owners, totals)
    ascending = sorted(group for group in owners if group not in barred)
    return {
        split: chooser.choose(ascending if split == "validation" else ascending[::-1], split)
        for split in splits
    }


def quota(split: str, sources: int) -> int:
    return max(_FEWEST_A_SOURCE, MOST[split] // sources)


def thin_out(examples: list[Example], most: int) -> list[Example]:
    """All of them, unless they are well over `most`. Then `most`, of as many groups as there are."""
    if len(examples) <= 1.5 * most:
        return examples
    seen: Counter[int] = Counter()
    ranks = []
    for place, example in enumerate(examples):
        ranks.append((seen[example.group], place))
        seen[example.group] += 1
    return [examples[place] for place in sorted(place for _, place in sorted(ranks)[:most])]


class _Chooser:
    def __init__(self, owners: dict[int, dict[str, int]], totals: dict[str, int]) -> None:
        self._owners, self._totals = owners, totals
        self._training = dict(totals)
        self._taken: set[int] = set()

    def choose(self, order: list[int], split: str) -> list[int]:
        examples = SHARE * sum(self._totals.values())
        # Tiny data gets a validation set first, and a test set only from ten examples on.
        wanted = max(1, round(examples)) if split == "validation" else math.floor(examples)
        chosen = self._up_to(filter(self._is_modest, order), wanted, quota(split, len(self._totals)))
        for name, total in self._totals.items():
            is_scored = any(name in self._owners[group] for group in chosen)
            if not is_scored and (split == "validation" or SHARE * total >= 1):
                own = (group for group in order if name in self._owners[group])
                chosen += self._up_to(filter(self._is_modest, own), 1, 1)
        if not chosen and split == "validation":
            smallest_first = sorted(order, key=lambda group: sum(self._owners[group].values()))
            chosen = self._up_to(smallest_first, 1, 1)
        return chosen

    def _up_to(self, order: Iterable[int], wanted: int, most: int) -> list[int]:
        chosen: list[int] = []
        given: Counter[str] = Counter()
        for group in order:
            if wanted <= 0:
                break
            if not self._is_free(group):
                continue
            owners = self._owners[group]
            wanted -= sum(owners.values())
            if any(given[name] < most for name in owners):
                chosen.append(group)
                self._taken.add(group)
                for name, count in owners.items():
                    given[name] += min(count, max(1, most // _FEWEST_GROUPS))
                    self._training[name] -= count
        return chosen

    def _is_free(self, group: int) -> bool:
        """Whether it is in no split yet, and all its sources have more to train on."""
        owners = self._owners[group].items()
        return group not in self._taken and all(count < self._training[name] for name, count in owners)

    def _is_modest(self, group: int) -> bool:
        owners = self._owners[group].items()
        return all(count == 1 or count <= _TOO_LARGE * self._totals[name] for name, count in owners)
