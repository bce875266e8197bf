"""Which prompts are held out. They are named by their hashes, once for the whole study, so that
equal prompts share a split wherever they occur, in any source."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

from tunestream.data.examples import E

SHARE = 0.1
MAX_EXAMPLES = {"validation": 200, "test": 500}
_MIN_PER_SOURCE = 32
"""With many sources this overrides `MAX_EXAMPLES`, so that each source's score still means something."""
_MIN_GROUPS = 10
"""A quota is spread over at least this many groups. If they are large, `subsample` takes part of each."""
_MAX_GROUP_SHARE = 0.3
"""A prompt or group that makes up this much of its source is held out only if nothing else can be."""


def choose_holdout(
    groups: Mapping[str, Counter[int]],
    splits: Sequence[str],
    excluded: Collection[int] = (),
    classes: Mapping[int, str] | None = None,
    most: Mapping[str, int] = MAX_EXAMPLES,
) -> dict[str, list[int]]:
    """The hashes of each of `splits`, given how many examples each source's sample has of each hash.

    Validation lies under one threshold and test over another, each of which cuts off a tenth of the
    study's sample. Of these a source gives only the most extreme, up to its quota of examples. The rest
    are trained on, so a large source loses no more than is really used for scoring. A small source that a
    threshold misses gives its most extreme hash, or the score would ignore that source.

    With the `classes` of the hashes, each class gives its share, and at least one hash if it can spare it.
    """
    owners: dict[int, dict[str, int]] = {}
    for name, counts in groups.items():
        for group, examples in counts.items():
            owners.setdefault(group, {})[name] = examples
    totals = {name: counts.total() for name, counts in groups.items()}
    chooser = _Chooser(owners, totals)
    ascending = sorted(group for group in owners if group not in excluded)
    held = {}
    for split in splits:
        order = ascending if split == "validation" else ascending[::-1]
        spared = _spared_by_classes(order, classes, split) if classes else []
        least = len({classes[group] for group in spared}) if classes else 0
        held[split] = chooser.choose(spared or order, split, least, quota(split, len(totals), most))
    return held


def _spared_by_classes(order: list[int], classes: Mapping[int, str], split: str) -> list[int]:
    """Half of each class is kept for training, and validation has the first claim on the rest."""
    labels = [classes[group] for group in order]
    sizes, taken, spared = Counter(labels), Counter[str](), []
    for index in by_class(labels):
        taken[label := labels[index]] += 1
        if taken[label] <= (sizes[label] // 2 + (split == "validation")) // 2:
            spared.append(order[index])
    return spared


def by_class(labels: Sequence[str | None]) -> list[int]:
    """Their indices, one of each class first, in an order whose every start has the classes' shares."""
    sizes, seen, ranks = Counter(labels), Counter[str | None](), []
    for label in labels:
        ranks.append(seen[label] / sizes[label])
        seen[label] += 1
    return sorted(range(len(labels)), key=ranks.__getitem__)


def stratified(examples: list[E], limit: int) -> list[E]:
    """`limit` of them, or one of each class if that is more."""
    order = sorted(range(len(examples)), key=_ranks_in_groups(examples).__getitem__)
    labels = [examples[index].label for index in order]
    chosen = by_class(labels)[: max(limit, len(set(labels)))]
    return [examples[index] for index in sorted(order[index] for index in chosen)]


def _ranks_in_groups(examples: list[E]) -> list[int]:
    seen, ranks = Counter[int](), []
    for example in examples:
        ranks.append(seen[example.group])
        seen[example.group] += 1
    return ranks


def quota(split: str, sources: int, most: Mapping[str, int] = MAX_EXAMPLES) -> int:
    return max(_MIN_PER_SOURCE, most[split] // sources)


def subsample(examples: list[E], limit: int, *, by_classes: bool = False) -> list[E]:
    """All of them, unless they are well over `limit`. Then `limit`, of as many groups as there are."""
    if len(examples) <= 1.5 * limit:
        return examples
    if by_classes:
        return stratified(examples, limit)
    order = sorted(range(len(examples)), key=_ranks_in_groups(examples).__getitem__)
    return [examples[place] for place in sorted(order[:limit])]


class _Chooser:
    def __init__(self, owners: dict[int, dict[str, int]], totals: dict[str, int]) -> None:
        self._owners, self._totals = owners, totals
        self._training = dict(totals)
        self._taken: set[int] = set()

    def choose(self, order: list[int], split: str, least: int, limit: int) -> list[int]:
        """The first `least` of `order` are chosen whatever the share and the quota."""
        examples = SHARE * sum(self._totals.values())
        # Tiny data gets a validation set first, and a test set only from ten examples on.
        wanted = max(1, round(examples)) if split == "validation" else math.floor(examples)
        chosen = self._up_to(filter(self._is_small_enough, order), wanted, limit)
        for group in filter(self._is_small_enough, order[:least] if wanted else ()):
            chosen += self._up_to([group], 1, 1)
        for name, total in self._totals.items():
            is_scored = any(name in self._owners[group] for group in chosen)
            if not is_scored and (split == "validation" or SHARE * total >= 1):
                own = (group for group in order if name in self._owners[group])
                chosen += self._up_to(filter(self._is_small_enough, own), 1, 1)
        if not chosen and split == "validation":
            smallest_first = sorted(order, key=lambda group: sum(self._owners[group].values()))
            chosen = self._up_to(smallest_first, 1, 1)
        return chosen

    def _up_to(self, order: Iterable[int], wanted: int, limit: int) -> list[int]:
        chosen: list[int] = []
        given: Counter[str] = Counter()
        for group in order:
            if wanted <= 0:
                break
            if not self._is_free(group):
                continue
            owners = self._owners[group]
            wanted -= sum(owners.values())
            if any(given[name] < limit for name in owners):
                chosen.append(group)
                self._taken.add(group)
                for name, count in owners.items():
                    given[name] += min(count, max(1, limit // _MIN_GROUPS))
                    self._training[name] -= count
        return chosen

    def _is_free(self, group: int) -> bool:
        """Whether it is in no split yet, and all its sources have more to train on."""
        owners = self._owners[group].items()
        return group not in self._taken and all(count < self._training[name] for name, count in owners)

    def _is_small_enough(self, group: int) -> bool:
        owners = self._owners[group].items()
        return all(count == 1 or count <= _MAX_GROUP_SHARE * self._totals[name] for name, count in owners)
