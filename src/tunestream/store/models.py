"""How each base model of a study of several has done so far."""

import math
from collections.abc import Sequence
from typing import Any

from tunestream import wording
from tunestream.config.models import candidate_name
from tunestream.search.ranking import Ranking
from tunestream.store.records import ListedModel, ModelStanding
from tunestream.store.trial_result import TrialResult


def standings(
    models: Sequence[ListedModel],
    trials: Sequence[TrialResult],
    ranking: Ranking,
    best: int | None,
    steps: int,
) -> list[ModelStanding]:
    """The winner's model first, and then by score. `ranking` has the guard's limit, if there is one."""
    found = []
    for model in models:
        own = [trial for trial in trials if candidate_name(trial.params) == model.name]
        scores = {
            trial.number: (not ranking.admits(trial.records), ranking.loss(trial.value))
            for trial in own
            if trial.value is not None and trial.state in ("finished", "paused")
        }
        leader = best if best in scores else min(scores, key=scores.__getitem__, default=None)
        done = [segment for trial in own for segment in trial.segments]
        tokens, seconds = (sum(s.records.get(name, 0) for s in done) for name in ("tokens", "train_seconds"))
        progress: dict[str, Any] = {
            "trial": leader,
            "validation": None if leader is None else trials[leader].value,
            "trials": len(own),
            "runs": sum(segment.cost for segment in done) / steps,
            "tokens_per_second": tokens / seconds if tokens and seconds else None,
        }
        order = leader is None or leader != best, (True, math.inf) if leader is None else scores[leader]
        found.append((order, ModelStanding(**dict(model), **progress)))
    return [standing for _, standing in sorted(found, key=lambda pair: pair[0])]


def table(models: Sequence[ModelStanding], metric: str) -> list[list[str]]:
    """The first row is the head."""
    rows = [
        [
            wording.printable(model.name),
            wording.amount(model.parameters),
            f"{model.tokens_per_second:,.0f}" if model.tokens_per_second else "-",
            f"{model.trials:,}",
            f"{model.runs:.3g}",
            wording.score(model.base),
            wording.score(model.validation),
        ]
        for model in models
    ]
    head = ["parameters", "tokens/s", "trials", "runs", "base", "best"]
    return [[f"{wording.metric_name(metric)} by model", *head], *rows] if rows else []


def short_names(models: Sequence[ModelStanding]) -> dict[str, str]:
    """By name: without the Hub's owner, where that still tells the models apart."""
    short = [m.name if m.name.endswith("/best") else m.name.rpartition("/")[2] for m in models]
    return {m.name: name if short.count(name) == 1 else m.name for m, name in zip(models, short, strict=True)}
