"""MLflow: a run for the study, with a nested run for each trial."""

import os
import re
import time
from typing import Any
from uuid import uuid4

from tunestream.report.trackers.tracker import Entry, Tracker, final_scores, winning_params
from tunestream.store.disk import write_whole
from tunestream.store.result import Result, conclusion_of
from tunestream.tuning.events import Progress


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
        # The key is the same in every command on one study, and another for a new study in the same place.
        file = self.out and self.out / ".tracking-id"
        if file and not file.is_file():
            write_whole(file, uuid4().hex.encode())
        self._key = file.read_text().strip() if file else uuid4().hex
        self._study = self._run("tunestream.finetune", self._key, self.name, {})
        self._client.update_run(self._study, "RUNNING")

    def _run(self, tag: str, key: str, name: str, tags: dict[str, str]) -> str:
        """The id of the run that has `key` as this tag, perhaps from an earlier command. Else a new one."""
        found = self._client.search_runs([self._experiment], f"tags.`{tag}` = '{key}'", max_results=1)
        run = found[0] if found else self._client.create_run(self._experiment, None, tags | {tag: key}, name)
        return str(run.info.run_id)

    def log_segment(self, entry: Entry, progress: Progress) -> None:
        trial, state, parent = entry.segment.trial, entry.segment.state, {"mlflow.parentRunId": self._study}
        run = self._run("tunestream.trial", f"{self._key}-{trial}", f"trial-{trial}", parent)
        self._log(run, entry.points, entry.params, {"state": state})
        # MLflow has no paused state, and a paused trial may never go on.
        self._client.set_terminated(run, "FAILED" if state in ("diverged", "failed") else "FINISHED")

    def log_result(self, result: Result) -> None:
        self.start()
        # Tags, because an extended study may have another winner and MLflow's parameters can't change.
        tags = {f"best.{name}": value for name, value in winning_params(result).items()}
        if verdict := conclusion_of(result).verdict:
            tags["mlflow.note.content"] = verdict
        self._log(self._study, [(result.steps_spent, final_scores(result))], {}, tags)

    def _log(self, run: str, points: list[Any], params: dict[str, Any], tags: dict[str, Any]) -> None:
        from mlflow.entities import Metric, Param, RunTag

        now = int(time.time() * 1000)
        self._client.log_batch(
            run,
            metrics=[Metric(_allowed(name), v, now, step) for step, at in points for name, v in at.items()],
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
