"""What can be refused before a model is loaded or a row is read."""

import glob
import os

from tunestream.config.functions import load_function
from tunestream.config.hyperparameters import Scale
from tunestream.config.models import each_candidate
from tunestream.config.source import Source
from tunestream.config.study import Study
from tunestream.errors import InputError, no_such_file
from tunestream.finetune.space import space_for
from tunestream.search.policies import find_policy
from tunestream.store.folder import StudyFolder
from tunestream.tasks import check_for_any_task
from tunestream.tuning.settings import check_first, check_runs
from tunestream.tuning.warm_start import load_earlier

# Importing the libraries and loading the smallest model take about this long.
_LEAST_SECONDS = 5


def check(study: Study) -> None:
    for source in all_sources(study):
        _check_path(source)
    check_for_any_task(study, check_task)
    find_policy(study.policy)
    StudyFolder.check(str(study.out))
    if study.start_from and not os.path.exists(os.path.join(str(study.out), "study.db")):
        load_earlier(study.start_from)
    for metric in (study.metric, *(reward.as_metric for reward in study.reward)):
        if metric and metric.is_custom:
            load_function(metric.name)
    budget, length = study.budget, study.train.length
    check_runs(budget, str(budget))
    if budget.unit == "seconds" and budget.amount < _LEAST_SECONDS:
        raise InputError(
            f'budget: "{budget}" is too small even to load a model. Give more time, or runs: "1x".'
        )
    if length and length.unit == "tokens":
        check_token_budget(study, int(length.amount))


def check_task(study: Study) -> None:
    """Whether its keys suit its task."""
    even = {source.name: 1 / len(study.data) for source in study.data}
    for _, own in each_candidate(study):
        space = space_for(own, Scale(own.train.method), even, even)
        # A bound that is left to the default isn't known until the model is loaded.
        if not any(map(_leaves_a_bound, own.search.values())):
            check_first(space, own.try_first)
    if study.require:
        from tunestream.finetune.requirements import check_names

        check_names(study)


def _leaves_a_bound(entry: object) -> bool:
    return isinstance(entry, dict) and "choices" not in entry and not {"low", "high"} <= entry.keys()


def check_token_budget(study: Study, length: int) -> None:
    if study.budget.unit == "tokens" and study.budget.amount < length:
        raise InputError(
            f'budget: "{study.budget}" is too small for one full run of {length:,} tokens.\n'
            f"Raise it, or shorten the run: 'train.length={max(1, int(study.budget.amount) // 10)} tokens'"
        )


def all_sources(study: Study) -> list[Source]:
    return [*study.data, *study.validation, *study.test, *(study.guard.data if study.guard else [])]


def _check_path(source: Source) -> None:
    """Only local paths are absolute by now. Whatever else is wrong with a source shows when it is opened."""
    path = source.path
    if not path or not os.path.isabs(path) or os.path.exists(path) or glob.has_magic(path) or "::" in path:
        return
    raise no_such_file(path)
