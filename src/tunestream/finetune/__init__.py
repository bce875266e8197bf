"""Built-in fine-tuning: from a study to a trained model and a verdict."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from tunestream.config.study import Study
from tunestream.finetune.checks import check
from tunestream.finetune.facts import FineTuningFacts
from tunestream.finetune.local_files import local_files
from tunestream.store.folder import StudyFolder
from tunestream.store.records import Conclusion
from tunestream.tuning.events import Watch

if TYPE_CHECKING:
    from tunestream.finetune.base_models import Candidate
    from tunestream.finetune.context import TrainingContext
    from tunestream.finetune.estimate import Estimate


def checked(study: Study) -> Study:
    """With its folder named. It raises the refusals that need no model and no row."""
    check(study := _with_out(study))
    return study


def fine_tune(
    study: Study, folder: StudyFolder, kind: "type[TrainingContext]", watch: Watch, watch_repeats: Watch
) -> None:
    with _prepared(study, folder, kind, timed=study.budget.unit == "seconds") as candidates:
        from tunestream.finetune.conclusion import conclude
        from tunestream.finetune.publishing import publish
        from tunestream.finetune.search import search

        publish(candidates, folder)
        search(study, candidates, folder, watch)
        winner = publish(candidates, folder).context
        winner.check_data()
        winner.corpus.report()
        if not _is_concluded(study, folder):
            conclude(candidates, folder, watch_repeats)
            FineTuningFacts(folder.database).concluded_for = _conclusion_inputs(study)


def dry_run(study: Study, *, started: float) -> "Estimate":
    """Reads the data, loads the model and times a few steps. Nothing is written to the study's folder."""
    study = checked(study)
    from tunestream.finetune.context import TrainingContext

    with (
        StudyFolder(None, plain=True, started=started) as folder,
        _prepared(study, folder, TrainingContext, timed=True) as candidates,
    ):
        from tunestream.finetune.estimate import estimate

        return estimate(study, candidates, folder.seconds)


@contextmanager
def _prepared(
    study: Study, folder: StudyFolder, kind: "type[TrainingContext]", *, timed: bool
) -> Iterator[list["Candidate"]]:
    # The imports come in stages: each takes seconds, which a refusal should not have to wait for.
    from tunestream.finetune.candidates import prepared_candidates
    from tunestream.finetune.description import announce

    with prepared_candidates(study, folder, kind, timed=timed) as candidates:
        from tunestream.finetune.base_models import charges, check_budget, check_eligible

        check_budget(candidates)
        check_eligible(candidates)
        announce(candidates, charges(candidates))
        yield candidates


def _with_out(study: Study) -> Study:
    model = Path(study.model)
    if model.name == "best" and (model / "adapter_config.json").is_file():
        model = model.parent
    names = (
        model.name + "-and-others" * bool(study.other_models),
        *(source.name for source in study.data[:3]),
    )
    default = os.path.abspath(os.path.join("runs", re.sub(r"[^\w.]+", "-", "-".join(names))))
    return study if study.out else study.model_copy(update={"out": default})


def _conclusion_inputs(study: Study) -> list[object]:
    """What a conclusion rests on besides the trials. best/ names paths, so it follows a moved project."""
    return [study.confirm, str(study.final_length), study.model, *map(str, local_files(study))]


def _is_concluded(study: Study, folder: StudyFolder) -> bool:
    """A new segment empties the conclusion, and `verdict_seconds` is the last thing put into it."""
    whole = (folder.facts.conclusion or Conclusion()).verdict_seconds is not None
    exported = bool(folder.path and (folder.path / "best" / "study.yaml").exists())
    return whole and exported and FineTuningFacts(folder.database).concluded_for == _conclusion_inputs(study)
