"""Each tracker against its real library, offline, and read back by that library."""

import json
import logging
import sys

import pytest
from report_studies import fine_tuned, learning_curve, tuned

from tunestream import InputError


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    settings = {
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "DO_NOT_TRACK": "true",
        "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    }
    settings |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true"}
    settings |= {f"WANDB_{kind}_DIR": str(tmp_path / kind) for kind in ("CACHE", "CONFIG", "DATA")}
    settings |= {"WANDB__SERVICE_WAIT": "600", "WANDB_INIT_TIMEOUT": "600"}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    for name in ("MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME", "WANDB_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)


def objective(trial):
    trial.record(by_source={"../a (b)": 0.5}, note="text", counts=[1, 2])
    return learning_curve(trial)


def tracked(tmp_path, tracker, caplog, budgets=("2x", "3x")):
    """A study that is then extended, so that a second command goes on with what the first one logged."""
    for budget in budgets:
        result = tuned(
            tmp_path / "study", objective, budget=budget, trackers=[tracker], try_first={"lr": 0.09}
        )
    assert not [record for record in caplog.records if record.name.startswith("tunestream")]
    return result


def scored(trial):
    return [(step, pytest.approx(value)) for step, value in trial.curve if value is not None]


def test_tensorboard_reads_every_curve_and_the_verdict(tmp_path, caplog):
    from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer
    from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

    result = tracked(tmp_path, "tensorboard", caplog)
    runs = EventMultiplexer().AddRunsFromDirectory(str(result.path / "tensorboard")).Reload()
    for trial in result.trials:
        run = f"trial-{trial.number}"
        if trial.state != "diverged":
            assert [(event.step, event.value) for event in runs.Scalars(run, "value")] == scored(trial)
        [content] = runs.GetAccumulator(run).PluginTagToContent("hparams").values()
        assert parse_session_start_info_plugin_data(content).hparams["lr"].number_value == trial.params["lr"]
    assert runs.Scalars("verdict", "best/validation")[-1].value == pytest.approx(result.best.value)


def test_mlflow_has_a_run_for_each_trial_inside_the_studys(tmp_path, caplog):
    import mlflow

    result = tracked(tmp_path, "mlflow", caplog)
    client = mlflow.MlflowClient(f"sqlite:///{result.path}/mlflow.db")
    found = client.search_runs([client.get_experiment_by_name("tunestream").experiment_id])
    runs = {run.info.run_name: run for run in found}
    assert len(found) == len(result.trials) + 1 and runs["study"].info.status == "FINISHED"
    assert runs["study"].data.metrics["best/validation"] == result.best.value
    for trial in result.trials:
        run = runs[f"trial-{trial.number}"]
        history = sorted(client.get_metric_history(run.info.run_id, "value"), key=lambda metric: metric.step)
        assert [(metric.step, metric.value) for metric in history] == scored(trial)
        assert run.data.params["lr"] == str(trial.params["lr"])
        assert run.data.tags["mlflow.parentRunId"] == runs["study"].info.run_id
        assert run.info.status == ("FAILED" if trial.state == "diverged" else "FINISHED")
    assert [path.name for path in tmp_path.iterdir()] == ["study"]


def wandb_history(file):
    from wandb.proto.wandb_internal_pb2 import Record

    # The file is a LevelDB log: blocks of 32 KiB, in which each piece has a head of 7 bytes.
    data, at, record = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        record, at = record + data[at + 7 : at + 7 + size], at + 7 + size
        at += -at % 32768 if -at % 32768 < 7 else 0
        if kind in (1, 4):
            if items := Record.FromString(record).history.item:
                yield {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}
            record = b""


def test_wandb_logs_each_segment_and_the_verdict_offline(tmp_path, caplog):
    import wandb

    try:
        result = tracked(tmp_path, "wandb", caplog, budgets=["3x"])
        assert wandb.run is None
    finally:
        wandb.teardown()
    rows = [row for file in result.path.glob("wandb/offline-run-*/*.wandb") for row in wandb_history(file)]
    logged = [(row["trial"], row["trial_step"], row.get("value")) for row in rows if "trial" in row]
    assert logged == [(segment.trial, segment.stop, segment.value) for segment in result.segments]
    [verdict] = [row for row in rows if "best/validation" in row]
    assert verdict["best/validation"] == result.best.value
    [table] = result.path.glob("wandb/offline-run-*/files/media/table/*.json")
    assert len(json.loads(table.read_text())["data"]) == len(result.trials)


def test_all_three_get_each_trials_training_history_once(tmp_path, model_folder):
    import mlflow
    import wandb
    from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer

    try:
        result = fine_tuned(tmp_path, model_folder, budget="3x", trackers=["tensorboard", "mlflow", "wandb"])
    finally:
        wandb.teardown()
    board = EventMultiplexer().AddRunsFromDirectory(str(result.path / "tensorboard")).Reload()
    client = mlflow.MlflowClient(f"sqlite:///{result.path}/mlflow.db")
    found = client.search_runs([client.get_experiment_by_name("tunestream").experiment_id])
    [run] = [run.info.run_id for run in found if run.info.run_name == "trial-0"]
    rows = [row for file in result.path.glob("wandb/offline-run-*/*.wandb") for row in wandb_history(file)]
    assert len(result.trials[0].segments) > 1
    for name in ("loss", "grad_norm", "learning_rate"):
        expected = [(point["tokens"], pytest.approx(point[name])) for point in result.trials[0].history]
        key = f"trial-0/train/{name}"
        assert [(event.step, event.value) for event in board.Scalars("trial-0", f"train/{name}")] == expected
        assert sorted((m.step, m.value) for m in client.get_metric_history(run, f"train/{name}")) == expected
        assert [(row["trial-0/tokens"], row[key]) for row in rows if key in row] == expected != []


def test_a_tracker_that_fails_does_not_fail_the_study(tmp_path, caplog, monkeypatch):
    tuned(tmp_path / "study", budget="2x")
    (tmp_path / "study" / "tensorboard").write_text("a file, where the tracker wants a folder")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nonsense://nowhere")
    with caplog.at_level(logging.WARNING, "tunestream"):
        result = tuned(tmp_path / "study", budget="4x", trackers=["tensorboard", "mlflow"])
    assert result.status == "finished" and result.steps_spent > 3 * result.steps
    assert "TensorBoard failed" in caplog.text and "MLflow failed" in caplog.text
    assert caplog.text.count("final scores were not logged") == 2


def test_a_missing_or_unknown_tracker_is_refused_before_the_study_starts(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(InputError, match=r"\[wandb\] extra"):
        tuned(tmp_path / "study", trackers=["wandb"])
    with pytest.raises(InputError, match='Did you mean "mlflow"'):
        tuned(tmp_path / "study", trackers=["mlfow"])
    assert not (tmp_path / "study").exists()
