"""What a fine-tuning study decides once and stores, so that it resumes alike on another day or machine."""

from dataclasses import asdict
from typing import Any, NotRequired, TypedDict

from tunestream.finetune.plan import Plan, RunLength
from tunestream.search.space import Space
from tunestream.store.database import Database
from tunestream.store.facts import Fact, Facts

TRAINED_GROUPS = "trained-groups.bin"
"""Beside best/: the hashes of the groups that it was trained on, which `eval` and `compare` leave out."""


class Assessment(TypedDict):
    """What a trial is judged by."""

    value: float
    by_source: dict[str, float]
    counts: dict[str, list[list[float]]]
    """The validation scores by example: see `Scores`."""
    guard: NotRequired[float]
    calibration: NotRequired[Any]
    required: NotRequired[dict[str, float]]
    """The values that `require` names."""


class Screening(TypedDict):
    runs: float
    """What it took from the budget."""
    mixture: dict[str, float] | None
    """The default's weights without the sources that are unlike the validation data, if any are."""


class FineTuningFacts(Facts):
    began = Fact[str | None](None)
    max_length = Fact[int | None](None)
    splits = Fact[dict[str, Any] | None](None, key="plan")
    micro_batch = Fact[dict[str, Any] | None](None, key="micro_batch/{device}")
    pace = Fact([1, 0], key="pace/{device}")
    """The trials that share a pass, and the price of a checkpoint in tokens."""
    held_out_share = Fact(1.0)
    dtype = Fact[str | None](None)
    task = Fact[dict[str, Any] | None](None)
    """What the task has found out, to load its model with."""
    length = Fact[int | None](None)
    length_details = Fact[dict[str, Any] | None](None)
    """The other fields of `RunLength`."""
    space = Fact[dict[str, Any] | None](None)
    latency_ms = Fact[float | None](None)
    untrained = Fact[Assessment | None](None)
    suspects = Fact[list[dict[str, Any]] | None](None)
    """Each a `SuspectRow`. None until they have been looked for."""
    screening = Fact[Screening | None](None)
    startup_seconds = Fact[float | None](None)
    models = Fact[list[str] | None](None)
    """Their names, in a study of several. Each has the facts above, and the study has its leader's."""
    text_columns = Fact[dict[str, str] | None](None)
    unshared = Fact[list[int] | None](None)
    """The held-out groups that not every model can read."""
    concluded_for = Fact[list[Any] | None](None)

    def __init__(self, database: Database, device: str = "") -> None:
        super().__init__(database)
        self.device = device

    @property
    def plan(self) -> Plan | None:
        if not (self.length and self.length_details and self.space):
            return None
        return Plan(RunLength(self.length, **self.length_details), Space.parse(self.space))

    @plan.setter
    def plan(self, plan: Plan) -> None:
        details = asdict(plan.length)
        with self.database.transaction():
            self.length, self.length_details, self.space = details.pop("full"), details, plan.space.describe()
