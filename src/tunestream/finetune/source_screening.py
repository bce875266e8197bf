"""Before the search: which sources are unlike the validation data, by asking the model.

One short run trains on the default mixture and then on the validation set. The second part lowers the loss
of sources that resemble that set, and not of others (Moore and Lewis, 2010). The run is then thrown away.
"""

import logging
import random
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np

from tunestream import wording
from tunestream.config.scoring import Metric
from tunestream.data.examples import Example
from tunestream.finetune.facts import FineTuningFacts, Screening
from tunestream.finetune.plan import STEPS
from tunestream.finetune.preparation import Prepared
from tunestream.search.dimensions import Array
from tunestream.store.folder import StudyFolder
from tunestream.train.scores import HeldOut

logger = logging.getLogger("tunestream")

_PART = 0.1
"""Of a full run: the length of each of the two parts."""
_SAMPLE, _LEAST_SAMPLE, _MOST_DRAWN = 24, 4, 4096
"""Examples: scored from each source, needed to judge one, and read to find them."""


def screening(prepared: Prepared, folder: StudyFolder, runs: float) -> Screening:
    """Done once, when the budget of `runs` first has room for it and for a trial of its mixture."""
    facts, context = FineTuningFacts(folder.database), prepared.context
    if facts.screening:
        return facts.screening
    is_long_enough = _PART * prepared.plan.length.full >= _LEAST_SAMPLE * context.sizes.example_tokens
    # A holdout is drawn from every source, so it could tell none apart.
    wanted = prepared.plan.searches_mixture and context.study.validation and context.study.policy == "auto"
    wanted = wanted and "loss" in context.task_type.metrics
    if not (wanted and is_long_enough and runs - _runs_spent(folder) >= 1 + 2 * _PART):
        return Screening(runs=0.0, mixture=None)
    shares = prepared.plan.priors["mixture"]
    unlike = unlike_sources(_loss_drops(prepared))
    if unlike:
        logger.info("%s: unlike the validation data, so also tried without.", wording.listed(unlike))
    mixture = {name: 0.0 if name in unlike else share for name, share in shares.items()}
    facts.screening = found = Screening(runs=2 * _PART, mixture=mixture if unlike else None)
    return found


def _runs_spent(folder: StudyFolder) -> float:
    """The default's run counts before it has begun."""
    return max(1, sum(segment.cost for segment in folder.database.segments()) / STEPS)


def unlike_sources(drops: Mapping[str, Array]) -> list[str]:
    """Those whose examples' losses fell by under half as much as the best source's, and beyond chance."""
    means = {name: float(found.mean()) for name, found in drops.items() if len(found) >= _LEAST_SAMPLE}
    variances = {name: drops[name].var(ddof=1) / len(drops[name]) for name in means}
    if not means or not np.isfinite(list(means.values())).all():
        return []
    best = max(means, key=means.__getitem__)
    return [
        name
        for name, mean in means.items()
        if means[best] - mean > max(means[best] / 2, 3 * np.sqrt(variances[best] + variances[name]))
    ]


def _loss_drops(prepared: Prepared) -> dict[str, Array]:
    context, params = prepared.context, prepared.plan.space.default() or {}
    part = int(_PART * prepared.plan.length.full)
    validation = [example for found in context.held_out("validation").examples.values() for example in found]
    random.Random(context.study.seed).shuffle(validation)
    with context.training(params | {"schedule": "constant"}, part, context.study.seed) as (run, examples):

        def losses() -> dict[str, Array]:
            scores = context.score(HeldOut(sample, {}), run.weights, Metric(name="loss"))
            return {name: counts[:, 0] / counts[:, 1] for name, counts in scores.counts.items()}

        list(run.updates_until(part))
        sample = _sample(examples, len(params["mixture"]))
        before, run.examples = losses(), _Cycle(validation)
        list(run.updates_until(2 * part))
        return {name: before[name] - after for name, after in losses().items()}


def _sample(examples: Any, sources: int) -> dict[str, list[Example]]:
    found = defaultdict[str, list[Example]](list)
    for example in islice(iter(examples.__next__, None), _MOST_DRAWN):
        if len(found[example.source]) < _SAMPLE:
            found[example.source].append(example)
        elif sum(map(len, found.values())) == _SAMPLE * sources:
            break
    return dict(found)


class _Cycle:
    """A list of examples as an endless stream."""

    def __init__(self, examples: Sequence[Example]) -> None:
        self._examples, self._taken = examples, 0

    def __next__(self) -> Example:
        self._taken += 1
        return self._examples[(self._taken - 1) % len(self._examples)]

    def peek(self) -> Example:
        return self._examples[self._taken % len(self._examples)]

    def state_dict(self) -> dict[str, Any]:
        return {"taken": self._taken}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._taken = state["taken"]
