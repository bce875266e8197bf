"""One of a study's base models, read, loaded and planned for. Most studies have only one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tunestream.finetune.context import TrainingContext
from tunestream.finetune.facts import Assessment, FineTuningFacts
from tunestream.finetune.preparation import Prepared
from tunestream.search.model_selection import MODEL
from tunestream.store.folder import StudyFolder
from tunestream.store.records import Description


@dataclass(frozen=True)
class Candidate:
    name: str | None
    """The value of its trials' `model`, in a study of several."""
    prepared: Prepared
    folder: StudyFolder
    """Where its facts lie."""
    described: Description
    parameters: int
    has_new_head: bool

    @property
    def context(self) -> TrainingContext:
        return self.prepared.context

    @property
    def untrained(self) -> Assessment:
        """Scored once a study."""
        facts = FineTuningFacts(self.folder.database)
        if (found := facts.untrained) is None:
            facts.untrained = found = self.context.assess(None)
        return found


def candidate_of(candidates: Sequence[Candidate], params: Mapping[str, Any]) -> Candidate:
    return next(candidate for candidate in candidates if candidate.name == params.get(MODEL))
