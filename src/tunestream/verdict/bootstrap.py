"""The gain of one model over another on the same examples, with its 95% interval."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunestream.search.ranking import Ranking
from tunestream.store.records import Gain
from tunestream.train.scores import Scores

Array = NDArray[np.float64]

RESAMPLES = 2000
FEWEST_DIFFERING = 6
"""Five groups all favour one model by chance once in 16 times, so no fewer than six can show a gain."""
_NORMAL = 1.959964


def count_groups(scores: Scores) -> int:
    return len(np.unique(np.concatenate(list(scores.groups.values()))))


def paired_gain(pairs: Sequence[tuple[Scores, Scores]], ranking: Ranking, seed: int) -> Gain:
    """The mean gain of each pair's first model over its second. All were scored on the same rows.

    Whole groups are drawn, within each source, and every model is scored on the same draw.
    """
    value = float(np.mean([ranking.gain(ours.value, theirs.value) for ours, theirs in pairs]))
    groups = _Groups(pairs[0][0])
    totals = [(groups.totals(ours), groups.totals(theirs)) for ours, theirs in pairs]
    differing = groups.count_differing(totals)
    if max(groups.sizes) < 2:
        return Gain(value + 0.0, None, None)
    drawn, by_source = _resample(pairs[0][0], groups, totals, np.random.default_rng(seed))
    low, high = np.nanquantile(ranking.gain(1, 0) * drawn, [0.025, 0.975])
    # Percentiles alone are too narrow on small sets, for the reason that Student's t is wider than z.
    widen = student(_degrees_of_freedom(pairs[0][0], groups, by_source)) / _NORMAL
    low, high = value - widen * max(value - low, 0), value + widen * max(high - value, 0)
    if differing < FEWEST_DIFFERING:
        low, high = min(low, 0), max(high, 0)
    return Gain(value + 0.0, float(low) + 0.0, float(high) + 0.0)  # Adding zero mends a negative zero.


def with_seed_noise(gain: Gain, seed_gains: Sequence[float], averaged: int) -> Gain:
    """Widen the interval of a mean over `averaged` seeds by the spread that `seed_gains` show."""
    if gain.low is None or gain.high is None or len(seed_gains) < 2:
        return gain
    noise = student(len(seed_gains) - 1) * float(np.std(seed_gains, ddof=1)) / math.sqrt(averaged)
    below, above = math.hypot(gain.value - gain.low, noise), math.hypot(gain.high - gain.value, noise)
    return Gain(gain.value, gain.value - below, gain.value + above)


def student(degrees_of_freedom: float) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(degrees_of_freedom, 0.975))


class _Groups:
    """Numbers the groups. One that occurs in several sources is drawn once, with the first of them."""

    def __init__(self, scores: Scores) -> None:
        numbers: dict[int, int] = {}
        self.sizes: list[int] = []
        self.group_of: dict[str, NDArray[np.intp]] = {}
        for name, hashes in scores.groups.items():
            before = len(numbers)
            self.group_of[name] = np.array([numbers.setdefault(g, len(numbers)) for g in hashes.tolist()])
            self.sizes.append(len(numbers) - before)
        self.count, self._numbers = len(numbers), numbers

    def totals(self, scores: Scores) -> dict[str, Any]:
        """By source, a row for each group. Another tokenizer may have cut a group into other examples."""
        from scipy.sparse import csr_array

        totals = {}
        for name in scores.counts:
            rows = np.array([self._numbers.get(group, -1) for group in scores.groups[name].tolist()])
            known = np.flatnonzero(rows >= 0)
            members = csr_array((np.ones(len(known)), (rows[known], known)), shape=(self.count, len(rows)))
            totals[name] = members @ scores.terms(name)
        return totals

    def count_differing(self, totals: Sequence[tuple[dict[str, Array], dict[str, Array]]]) -> int:
        differs = [np.ravel(abs(ours[n] - theirs[n]).sum(1)) != 0 for ours, theirs in totals for n in ours]
        return int(np.any(differs, axis=0).sum())

    def draw(self, resamples: int, rng: np.random.Generator) -> Array:
        """How often each group is drawn. Drawing n - 1 of n gives the unbiased variance (Rao and Wu)."""
        parts = []
        for size in filter(None, self.sizes):
            draws = max(1, size - 1)
            picks = rng.integers(size, size=(resamples, draws)) + size * np.arange(resamples)[:, None]
            times = np.bincount(picks.ravel(), minlength=resamples * size).reshape(resamples, size)
            parts.append(times * (size / draws))
        return np.concatenate(parts, axis=1)


def _resample(
    scores: Scores,
    groups: _Groups,
    totals: Sequence[tuple[dict[str, Array], dict[str, Array]]],
    rng: np.random.Generator,
) -> tuple[Array, Array]:
    """The difference in each resample: over all sources, and as a row for each source."""
    names = list(scores.counts)
    subsets = [names, *([name] for name in names)] if len(names) > 1 else [names]
    widest = max(groups.count, *(total.shape[1] for total in totals[0][0].values()))
    at_once = max(1, min(RESAMPLES, 2_000_000 // widest))
    parts = []
    for _ in range(math.ceil(RESAMPLES / at_once)):
        times = groups.draw(at_once, rng)
        difference = np.zeros((len(subsets), at_once))
        for pair in totals:
            for sign, model in zip((1, -1), pair, strict=True):
                sums = {name: times @ model[name] for name in names}
                difference += [sign * scores.value_of({n: sums[n] for n in subset}) for subset in subsets]
        parts.append(difference / len(totals))
    drawn = np.concatenate(parts, axis=1)
    return drawn[0], drawn[-len(names) :]


def _degrees_of_freedom(scores: Scores, groups: _Groups, by_source: Array) -> float:
    """Welch and Satterthwaite's: a small source that brings most of the noise leaves few."""
    weights = np.array([scores.weights.get(name, 1.0) for name in groups.group_of])
    sizes = np.array([len(set(numbers.tolist())) for numbers in groups.group_of.values()])
    variances = weights**2 * np.nan_to_num(np.nanvar(by_source, axis=1))
    if not variances.sum() > 0:
        return max(1, groups.count - 1)
    shares = variances / variances.sum()
    return float(1 / (shares**2 / np.maximum(sizes - 1, 1)).sum())
