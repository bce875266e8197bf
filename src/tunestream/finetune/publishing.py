"""The description in result.json. With several models it is the leader's, with the list beside it."""

from collections.abc import Sequence

from tunestream.config.known_functions import remember_functions
from tunestream.finetune.base_models import Candidate, candidate_of, charges
from tunestream.finetune.facts import FineTuningFacts
from tunestream.finetune.model_folder import adopt
from tunestream.store.folder import StudyFolder
from tunestream.store.records import ListedModel, ModelScores


def publish(candidates: Sequence[Candidate], folder: StudyFolder) -> Candidate:
    """Returns the leader: the best trial's model, or before there is one, the first."""
    facts, best = FineTuningFacts(folder.database), folder.facts.best
    leader = candidates[0] if best is None else candidate_of(candidates, folder.database.trials()[best])
    for candidate in reversed(candidates):  # The last to be loaded is the surest to be there still.
        candidate.described.base = ModelScores(validation=candidate.untrained["value"])
    with folder.database.transaction():
        facts.startup_seconds = seconds = facts.startup_seconds or folder.seconds
        described = leader.described.model_copy(update={"startup_seconds": seconds})
        if len(candidates) > 1:
            for candidate in candidates:
                candidate.folder.facts.description = candidate.described
            adopt(folder, leader.folder)
            facts.models = [str(candidate.name) for candidate in candidates]
            described.models = list(map(_listed, candidates, charges(candidates)))
        folder.facts.description = described
    remember_functions(described.study)
    return leader


def _listed(candidate: Candidate, charge: float) -> ListedModel:
    study, space = candidate.context.study, candidate.prepared.plan.space
    return ListedModel(
        name=str(candidate.name),
        model=study.model,
        parameters=candidate.parameters,
        charge=charge if study.budget.unit == "runs" else 1,
        base=candidate.described.base.validation,
        space=space.describe(),
    )
