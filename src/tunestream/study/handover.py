"""best/: the weights, the tokenizer, a model card, and the study file that replays the winner."""

import shutil
from typing import Any

from tunestream.config.load import plain_values, to_yaml
from tunestream.config.units import Length
from tunestream.report.card import model_card
from tunestream.store.disk import naming_a_full_disk
from tunestream.store.folder import StudyFolder
from tunestream.study.finalists import Finalist
from tunestream.study.workshop import Workshop
from tunestream.train.pretrained import commit_of
from tunestream.train.saving import save_model

_REPLAYED = (
    *("model", "revision", "trust_remote_code", "chat_template", "task"),
    *("data", "validation", "test", "train", "metric", "seed"),
)


def hand_over(workshop: Workshop, winner: Finalist, length: int, folder: StudyFolder) -> None:
    """Written beside best/ and then renamed, so that a kill never leaves half a model there."""
    assert folder.path
    study = workshop.study
    best, new, old = (folder.path / name for name in ("best", ".best-new", ".best-old"))
    with naming_a_full_disk(folder.path):
        for leftover in (new, old):
            shutil.rmtree(leftover, ignore_errors=True)
        with winner.laid_over(workshop) as weights:
            revision = commit_of(study) if study.revision else None
            save_model(weights, workshop.encoder.tokenizer, new, base=study.model, revision=revision)
        (new / "README.md").write_text(model_card(folder.result()), encoding="utf-8")
        replay = "# Trains the winner again: tunestream run study.yaml --out NEW_FOLDER\n"
        if workshop.choices.held_out_share < 1:
            replay += (
                "# The weights will be the same. The scores won't: the study scored a part of the holdout.\n"
            )
        (new / "study.yaml").write_text(replay + to_yaml(_replay(workshop, winner, length)), encoding="utf-8")
        if best.exists():
            best.rename(old)
        new.rename(best)
        shutil.rmtree(old, ignore_errors=True)


def _replay(workshop: Workshop, winner: Finalist, length: int) -> dict[str, Any]:
    values = plain_values(workshop.study)
    fixed = {
        "length": str(Length(length, "tokens")),
        "max_length": workshop.choices.max_length,
        **workshop.choices.priors,
        **winner.params,
    }
    values |= {"revision": commit_of(workshop.study), "train": values.get("train", {}) | fixed}
    return {key: values[key] for key in _REPLAYED if values.get(key) is not None} | {"budget": "1x"}
