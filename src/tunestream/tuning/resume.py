"""Going on with a stored study, in the same space or in a wider one."""

from collections.abc import Mapping
from typing import Any

from tunestream import wording
from tunestream.search.dimensions import json_key
from tunestream.search.space import Space
from tunestream.search.widening import Widening
from tunestream.store.folder import StudyFolder
from tunestream.tuning.settings import Settings, check_first
from tunestream.tuning.warm_start import tell


def agree_on_search(
    folder: StudyFolder, space: Space, identity: Mapping[str, Any], settings: Settings
) -> Space:
    """As `folder.agree`, but the space may have grown. Returns it, with the study's priors."""
    rest = {key: value for key, value in identity.items() if key != "space"}
    stored = folder.facts.identity.get("space")
    with folder.database.transaction():
        if stored is not None and json_key(stored) != json_key(space.describe()):
            widening = Widening(Space.parse(stored), space, folder.database.trials())
            if faults := widening.faults + folder.differences(rest):
                raise folder.changed(faults, teaches=bool(stored.keys() & set(space.names)))
            check_first(widening.space, settings.first)
            space = widen(folder, widening, settings.label)
        folder.agree(rest | {"space": space.describe()})
    return space


def widen(folder: StudyFolder, widening: Widening, budget: str, also: tuple[str, ...] = ()) -> Space:
    """Store the wider space. `also` names what grew besides its parameters."""
    space, facts = widening.space, folder.facts
    with folder.database.transaction():
        facts.identity = facts.identity | {"space": space.describe()}
        folder.database.rewrite_trials([space.to_json(params) for params in widening.trials])
    if changes := [*widening.changes, *also]:
        ended = f" It had ended within {budget}, so it may need a larger budget to try more."
        tell(
            f"The study keeps its {wording.counted(len(widening.trials), 'trial')}, and now searches "
            f"{wording.listed(changes)}.{ended * (facts.ended and facts.budget == budget)}"
        )
    return space
