"""`tune()`: search the hyperparameters of any objective."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tunestream.config.units import Budget, parse_bytes
from tunestream.errors import InputError
from tunestream.search.space import Space
from tunestream.store.folder import StudyFolder
from tunestream.store.result import Result
from tunestream.tuning.driver import drive
from tunestream.tuning.settings import Settings
from tunestream.workers.trial import Trial

__all__ = ["tune"]


def tune(
    objective: Callable[[Trial], Any],
    space: Mapping[str, Any],
    *,
    steps: int,
    budget: str,
    seed: int = 0,
    direction: str = "minimize",
    out: str | os.PathLike[str] | None = None,
    workers: int = 1,
    policy: Any = "auto",
    try_first: Sequence[Mapping[str, Any]] | Mapping[str, Any] = (),
    start_from: str | os.PathLike[str] | None = None,
    ray: str | None = None,
    checkpoint_limit: str | int | None = None,
) -> Result:
    """Search `space` for the parameters with which `objective` ends best.

    Args:
        objective: Called once for each segment of a trial. It trains inside `trial.steps(...)` and
            returns the metric.
        space: Each parameter's range or choices: `{"lr": {"low": 1e-5, "high": 1e-2, "log": True}}`.
        steps: The length of one full run; 1 for a function that runs in one piece.
        budget: Full runs ("10x") or a time ("30m").
        seed: Decides the search, and `trial.seed`.
        direction: "minimize" or "maximize".
        out: The study's folder. The same call resumes it, and a larger budget extends it.
        workers: With more than one, segments run in other processes.
        policy: "auto", "random", "grid", "asha", or an Optuna sampler.
        try_first: Configurations to run first. Parameters that one leaves out take their priors.
        start_from: An earlier study's folder, to learn from.
        ray: The address of a Ray cluster, or "local".
        checkpoint_limit: The space for checkpoints, such as "20GB".
    """
    if not callable(objective):
        raise InputError(
            f"The objective is a {type(objective).__name__}. Pass a function that takes a trial."
        )
    parsed = Space.parse(space)
    settings = Settings(
        steps=steps,
        budget=Budget.parse(budget),
        seed=seed,
        direction=direction,
        workers=workers,
        ray=ray,
        policy=policy,
        first=[try_first] if isinstance(try_first, Mapping) else try_first or (),
        start_from=start_from,
        checkpoint_limit=None if checkpoint_limit is None else parse_bytes(checkpoint_limit),
    )
    with StudyFolder(out) as folder:
        drive(objective, parsed, folder, settings)
        result = folder.write_result()
        for trial in result.trials:  # Choices that JSON can't hold come back as themselves.
            trial.params.update(parsed.from_json(trial.params))
        if out is None and result.best and (saved := folder.checkpoints.get(result.best.trial)):
            result._best_checkpoint = saved.in_memory()
    return result
