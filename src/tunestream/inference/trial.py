"""`export --trial`: any trial's kept checkpoint as a model folder. It needs none of the study's data."""

import json
import logging
from contextlib import closing
from pathlib import Path
from typing import Any

from tunestream import wording
from tunestream.config.hyperparameters import Hyperparameters
from tunestream.errors import InputError
from tunestream.export.card import public_name, usage
from tunestream.export.loading import is_adapter
from tunestream.export.model import hand_over, merge_adapter, staged
from tunestream.inference.stored_study import MOVED, StoredStudy
from tunestream.store import checkpoint
from tunestream.store.checkpoint_store import CheckpointStore
from tunestream.store.database import Database
from tunestream.store.models import MODEL
from tunestream.store.result import ranked_trials, stored_params
from tunestream.store.trial_result import TrialResult, kept_step

logger = logging.getLogger("tunestream")

_MOST_LISTED = 20


def export_trial(study: StoredStudy, number: int, to: Path | None, *, merge: bool) -> Path:
    saved = _checkpoint(study, number)
    merge = merge and is_adapter(study.described)
    own = study.path / f"trial-{number}{'-merged' * merge}"
    facts, metric = _facts(study, number), wording.metric_name(study.result.metric)
    to = (to or own).expanduser().absolute()
    with staged(to, own, "trial.json", f"{json.dumps(facts, indent=2)}\n".encode()) as new:
        logger.info(f"Writing trial {number}, with validation {metric} {wording.score(facts['validation'])}.")
        _save(study, number, saved, new)
        if merge:
            merge_adapter(study.described, new)
        hand_over(study.result, study.described, new)
        (new / "README.md").write_text(_card(study, facts, merge), encoding="utf-8")
    return to


def _checkpoint(study: StoredStudy, number: int) -> checkpoint.Checkpoint:
    result = study.result
    with closing(Database(study.path / "study.db")) as database:
        store = CheckpointStore(database, study.path / "checkpoints", plain=True)
    held = [trial for trial in ranked_trials(result) if trial.value is not None and store.kept(trial.number)]
    saved = store.kept(number) if number in [trial.number for trial in held] else None
    if saved and saved.is_sound():
        return saved
    if saved:
        fault = f"The checkpoint of trial {number} is missing or damaged."
    elif not 0 <= number < len(result.trials):
        fault = f"{study.name} has no trial {number}."
    elif (state := result.trials[number].state) in ("failed", "diverged"):
        fault = f"Trial {number} {state}, so it has no checkpoint."
    else:
        fault = f"Trial {number} has no checkpoint: a study keeps only those that it may need again."
    others = [_listed(trial) for trial in held if trial.number != number]
    more = f" and {len(others) - _MOST_LISTED} more" if others[_MOST_LISTED:] else ""
    metric, listing = wording.metric_name(result.metric), ", ".join(others[:_MOST_LISTED]) + more
    fix = f"These have one, with their validation {metric}: {listing}" if others else "No other trial has one"
    raise InputError(f"{fault}\n{fix}.")


def _listed(trial: TrialResult) -> str:
    model = f", {wording.printable(trial.params[MODEL])}" if MODEL in trial.params else ""
    return f"{trial.number} ({wording.score(trial.value)}{model})"


def _facts(study: StoredStudy, number: int) -> dict[str, Any]:
    result, setup, trial = study.result, study.setup, study.result.trials[number]
    tokens = setup.length * kept_step(trial) / result.steps
    return {
        "trial": number,
        "model": public_name(setup.model),
        **({"adapter": public_name(setup.adapter)} if setup.adapter else {}),
        "params": {k: v for k, v in stored_params(result)[number].items() if k != MODEL},
        "length": wording.length(tokens, study.described.known_epoch),
        "metric": result.metric,
        "validation": trial.value,
    }


def _save(study: StoredStudy, number: int, saved: checkpoint.Checkpoint, folder: Path) -> None:
    """The model is built as the study built it, or the checkpoint's weights would have no place in it."""
    from tunestream.finetune.kept import KeptWeights
    from tunestream.train.pretrained import quietly
    from tunestream.train.weights import Weights

    setup, given = study.setup, study.described.study
    if not (settings := study.base_settings(setup.method, given.get("train", {}).get("lora_targets"))):
        raise InputError(f"The base model is no longer in {study.base_name}. Put it back.\n{MOVED}")
    base = study.task.load_model(settings, study.facts, setup.dtype)
    hparams = Hyperparameters.of(study.priors | stored_params(study.result)[number])
    with Weights(base, hparams, settings.seed) as weights, quietly():
        checkpoint.load(saved, {"run": KeptWeights(weights, study.context_class)}, plain=True, partly=True)
        study.task(base, study.encoder(), study.facts).save(weights, folder)


def _card(study: StoredStudy, facts: dict[str, Any], merged: bool) -> str:
    score = f"{wording.metric_name(facts['metric'])} was {wording.score(facts['validation'])}"
    return (
        f"# Trial {facts['trial']} of a tunestream study\n\n"
        f"It was trained for {facts['length']}, by {study.task.title}, and its validation {score}. "
        "`trial.json` has its base model and its hyperparameters. The licences of the base model and of the "
        "data apply to it.\n\n"
        + "\n\n".join(usage(study.result, study.described, merged=merged, exported=True))
        + "\n"
    )
