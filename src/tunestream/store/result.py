"""A study's outcome so far: what result.json holds, with every segment beside it."""

import json
import math
import os
from collections import Counter
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunestream.errors import InputError
from tunestream.search.history import Params, State
from tunestream.store import checkpoint, views
from tunestream.store.checkpoint_store import CheckpointStore
from tunestream.store.database import COUNTERS, FORMAT, Database, SegmentResult, counters_in
from tunestream.store.lock import check_format, is_in_use

if TYPE_CHECKING:
    import pandas


class JsonObject(dict[str, Any]):
    """A JSON object whose keys are attributes too."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f'There is no "{name}" among {", ".join(self)}.') from None


@dataclass
class TrialResult:
    number: int
    params: Params
    state: State = "paused"
    curve: list[tuple[int, float | None]] = field(default_factory=list)
    """(steps done, value) after each segment. The value is None where it diverged."""
    cause: str | None = None
    records: dict[str, Any] = field(default_factory=dict, repr=False)
    """The latest value of each name given to `trial.record()`."""
    segments: list[SegmentResult] = field(default_factory=list, repr=False)

    @property
    def step(self) -> int:
        return self.curve[-1][0] if self.curve else 0

    @property
    def value(self) -> float | None:
        return self.curve[-1][1] if self.curve else None

    def __getitem__(self, key: str) -> Any:
        return getattr(self, key)

    def _add(self, segment: SegmentResult) -> None:
        self.state, self.cause = segment.state, segment.cause
        self.segments.append(segment)
        self.records |= segment.records
        if segment.state != "failed":
            self.curve = [point for point in self.curve if point[0] < segment.stop]
            self.curve.append((segment.stop, segment.value))


class Result:
    """Each key of result.json is an attribute: `result.best.params`, `result.gain.low`, `result.trials`."""

    def __init__(
        self, database: Database, path: Path | None, *, seconds: float | None = None, running: bool = False
    ) -> None:
        self.path = path
        with database.transaction():
            facts = {key: json.loads(value) for key, value in database.execute("SELECT * FROM facts")}
            self._params = database.trials()
            self.segments = database.segments()
            """All of them, in the order that they ended."""
            unended = database.running()
            self._plain = facts.get("plain", True)
            self._checkpoints = (
                CheckpointStore(database, path and path / "checkpoints", plain=self._plain) if path else None
            )
        self.trials = [TrialResult(number, dict(params)) for number, params in enumerate(self._params)]
        for segment in self.segments:
            self.trials[segment.trial]._add(segment)
        self._values = self._summarise(facts, [counters for *_, counters in unended])
        self._values["seconds"] = facts.get("seconds") if seconds is None else seconds
        # After its search, a fine-tuning study with a winner still owes a verdict and best/.
        owing = self.get("task") and self.best and self.get("verdict_seconds") is None
        ended = facts.get("ended") and not owing
        self._values["status"] = "running" if running else "finished" if ended else "interrupted"
        self._best_checkpoint = (
            self._checkpoints.get(self.best.trial) if self._checkpoints and self.best else None
        )
        self._checkpoints = None

    def _summarise(self, facts: dict[str, Any], unended: list[dict[str, float]]) -> dict[str, Any]:
        search = facts.get("identity", {})
        totals: Counter[str] = Counter()
        for counters in [counters_in(segment.records) for segment in self.segments] + unended:
            totals.update(counters)
        values = {
            "format": FORMAT,
            "status": None,
            "metric": None if self._plain else "value",
            "direction": search.get("direction"),
            "base": JsonObject(validation=None, test=None),
            "default": self._entry(facts.get("default")),
            "best": self._entry(facts.get("best")),
            "gain": None,
            **{name: totals.get(name) for name in COUNTERS},
            "train_seconds": totals.get("train_seconds", sum(done.loop_seconds for done in self.segments)),
            "seconds": None,
            "budget": facts.get("budget"),
            "steps": search.get("steps"),
            "steps_spent": sum(segment.cost for segment in self.segments),
            "space": search.get("space"),
        }
        for key, section in (facts.get("published", {}) | facts.get("conclusion", {})).items():
            if isinstance(section, dict):
                section = JsonObject((values.get(key) or {}) | section)
            values[key] = section
        return values

    def _entry(self, number: int | None) -> JsonObject | None:
        if number is None or number >= len(self.trials):
            return None
        trial = self.trials[number]
        value = trial.value if trial.state == "finished" else None
        return JsonObject(trial=number, params=trial.params, value=value, validation=value, test=None)

    def __getattr__(self, name: str) -> Any:
        try:
            return self.__dict__["_values"][name]
        except KeyError:
            raise AttributeError(f'A result has no "{name}".') from None

    def __getitem__(self, key: str) -> Any:
        return self.trials if key == "trials" else self._values[key]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._values]

    def get(self, key: str, default: Any = None) -> Any:
        """A key that not every study has."""
        return self._values.get(key, default)

    def to_dict(self) -> dict[str, Any]:
        """The content of result.json."""
        values = dict(self._values)
        for key in ("default", "best"):
            if values[key] and "trial" in values[key]:
                values[key] = values[key] | {"params": self._params[values[key]["trial"]]}
        values["trials"] = [
            {
                "number": trial.number,
                "state": trial.state,
                "params": params,
                "curve": trial.curve,
                "cause": trial.cause,
                "records": views.scalars(trial.records),
            }
            for trial, params in zip(self.trials, self._params, strict=True)
        ]
        return _strict(values)  # type: ignore[no-any-return]

    def to_json(self) -> str:
        """A line for each key and for each trial."""
        values = self.to_dict()
        trials = ",".join(f"\n    {json.dumps(trial)}" for trial in values.pop("trials"))
        lines = [f"  {json.dumps(key)}: {json.dumps(value)}," for key, value in values.items()]
        return "\n".join(["{", *lines, f'  "trials": [{trials}\n  ]', "}"])

    def to_pandas(self) -> "pandas.DataFrame":
        """A row for each trial, with a column for each parameter, mixture share and single-valued record."""
        import pandas

        rows = views.rows(self)
        return pandas.DataFrame(rows) if rows else pandas.DataFrame(columns=views.FIXED_COLUMNS)

    def restore(self, **objects: Any) -> None:
        """Load the best trial's state into objects built as the objective built them. It unpickles."""
        if self._plain:
            raise InputError(
                f"The model of this study is in {self.path}/best. Load it with peft or transformers."
            )
        if self._best_checkpoint is None:
            raise InputError(
                "There is nothing to restore: no finished trial passed objects to trial.steps()."
            )
        if not self._best_checkpoint.is_sound():
            raise InputError("The best trial's checkpoint is damaged. Call tune() again to train it again.")
        checkpoint.load(self._best_checkpoint, objects, plain=False, partly=True)

    def __repr__(self) -> str:
        return views.as_text(self)

    def _repr_html_(self) -> str:
        return views.as_html(self)


def _strict(value: Any) -> Any:
    """JSON has no NaN and no infinity."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def load(folder: str | os.PathLike[str]) -> Result:
    """The result of the study in `folder`, be it finished, interrupted or running. It runs no stored code."""
    path = Path(folder).expanduser().absolute()
    if path.name in ("study.db", "result.json") and path.is_file():
        path = path.parent
    check_format(path)
    if not (path / "study.db").is_file():
        fault = (
            "holds no study.db" if path.is_dir() else "is no folder" if path.exists() else "does not exist"
        )
        raise InputError(f"{folder} {fault}. Give the folder that a study had as its out.")
    running = is_in_use(path)
    with closing(Database(path / "study.db")) as database:
        return Result(database, path, running=running)
