"""MLflow: a run for the study, with a nested run for each trial."""

import os
import re
import time
from typing import Any

from tunestream.report.trackers.tracker import Tracker, final_scores, winning_params
from tunestream.store.database import SegmentResult
from tunestream.store.result import Result, conclusion_of
from tunestream.tuning.events import Progress

_PARENT = "mlflow.parentRunId"


class MLflow(Tracker):
    """It uses the client alone, so a run that the user's own code has open is left as it is."""

    def start(self) -> None:
        import mlflow

        # MLflow's seven retries would hold a study up for four minutes when the server is down.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
        is_chosen = mlflow.is_tracking_uri_set() or self.out is None  # type: ignore[no-untyped-call]
        self._client = mlflow.MlflowClient(None if is_chosen else f"sqlite:///{self.out}/mlflow.db")
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "tunestream")
        found = self._client.get_experiment_by_name(name)
        artifacts = None if is_chosen or self.out is None else (self.out / "mlflow").as_uri()
        self._experiment = found.experiment_id if found else self._client.create_experiment(name, artifacts)
        self._trials: dict[int, str] = {}
        self._study = self._find_study() or self._create(self.name, {"tunestream.finetune": self.key})
        self._client.update_run(self._study, "RUNNING")

    def _search(self, tag: str, value: str) -> list[Any]:
        return list(self._client.search_runs([self._experiment], f"tags.`{tag}` = '{value}'", max_results=1))

    def _find_study(self) -> str | None:
        """The run of an earlier command on the same study."""
        found = self._search("tunestream.finetune", self.key)
        return found[0].info.run_id if found else None

    def _create(self, name: str, tags: dict[str, str]) -> str:
        return str(self._client.create_run(self._experiment, tags=tags, run_name=name).info.run_id)

    def _run_of(self, trial: int) -> str:
        if trial not in self._trials:
            key = f"{self.key}-{trial}"
            found = self._search("tunestream.trial", key)
            tags = {_PARENT: self._study, "tunestream.trial": key}
            self._trials[trial] = found[0].info.run_id if found else self._create(f"trial-{trial}", tags)
        return self._trials[trial]

    def log_segment(
        self, segment: SegmentResult, params: dict[str, Any], values: dict[str, float], progress: Progress
    ) -> None:
        run = self._run_of(segment.trial)
        self._log(run, segment.stop, values, params=params, tags={"state": segment.state})
        # MLflow has no paused state, and a paused trial may never go on.
        self._client.set_terminated(run, "FAILED" if segment.state in ("diverged", "failed") else "FINISHED")

    def log_history(self, trial: int, points: dict[int, dict[str, float]]) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        metrics = [
            Metric(name, value, now, tokens) for tokens, at in points.items() for name, value in at.items()
        ]
        self._client.log_batch(self._run_of(trial), metrics=metrics)

    def log_result(self, result: Result) -> None:
        self.start()
        # Tags, because an extended study may have another winner and MLflow's parameters can't change.
        tags = {f"best.{name}": value for name, value in winning_params(result).items()}
        if verdict := conclusion_of(result).verdict:
            tags["mlflow.note.content"] = verdict
        self._log(self._study, result.steps_spent, final_scores(result), params={}, tags=tags)

    def _log(
        self, run: str, step: int, values: dict[str, float], params: dict[str, Any], tags: dict[str, Any]
    ) -> None:
        from mlflow.entities import Metric, Param, RunTag

        now = int(time.time() * 1000)
        self._client.log_batch(
            run,
            metrics=[Metric(_allowed(name), value, now, step) for name, value in values.items()],
            params=[Param(_allowed(name), str(value)) for name, value in params.items()],
            tags=[RunTag(_allowed(name), str(value)) for name, value in tags.items()],
        )

    def close(self) -> None:
        if study := getattr(self, "_study", None):
            self._client.set_terminated(study)


def _allowed(name: str) -> str:
    """MLflow takes few characters in a name, and none that is not a normal relative path."""
    parts = re.sub(r"[^\w./ -]", "_", name)[:250].split("/")
    return "/".join(part if part and not part.startswith(".") else f"_{part}" for part in parts)
