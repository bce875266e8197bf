"""best/: the weights, the tokenizer, a model card, and the study file that replays the winner."""

import shutil
from typing import Any

import numpy as np

from tunestream.config.defaults import Scale
from tunestream.config.hyperparameters import Hyperparameters
from tunestream.config.load import plain_values, to_yaml
from tunestream.config.models import NAMING
from tunestream.export.card import model_card
from tunestream.export.prompts import prompts_of
from tunestream.finetune.context import TrainingContext
from tunestream.finetune.facts import TRAINED_GROUPS
from tunestream.finetune.finalists import Finalist
from tunestream.finetune.kept import Kept
from tunestream.store.disk import follow_umask, naming_a_full_disk, write_whole
from tunestream.store.folder import StudyFolder
from tunestream.train.pretrained import commit_of, quietly
from tunestream.train.served_template import carry_prompts

_REPLAYED = (
    *("model", "revision", "trust_remote_code", "hub_kernels", "chat_template", "task"),
    *("data", "validation", "test", "train", "reward", "metric", "seed"),
)


def export_best(context: TrainingContext, winner: Finalist, folder: StudyFolder) -> None:
    """Written beside best/ and then renamed, so that a kill never leaves half a model there."""
    assert folder.path
    best, new, old = (folder.path / name for name in ("best", ".best-new", ".best-old"))
    with naming_a_full_disk(folder.path):
        for leftover in (new, old):
            shutil.rmtree(leftover, ignore_errors=True)
        new.mkdir()
        with winner.attached(context) as (weights, kept), quietly():
            context.task.calibration = kept.assessment.get("calibration")
            context.task.save(weights, new)
        if (
            groups := context.trained_groups(winner.params, kept.read or kept.tokens, winner.seed)
        ) is not None:
            write_whole(folder.path / TRAINED_GROUPS, np.array(sorted(groups), "<u8").tobytes())
        result, described = folder.result(), folder.facts.description
        assert described
        carry_prompts(new, prompts_of(result, described)[0])
        follow_umask(new)
        (new / "README.md").write_text(model_card(result, new), encoding="utf-8")
        replay = "# Trains the winner again: tunestream run study.yaml --out NEW_FOLDER\n"
        if context.choices.held_out_share < 1 or context.choices.unscored:
            replay += (
                "# The weights will be the same. The scores won't: the study scored a part of the holdout.\n"
            )
        (new / "study.yaml").write_text(replay + to_yaml(_replay(context, winner, kept)), encoding="utf-8")
        if best.exists():
            best.rename(old)
        new.rename(best)
        shutil.rmtree(old, ignore_errors=True)


def _replay(context: TrainingContext, winner: Finalist, kept: Kept) -> dict[str, Any]:
    """It ends at the kept checkpoint, and names every value, so that no default has a say."""
    values, sizes, schedule = plain_values(context.study), context.sizes, winner.length.schedule
    chosen = {**context.choices.priors, **winner.params}
    chosen = {name: value for name, value in chosen.items() if name not in NAMING}
    hparams, applying = (
        Hyperparameters.of(chosen),
        context.task.default_space(Scale(context.study.train.method)),
    )
    fixed: dict[str, Any] = {"length": str(sizes.length(kept.mark))}
    if kept.mark != schedule:
        fixed = {
            "length": str(sizes.length(kept.mark, kept.tokens)),
            "schedule_length": str(sizes.length(schedule)),
        }
    fixed |= {"keep": "last", "max_length": context.choices.max_length}
    is_plain = context.base.device.type == "cpu" and context.choices.dtype in (None, "float32")
    if not (is_plain or context.base.tf32):  # Only `auto` gives TF32.
        fixed["dtype"] = str(context.base.dtype).removeprefix("torch.")
    fixed |= {name: getattr(hparams, name) for name in applying} | chosen
    del fixed["drop_suspects"]
    if left_out := context.rows_left_out(chosen):
        fixed["leave_out"] = left_out
    values |= {"revision": commit_of(context.study), "train": values.get("train", {}) | fixed}
    return {key: values[key] for key in _REPLAYED if values.get(key) is not None} | {"budget": "1x"}
