"""The plan of a study that follows another: a stored one that may be widened, or one with `start_from`."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from tunestream.config.hyperparameters import TUNABLES, Hyperparameters, Scale
from tunestream.config.load import plain_values
from tunestream.config.study import Study
from tunestream.finetune.facts import FineTuningFacts
from tunestream.finetune.identity import settings_identity
from tunestream.finetune.plan import Plan, RunLength, Sizes, run_length
from tunestream.search.space import Space
from tunestream.search.widening import Widening
from tunestream.store.folder import StudyFolder
from tunestream.tuning.resume import widen
from tunestream.tuning.settings import check_first
from tunestream.tuning.warm_start import leader_of, load_earlier


def agree_on_settings(study: Study, folder: StudyFolder, identity: dict[str, Any]) -> None:
    """All but what may widen the space, which `widened` judges once the model's defaults are known."""
    stored = folder.facts.identity
    if "space" in stored:
        was, now = stored["train"], identity["train"]
        one_sided = set(TUNABLES) & (was.keys() ^ now.keys())
        train = {
            key: value for key, value in (was | now).items() if key in (was if key in one_sided else now)
        }
        identity = identity | {"train": train, "search": stored["search"]}
    folder.agree(identity, plain_values(study))


def with_earlier_winner(study: Study, scale: Scale) -> Study:
    """To plan with: a default range or value gives way to what the earlier search found, as to `try`."""
    if not study.start_from or not (leader := leader_of(result := load_earlier(study.start_from))):
        return study
    searched = Space.parse(result.space).searched
    taken = (searched | {"learning_rate"}) - {*scale.settled, "drop_suspects"}
    found = {name: value for name, value in leader.params.items() if name in taken and name in TUNABLES}
    return study.model_copy(update={"try_first": [*study.try_first, found]})


def widened(
    study: Study, folder: StudyFolder, facts: FineTuningFacts, sizes: Sizes, plan: Callable[[], Plan]
) -> Plan:
    """The stored plan, with the entries that the user has changed taken from today's `plan()`."""
    stored, was, now = facts.plan, folder.facts.identity, settings_identity(study)
    assert stored
    changed = [
        name
        for name in (*TUNABLES, "length")
        if was["search"].get(name) != now["search"].get(name)
        or (name != "length" and was["train"].get(name) != now["train"].get(name))
    ]
    if not changed:
        return stored
    entries, fresh = stored.space.describe(), plan().space.describe()
    for name in (name for name in changed if name in fresh):
        entries[name] = _entry(
            fresh[name], entries.get(name, {}), was["search"].get(name), now["search"].get(name)
        )
    # A study that began before a tunable existed had its plain default. head_init sets the baseline too.
    implied = Hyperparameters().model_dump(exclude={"head_init"}) | stored.priors
    widening = Widening(stored.space, Space.parse(entries), folder.database.trials(), implied)
    length = (
        _longer(stored.length, was["search"].get("length"), study, sizes)
        if "length" in changed
        else stored.length
    )
    if widening.faults or length is None:
        before = (
            f"up to {sizes.spelled(stored.length.longest)}" if stored.length.is_searched else "not searched"
        )
        fault = f"search.length changed, other than by a higher high. The length was {before}."
        raise folder.changed(widening.faults + [fault] * (length is None))
    check_first(widening.space, study.try_first)
    longer = f"length up to {sizes.spelled(length.longest)} (was {sizes.spelled(stored.length.longest)})"
    with folder.database.transaction():
        space = widen(folder, widening, str(study.budget), (longer,) * (length != stored.length))
        facts.plan = wider = replace(stored, length=length, space=space)
        train = {key: value for key, value in was["train"].items() if key not in TUNABLES} | now["train"]
        folder.facts.identity = folder.facts.identity | {"train": train, "search": now["search"]}
        if (wider.highest_rank, wider.copies) != (stored.highest_rank, stored.copies):
            facts.micro_batch = None  # Less memory is left for a batch.
    return wider


def _entry(fresh: dict[str, Any], stored: dict[str, Any], was: Any, now: Any) -> dict[str, Any]:
    """Wherever defaults have moved, the study keeps its prior and a bound that is still left to them."""
    entry = {key: value for key, value in fresh.items() if key != "prior" or _gives(now, "prior")}
    for side, outer in (("low", min), ("high", max)):
        if (
            side in entry
            and side in stored
            and isinstance(now, Mapping)
            and side not in now
            and not _gives(was, side)
        ):
            entry[side] = outer(entry[side], stored[side])
    return entry


def _gives(entry: Any, key: str) -> bool:
    return isinstance(entry, Mapping) and entry.get(key) is not None


def _longer(stored: RunLength, was: Any, study: Study, sizes: Sizes) -> RunLength | None:
    """None unless the full run is the same, and trials may train at least as long."""
    before, now = (
        run_length(study.model_copy(update={"search": {"length": entry or {}}}), sizes)
        for entry in (was, study.search.get("length"))
    )
    grew = stored.is_searched and now.full == before.full and now.longest >= stored.longest
    return replace(stored, longest=now.longest) if grew else None
