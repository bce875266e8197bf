"""A study's outcome so far: what result.json holds, with every segment beside it."""

import json
import os
from collections import Counter
from contextlib import closing
from importlib import import_module
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tunestream.errors import InputError
from tunestream.search.pareto import non_dominated
from tunestream.search.ranking import Ranking
from tunestream.store import checkpoint, display, models
from tunestream.store.checkpoint_store import CheckpointStore
from tunestream.store.database import COUNTERS, Database, counters_in, scalars
from tunestream.store.facts import StudyFacts
from tunestream.store.lock import check_format, is_in_use
from tunestream.store.records import Conclusion, Description, ModelName, ModelScores, ModelStanding
from tunestream.store.requirements import unmet
from tunestream.store.trial_result import GUARD_RISE, kept_step
from tunestream.store.trial_result import TrialResult as TrialResult

if TYPE_CHECKING:
    import pandas


class JsonObject(dict[str, Any]):
    """A JSON object whose keys are attributes too."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f'There is no "{name}" among {", ".join(self)}.') from None


class FrontTrial(JsonObject):
    @property
    def values(self) -> dict[str, float]:  # type: ignore[override]
        """By objective."""
        return dict(self["values"])


class Result:
    """Each key of result.json is an attribute: `result.best.params`, `result.gain.low`, `result.trials`."""

    def __init__(
        self, database: Database, path: Path | None, *, seconds: float | None = None, running: bool = False
    ) -> None:
        self.path = path
        facts = StudyFacts(database)
        with database.transaction():
            self._params = database.trials()
            self.segments = database.segments()
            """All of them, in the order that they ended."""
            self.trials = [TrialResult(number, dict(params)) for number, params in enumerate(self._params)]
            keeps_best = facts.identity.get("keep") == "best"
            for segment in self.segments:
                self.trials[segment.trial]._add(segment, keeps_best=keeps_best)
            self._plain = facts.plain is not False
            self._description, self._conclusion = facts.description, facts.conclusion or Conclusion()
            self._values = self._summarise(facts, [counters for *_, counters in database.running()])
            if standings := models_of(self):
                self._values["models"] = [JsonObject(standing.as_json()) for standing in standings]
                if not self._conclusion.base:  # The leader may have changed since the study was described.
                    self._values["base"]["validation"] = standings[0].base
            self._values["seconds"] = facts.seconds if seconds is None else seconds
            # After its search, a fine-tuning study with a winner still owes a verdict and best/.
            owing = self._description and self.best and self._conclusion.verdict_seconds is None
            ended = facts.ended and not owing
            if objectives := dict(facts.identity.get("objectives", ())):
                self._values |= {"metric": next(iter(objectives)), "objectives": objectives}
                self._values["front"] = self._front()
            self._checkpoints: dict[int, checkpoint.Checkpoint] = {}
            if path and self.best:
                checkpoints = CheckpointStore(database, path / "checkpoints", plain=self._plain)
                self._checkpoints = {n: saved for n in handed_over(self) if (saved := checkpoints.kept(n))}
        self._values["status"] = "running" if running else "finished" if ended else "interrupted"

    def _summarise(self, facts: StudyFacts, unended: list[dict[str, float]]) -> dict[str, Any]:
        search = facts.identity
        totals: Counter[str] = Counter()
        for counters in [counters_in(segment.records) for segment in self.segments] + unended:
            totals.update(counters)
        values: dict[str, Any] = {
            "format": facts.database.format,
            "status": None,
            "metric": None if self._plain else search.get("metric", {}).get("name", "value"),
            "direction": search.get("direction"),
            "base": JsonObject(validation=None, test=None),
            "default": self._entry(facts.default, facts.best, of_one_run=True),
            "best": self._entry(facts.best, facts.best),
            "gain": None,
            **({"tuning_gain": None, "suspect_rows": []} if self._plain else {}),
            **{name: totals.get(name) for name in COUNTERS},
            "train_seconds": totals.get("train_seconds", sum(done.loop_seconds for done in self.segments)),
            "seconds": None,
            "budget": facts.budget,
            "steps": search.get("steps"),
            "steps_spent": sum(segment.cost for segment in self.segments),
            **({"unspent": round(facts.unspent, 3)} if facts.ended else {}),
            "space": search.get("space"),
            **({"require": search["require"]} if search.get("require") else {}),
        }
        described = self._description.as_json() if self._description else {}
        for key, section in (described | self._conclusion.as_json()).items():
            if isinstance(section, dict):
                section = JsonObject((values.get(key) or {}) | section)
            values[key] = section
        for entry in filter(None, (values["default"], values["best"]) if self._description else ()):
            score = entry.validation if entry.test is None else entry.test
            entry.setdefault("metrics", {} if score is None else {values["metric"]: score})
            tokens = values["setup"].length * kept_step(self.trials[entry.trial]) / values["steps"]
            tokens = tokens if entry is values["best"] else min(tokens, values["setup"].length)
            tokens = self._conclusion.final.length if self._conclusion.final else tokens
            entry.setdefault("epochs", round(tokens / values["setup"].epoch_tokens, 3))
        return values

    def _front(self) -> list[FrontTrial]:
        """The finished trials that keep to the requirements and that none of them dominates, best first."""
        ranking = ranking_of(self)
        ranked = sorted(
            (losses, trial.number)
            for trial in self.trials
            if trial.state == "finished" and ranking.admits(trial.records)
            for losses in [(ranking.loss(trial.value or 0), *ranking.other_losses(trial.records))]
            if np.isfinite(losses).all()
        )
        is_kept = non_dominated(np.reshape([losses for losses, _ in ranked], (-1, len(self.objectives))))
        return [
            FrontTrial(
                trial=t.number,
                params=t.params,
                value=t.value,
                values={n: t.records[n] for n in self.objectives},
            )
            for t in (self.trials[number] for _, number in compress(ranked, is_kept))
        ]

    def _entry(self, number: int | None, best: int | None, *, of_one_run: bool = False) -> JsonObject | None:
        if number is None or number >= len(self.trials):
            return None
        trial = self.trials[number]
        value = trial.value if trial.state == "finished" or number == best else None
        if of_one_run and self._description:
            value = next((done.value for done in trial.segments if done.state == "finished"), value)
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
        if "front" in values:
            values["front"] = [entry | {"params": self._params[entry.trial]} for entry in self.front]
        values["trials"] = [
            {
                "number": trial.number,
                "state": trial.state,
                "params": params,
                "curve": trial.curve,
                "history": trial.history,
                "cause": trial.cause,
                "records": scalars(trial.records),
            }
            for trial, params in zip(self.trials, self._params, strict=True)
        ]
        # Strict JSON has no NaN and no infinity.
        return json.loads(json.dumps(values), parse_constant=lambda _: None)  # type: ignore[no-any-return]

    def to_json(self) -> str:
        """A line for each key and for each trial."""
        values = self.to_dict()
        trials = ",".join(f"\n    {json.dumps(trial)}" for trial in values.pop("trials"))
        lines = [f"  {json.dumps(key)}: {json.dumps(value)}," for key, value in values.items()]
        return "\n".join(["{", *lines, f'  "trials": [{trials}\n  ]', "}"])

    def to_pandas(self) -> "pandas.DataFrame":
        """A row for each trial, with a column for each parameter, mixture share and single-valued record."""
        import pandas

        rows = display.rows(self.trials)
        frame = pandas.DataFrame(rows) if rows else pandas.DataFrame(columns=display.FIXED_COLUMNS)
        for name, entry in (self.space or {}).items():
            numbers = [choice for choice in entry.get("choices", ()) if isinstance(choice, int | float)]
            column = f"params.{name}" if name in display.FIXED_COLUMNS else name
            if len(set(numbers)) < len(numbers):  # A column of floats would make 1 and 1.0 the same.
                frame[column] = pandas.Series([row.get(column) for row in rows], dtype=object)
        return frame

    def restore(self, *trial: int, **objects: Any) -> None:
        """Load the best trial's state into objects built as the objective built them. It unpickles.

        `trial` is the number of another one on the front.
        """
        if self._plain:
            raise InputError(
                f"The model of this study is in {self.path}/best. Load it with peft or transformers."
            )
        if trial and trial not in [(number,) for number in self._checkpoints]:
            raise InputError(f"Trial {trial[0]} has no checkpoint here. These do: {[*self._checkpoints]}.")
        if not (saved := self._checkpoints.get(trial[0] if trial else self.best and self.best.trial)):
            raise InputError(
                "There is nothing to restore: no finished trial passed objects to trial.steps()."
            )
        if not saved.is_sound():
            raise InputError("The best trial's checkpoint is damaged. Call tune() again to train it again.")
        checkpoint.load(saved, objects, plain=False, partly=True)

    def predict(
        self, rows: Any, *, max_new_tokens: int | None = None, trust_remote_code: bool = False, **keys: Any
    ) -> list[dict[str, Any]]:
        """Each row with the columns that `tunestream predict` adds. The model stays loaded for the next call.

        `rows` is a list of dicts or of texts, or a source. `keys` are a source's, such as `prompt`.
        """
        if not self.path:
            raise InputError("Only a study of run() has a model to predict with.")
        if "_predictor" not in vars(self):  # By name, since it lies some layers above this one.
            self._predictor = import_module("tunestream.inference.prediction").Predictor(self.path)
        self._predictor.study.is_trusted |= trust_remote_code
        return list(self._predictor.rows(rows, keys, max_new_tokens))

    def __repr__(self) -> str:
        return display.as_text(self._summary(), *self._tables(5))

    def _repr_html_(self) -> str:
        return display.as_html(self._summary(), *self._tables(10))

    def _summary(self) -> list[str]:
        lines = display.summary(
            self._values | {"runs": runs_spent(self)},
            self.trials,
            self._conclusion,
            self._description.known_epoch if self._description else None,
        )
        if clause := unmet_requirement(self):
            lines.append(f"{'Not eligible' if self.best else 'No best'}: {clause}")
        return lines

    def _tables(self, count: int) -> list[list[list[str]]]:
        scored = [t for t in ranked_trials(self) if t.state in ("finished", "paused") and t.curve]
        leaders = front_table(self) or display.table(scored[:count], self.metric or "value")
        return [models.table(models_of(self), self.metric), leaders]


def front_table(result: Result) -> list[list[str]]:
    """Empty unless the study has several objectives."""
    front = result.front if len(result.get("objectives", ())) > 1 else []
    return display.front([result.trials[entry.trial] for entry in front], [entry.values for entry in front])


def handed_over(result: Result) -> list[int]:
    """The trials that `restore` can load."""
    return [entry.trial for entry in filter(None, [result.best, *result.get("front", ())])]


def description_of(result: Result) -> Description | None:
    """None for a study of `tune()`."""
    return result._description


def conclusion_of(result: Result) -> Conclusion:
    """Empty until the verdict is drawn."""
    return result._conclusion


def ranking_of(result: Result) -> Ranking:
    return Ranking.of(result.get("objectives") or result.direction or "minimize", result.get("require", {}))


def models_of(result: Result) -> list[ModelStanding]:
    """Empty unless the study has several base models."""
    if not (described := result._description) or not described.models:
        return []
    guard = described.study.get("guard")
    ranking = Ranking(result.direction or "minimize", {GUARD_RISE: guard["tolerance"]} if guard else {})
    best = result.best and result.best.trial
    return models.standings(described.models, result.trials, ranking, best, result.steps or 1)


def runs_spent(result: Result) -> float:
    """The budget spent, in full runs. Among several models, a large one's run counts for more than one."""
    extra = sum(model.runs * (model.charge - 1) for model in models_of(result))
    return float(result.steps_spent / (result.steps or 1) + extra)


def unmet_requirement(result: Result) -> str:
    default, best = (entry and entry.trial for entry in (result.default, result.best))
    return unmet(ranking_of(result), result.trials, default, best)


def scores_of(result: Result, model: ModelName) -> ModelScores:
    return ModelScores.model_validate(result[model] or {})


def stored_params(result: Result) -> list[dict[str, Any]]:
    """Each trial's parameters as JSON data. `trial.params` may hold the user's own objects."""
    return result._params


def ranked_trials(result: Result) -> list[TrialResult]:
    """The winner, then those that got furthest, the better first. Those that diverged or failed come last."""
    ranking, best = ranking_of(result), result.best and result.best.trial
    return sorted(
        result.trials,
        key=lambda t: (
            t.number != best,
            t.state in ("diverged", "failed"),
            -min(t.step, result.steps),
            ranking.loss(t.value or 0),
        ),
    )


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
