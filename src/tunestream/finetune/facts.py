"""What a fine-tuning study decides once and stores, so that it resumes alike on another day or machine."""

from typing import Any, NotRequired, TypedDict

from tunestream.store.database import Database
from tunestream.store.facts import Fact, Facts


class Assessment(TypedDict):
    """What a trial is judged by."""

    value: float
    by_source: dict[str, float]
    counts: dict[str, list[list[float]]]
    """The validation scores by example: see `Scores`."""
    guard: NotRequired[float]


class FineTuningFacts(Facts):
    max_length = Fact[int | None](None)
    splits = Fact[dict[str, Any] | None](None, key="plan")
    micro_batch = Fact[dict[str, Any] | None](None, key="micro_batch/{device}")
    held_out_share = Fact(1.0)
    length = Fact[int | None](None)
    space = Fact[dict[str, Any] | None](None)
    untrained = Fact[Assessment | None](None)
    startup_seconds = Fact[float | None](None)
    concluded_for = Fact[list[Any] | None](None)

    def __init__(self, database: Database, device: str = "") -> None:
        super().__init__(database)
        self.device = device
