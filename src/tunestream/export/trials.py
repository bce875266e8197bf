"""The trials as an Optuna study, for Optuna's plots and for optuna-dashboard."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState
from sqlalchemy.exc import SQLAlchemyError

from tunestream import wording
from tunestream.errors import InputError
from tunestream.search.importance import to_optuna
from tunestream.search.space import Space
from tunestream.store.database import scalars
from tunestream.store.result import Result, TrialResult, ranking_of, stored_params
from tunestream.urls import redact
from tunestream.verdict.sentence import verdict_of

_STATES = {
    "finished": TrialState.COMPLETE,
    "paused": TrialState.PRUNED,  # Optuna has no paused state.
    "diverged": TrialState.FAIL,
    "failed": TrialState.FAIL,
}


def export_trials(result: Result, url: str, name: str | None = None) -> str:
    """Says what it wrote. An earlier export of the same study is replaced, and nothing else ever is."""
    assert result.path
    if not result.segments:
        raise InputError(f"The study in {result.path} has no trial to export yet.")
    url = url if "://" in url else f"sqlite:///{Path(url).expanduser()}"
    name, origin = name or result.path.resolve().name, str(result.path.resolve())
    _refuse_a_study_folders_database(url)
    space, now = Space.parse(result.space), datetime.now()
    trials = [_frozen(result, space, trial, now) for trial in result.trials]
    with _opened(url) as storage:
        if name in optuna.get_all_study_names(storage):
            _remove_earlier_export(storage, name, origin)
        study = optuna.create_study(storage=storage, study_name=name, direction=result.direction)
        study.set_user_attr("tunestream", origin)
        study.set_user_attr("metric", result.metric)
        study.set_user_attr("verdict", verdict_of(result)[1])
        study.add_trials(trials)
    return f'Wrote {wording.counted(len(trials), "trial")} to {redact(url)}, as the study "{name}".'


def _refuse_a_study_folders_database(url: str) -> None:
    file = Path(url.removeprefix("sqlite:///"))
    if url.startswith("sqlite:///") and file.name == "study.db" and file.is_file():
        with file.open("rb") as opened:
            if opened.read(72)[68:] == b"tune":  # SQLite's application id
                raise InputError(f"{file} is tunestream's own database. Give Optuna a file of its own.")


@contextmanager
def _opened(url: str) -> Iterator[optuna.storages.RDBStorage]:
    verbosity, storage = optuna.logging.get_verbosity(), None
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        storage = optuna.storages.RDBStorage(url)
        yield storage
    except InputError:
        raise
    except (SQLAlchemyError, ImportError, ValueError, RuntimeError, optuna.exceptions.OptunaError) as error:
        cause = redact(str(error.__cause__ or error)).partition("\n")[0]
        raise InputError(
            f"Cannot write to the Optuna storage {redact(url)}: {cause}\n"
            "Give a URL like sqlite:///optuna.db, in a folder that exists, or install the database's driver."
        ) from error
    finally:
        optuna.logging.set_verbosity(verbosity)
        if storage:
            storage.remove_session()
            storage.engine.dispose()


def _remove_earlier_export(storage: optuna.storages.RDBStorage, name: str, origin: str) -> None:
    study = optuna.load_study(study_name=name, storage=storage)
    is_untouched = all("tunestream_state" in trial.user_attrs for trial in study.get_trials(deepcopy=False))
    if study.user_attrs.get("tunestream") != origin or not is_untouched:
        raise InputError(
            f'That storage has a study "{name}" with other trials, so it is left as it is.\n'
            "Give this one another name with --name."
        )
    optuna.delete_study(study_name=name, storage=storage)


def _frozen(result: Result, space: Space, trial: TrialResult, now: datetime) -> FrozenTrial:
    params, distributions = to_optuna(space, space.from_json(stored_params(result)[trial.number]))
    state, ranking = _STATES[trial.state], ranking_of(result)
    notes: dict[str, Any] = {"tunestream_state": trial.state} | (
        {"cause": trial.cause} if trial.cause else {}
    )
    # Optuna would take a trial that the guard refused for its best.
    if state is TrialState.COMPLETE and result.best and ranking.gain(trial.value or 0, result.best.value) > 0:
        state, notes["cause"] = TrialState.PRUNED, "refused by the guard"
    frozen = optuna.create_trial(
        state=state,
        value=None if state is TrialState.FAIL else trial.value,
        params=params,
        distributions=distributions,
        intermediate_values={step: value for step, value in trial.curve if value is not None},
        user_attrs=scalars(trial.records) | notes,
    )
    if trial.segments:  # A study keeps no dates, only its own clock, so it is laid out to end now.
        began, first, last = (
            now - timedelta(seconds=result.seconds or 0),
            trial.segments[0],
            trial.segments[-1],
        )
        frozen.datetime_start = began + timedelta(seconds=first.ended - first.seconds)
        frozen.datetime_complete = began + timedelta(seconds=last.ended)
    return frozen
