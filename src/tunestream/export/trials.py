"""The trials as an Optuna study, for Optuna's plots and for optuna-dashboard."""

from pathlib import Path
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState
from sqlalchemy.exc import SQLAlchemyError

from tunestream import wording
from tunestream.errors import InputError
from tunestream.search.distributions import to_optuna
from tunestream.search.space import Space
from tunestream.store.database import scalars
from tunestream.store.result import Result, TrialResult, ranking_of, stored_params
from tunestream.urls import redact
from tunestream.verdict.sentence import verdict_of

_STATES = {"finished": TrialState.COMPLETE, "paused": TrialState.PRUNED}
"""Optuna has no paused state. A trial that diverged or failed is FAIL."""


def export_trials(result: Result, url: str, name: str | None = None) -> str:
    """Says what it wrote. An earlier export of the same study is replaced, and nothing else ever is."""
    assert result.path
    if not result.segments:
        raise InputError(f"The study in {result.path} has no trial to export yet.")
    url, folder = url if "://" in url else f"sqlite:///{Path(url).expanduser()}", result.path.resolve()
    file = Path(url.removeprefix("sqlite:///"))
    if (
        file.name == "study.db" and file.is_file() and file.read_bytes()[68:72] == b"tune"
    ):  # Its application id.
        raise InputError(f"{url} is tunestream's own database. Give Optuna a file of its own.")
    name, space = name or folder.name, Space.parse(result.space)
    try:
        storage = optuna.storages.RDBStorage(url)
    except (SQLAlchemyError, ImportError, ValueError, RuntimeError, optuna.exceptions.OptunaError) as error:
        cause = redact(str(error.__cause__ or error)).partition("\n")[0]
        raise InputError(
            f"Cannot open the Optuna storage {redact(url)}: {cause}\n"
            "Give a URL like sqlite:///optuna.db, in a folder that exists, or install the database's driver."
        ) from error
    if name in optuna.get_all_study_names(storage):
        earlier = optuna.load_study(study_name=name, storage=storage)
        is_untouched = all("tunestream_state" in trial.user_attrs for trial in earlier.trials)
        if earlier.user_attrs.get("tunestream") != str(folder) or not is_untouched:
            raise InputError(f'That storage has a study "{name}" with other trials. Give another --name.')
        optuna.delete_study(study_name=name, storage=storage)
    study = optuna.create_study(storage=storage, study_name=name, direction=result.direction)
    study.set_user_attr("tunestream", str(folder))
    study.set_user_attr("metric", result.metric)
    study.set_user_attr("verdict", verdict_of(result)[1])
    study.add_trials([_frozen(result, space, trial) for trial in result.trials])
    return f'Wrote {wording.counted(len(result.trials), "trial")} to {redact(url)}, as the study "{name}".'


def _frozen(result: Result, space: Space, trial: TrialResult) -> FrozenTrial:
    params, distributions = to_optuna(space, space.from_json(stored_params(result)[trial.number]))
    state, cause, ranking = _STATES.get(trial.state, TrialState.FAIL), trial.cause, ranking_of(result)
    # Optuna would take a trial that the guard refused for its best.
    if state is TrialState.COMPLETE and result.best and ranking.gain(trial.value or 0, result.best.value) > 0:
        state, cause = TrialState.PRUNED, "refused by the guard"
    notes: dict[str, Any] = {"tunestream_state": trial.state} | ({"cause": cause} if cause else {})
    return optuna.create_trial(
        state=state,
        value=None if state is TrialState.FAIL else trial.value,
        params=params,
        distributions=distributions,
        intermediate_values={step: value for step, value in trial.curve if value is not None},
        user_attrs=scalars(trial.records) | notes,
    )
