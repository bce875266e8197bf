"""The single values that a study stores, as typed attributes. Each is a JSON row of study.db."""

from typing import Any, Generic, TypeVar

from tunestream.store.database import Database
from tunestream.store.records import Conclusion, Description, Record

T = TypeVar("T")


class Facts:
    def __init__(self, database: Database) -> None:
        self.database = database


class Fact(Generic[T]):
    """Stored under its own name or under `key`, whose {fields} are attributes of its owner."""

    def __init__(self, default: T, *, key: str = "", record: type[Record] | None = None) -> None:
        self._default, self._key, self._record = default, key, record

    def __set_name__(self, owner: type[Facts], name: str) -> None:
        self._key = self._key or name

    def __get__(self, facts: Facts, owner: type[Facts]) -> T:
        value: Any = facts.database.get(self._key.format_map(vars(facts)))
        if self._record:
            value = self._record.model_validate(value) if value else None
        return self._default if value is None else value

    def __set__(self, facts: Facts, value: T) -> None:
        stored = value.as_json() if isinstance(value, Record) else value
        facts.database.put(self._key.format_map(vars(facts)), stored)


class StudyFacts(Facts):
    plain = Fact[bool | None](None)
    """Whether its checkpoints are safetensors, as those of `run` are, or pickles."""
    owner = Fact[dict[str, Any]]({})
    """The host and process that opened it last."""
    identity = Fact[dict[str, Any]]({})
    """What must stay the same for the study to be resumed."""
    code = Fact[str | None](None, key="objective_code")
    """For `tune()`, the hash of the objective with which its scores were last seen to hold."""
    seconds = Fact[float | None](None)
    budget = Fact[str | None](None)
    default = Fact[int | None](None)
    best = Fact[int | None](None)
    ended = Fact(False)
    unspent = Fact(0.0)
    """The share of the budget that the search had no use for, where that would pay for a run."""
    checkpoint_limit = Fact[int | None](None)
    largest_checkpoint = Fact(0)
    earlier = Fact[list[Any] | None](None)
    """For `start_from`, each earlier trial's parameters, state and curve."""
    earlier_winner = Fact[dict[str, Any] | None](None)
    description = Fact[Description | None](None, key="published", record=Description)
    conclusion = Fact[Conclusion | None](None, record=Conclusion)
