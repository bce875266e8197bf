"""best/: the weights, the tokenizer, a model card, and the study file that replays the winner."""

import shutil
from typing import Any

from tunestream.config.load import plain_values, to_yaml
from tunestream.config.units import Length
from tunestream.finetune.context import TrainingContext
from tunestream.finetune.finalists import Finalist
from tunestream.report.card import model_card
from tunestream.store.disk import naming_a_full_disk
from tunestream.store.folder import StudyFolder
from tunestream.train.pretrained import commit_of
from tunestream.train.saving import save_model

_REPLAYED = (
    *("model", "revision", "trust_remote_code", "chat_template", "task"),
    *("data", "validation", "test", "train", "metric", "seed"),
)


def export_best(context: TrainingContext, winner: Finalist, length: int, folder: StudyFolder) -> None:
    """Written beside best/ and then renamed, so that a kill never leaves half a model there."""
    assert folder.path
    study = context.study
    best, new, old = (folder.path / name for name in ("best", ".best-new", ".best-old"))
    with naming_a_full_disk(folder.path):
        for leftover in (new, old):
            shutil.rmtree(leftover, ignore_errors=True)
        with winner.attached(context) as weights:
            revision = commit_of(study) if study.revision else None
            save_model(weights, context.encoder.tokenizer, new, model=study.model, revision=revision)
        (new / "README.md").write_text(model_card(folder.result()), encoding="utf-8")
        replay = "# Trains the winner again: tunestream run study.yaml --out NEW_FOLDER\n"
        if context.choices.held_out_share < 1:
            replay += (
                "# The weights will be the same. The scores won't: the study scored a part of the holdout.\n"
            )
        (new / "study.yaml").write_text(replay + to_yaml(_replay(context, winner, length)), encoding="utf-8")
        if best.exists():
            best.rename(old)
        new.rename(best)
        shutil.rmtree(old, ignore_errors=True)


def _replay(context: TrainingContext, winner: Finalist, length: int) -> dict[str, Any]:
    values = plain_values(context.study)
    fixed = {
        "length": str(Length(length, "tokens")),
        "max_length": context.choices.max_length,
        **context.choices.priors,
        **winner.params,
    }
    values |= {"revision": commit_of(context.study), "train": values.get("train", {}) | fixed}
    return {key: values[key] for key in _REPLAYED if values.get(key) is not None} | {"budget": "1x"}
