"""`export --trial`: any trial's kept checkpoint as a model folder. It needs none of the study's data."""

import json
from contextlib import closing
from pathlib import Path

from tunestream import wording
from tunestream.config.hyperparameters import Hyperparameters
from tunestream.errors import InputError
from tunestream.export.card import public_name, usage
from tunestream.export.model import missing_base
from tunestream.inference.stored_study import StoredStudy
from tunestream.store import checkpoint
from tunestream.store.checkpoint_store import CheckpointStore
from tunestream.store.database import Database
from tunestream.store.result import ranked_trials, stored_params
from tunestream.store.trial_result import kept_step


def trial_facts(study: StoredStudy, number: int, format: str) -> tuple[str, str]:
    """The name and the text of their file."""
    _checkpoint(study, number)
    result, setup, trial = study.result, study.setup, study.result.trials[number]
    facts = {
        "trial": number,
        "model": public_name(setup.model),
        **({"adapter": public_name(setup.adapter)} if setup.adapter else {}),
        "params": {name: value for name, value in stored_params(result)[number].items() if name != "model"},
        "length": wording.length(setup.length * kept_step(trial) / result.steps, study.described.known_epoch),
        "metric": result.metric,
        "validation": trial.value,
        **({"format": format} if format else {}),
    }
    return "trial.json", json.dumps(facts, indent=2) + "\n"


def trial_card(study: StoredStudy, number: int, folder: Path, use: str) -> str:
    card = [
        f"# Trial {number} of a tunestream study",
        f"It was trained by {study.task.title}. `trial.json` has its base model, its hyperparameters and its "
        "score. The licences of the base model and of the data apply to it.",
        *usage(study.result, study.described, folder, True, use),
    ]
    return "\n\n".join(card) + "\n"


def _checkpoint(study: StoredStudy, number: int) -> checkpoint.Checkpoint:
    with closing(Database(study.path / "study.db")) as database:
        store = CheckpointStore(database, study.path / "checkpoints", plain=True)
    held = {t.number: t for t in ranked_trials(study.result) if t.value is not None and store.kept(t.number)}
    saved = store.kept(number) if held.pop(number, None) else None
    if saved and saved.is_sound():
        return saved
    fault = "a damaged checkpoint" if saved else "no checkpoint"
    others = ", ".join(f"{trial.number} ({wording.score(trial.value)})" for trial in held.values())
    raise InputError(
        f"{study.name} has {fault} of trial {number}. A study keeps only those that it may need again.\n"
        f"The trials that have one, with their validation {study.result.metric}: {others or 'none'}."
    )


def save_trial(study: StoredStudy, number: int, folder: Path) -> Path:
    """The model is built as the study built it, or the checkpoint's weights would have no place in it."""
    from tunestream.finetune.kept import KeptWeights
    from tunestream.train.pretrained import quietly
    from tunestream.train.weights import Weights

    if not (settings := study.base_settings):
        raise InputError(missing_base(study.base_name))
    targets = study.described.study.get("train", {}).get("lora_targets")
    train = settings.train.model_copy(update={"method": study.setup.method, "lora_targets": targets})
    base = study.task.load_model(settings.model_copy(update={"train": train}), study.facts, study.setup.dtype)
    hparams = Hyperparameters.of(study.priors | stored_params(study.result)[number])
    with Weights(base.as_in(study.facts), hparams, settings.seed) as weights, quietly():
        task, loaded = (
            study.task(base, study.encoder(), study.facts),
            KeptWeights(weights, study.context_class),
        )
        checkpoint.load(_checkpoint(study, number), {"run": loaded}, plain=True, partly=True)
        task.calibration = loaded.kept and loaded.kept.assessment.get("calibration")
        folder.mkdir()
        task.save(weights, folder)
    return folder
