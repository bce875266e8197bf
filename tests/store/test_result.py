import json
import math
import pickle

import pytest
from objectives import SPACE, STEPS, history, tune, walk

import tunestream
from tunestream.cli import main

KEYS = {"format", "metric", "direction", "base", "default", "best", "gain", "trials"}
KEYS |= {"tokens", "train_seconds", "seconds"}


def strict(text):
    return json.loads(text, parse_constant=pytest.fail)


def eventful(trial):
    trial.record(accuracy=math.nan, losses=[1, 2], step=5)
    return {0: lambda _: math.nan, 1: lambda _: 1 / 0}.get(trial.number, walk)(trial)


def test_result_json_has_the_keys_of_the_contract_and_null_for_what_does_not_exist(tmp_path):
    result = tune(eventful, out=tmp_path)
    stored = strict((tmp_path / "result.json").read_text())
    assert stored.keys() >= KEYS and stored["format"] == 2
    assert stored["base"] == {"validation": None, "test": None}
    assert stored["gain"] is stored["tokens"] is stored["default"]["validation"] is None
    assert stored["best"].items() >= {"trial": result.best.trial, "validation": result.best.value}.items()
    assert stored["trials"][result.best.trial]["curve"][-1] == [STEPS, result.best.value]
    assert [(t["number"], t["state"]) for t in stored["trials"][:2]] == [(0, "diverged"), (1, "failed")]
    assert 0 < stored["train_seconds"] < stored["seconds"]
    names = {path.name for path in tmp_path.iterdir()} - {".lock"}
    assert names == {"result.json", "report.html", "study.db", "checkpoints"}


def test_a_stored_result_loads_and_a_result_pickles(tmp_path):
    result = tune(out=tmp_path)
    for again in (tunestream.load(tmp_path), tunestream.load(tmp_path / "result.json")):
        assert history(pickle.loads(pickle.dumps(again))) == history(result)
    state = {}
    again.restore(state=state)
    assert len(state["steps"]) == STEPS


def test_status_gives_the_result_so_far_of_a_running_study(tmp_path, capsys):
    seen = []

    def objective(trial):
        assert main(["status", str(tmp_path), "--json"]) == 0
        seen.append(strict(capsys.readouterr().out))
        return walk(trial)

    result = tune(objective, out=tmp_path)
    assert all(status.keys() >= KEYS and status["status"] == "running" for status in seen)
    assert seen[0]["best"] is None and seen[-1]["default"]["validation"] == result.default.value
    main(["status", str(tmp_path), "--json"])
    assert capsys.readouterr().out == (tmp_path / "result.json").read_text()
    main(["status", str(tmp_path)])
    assert f"Best (trial {result.best.trial}): value {result.best.value:.4g}" in capsys.readouterr().out


def test_status_of_a_folder_without_a_study_is_the_inputs_fault(tmp_path, capsys):
    assert main(["status", str(tmp_path)]) == 2
    assert "holds no study.db" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_the_data_frame_has_a_row_for_each_trial():
    result = tune(eventful, SPACE | {"mix": {"mixture": ["a", "b"]}, "value": [1, 2]})
    frame = result.to_pandas()
    assert list(frame.number) == [trial.number for trial in result.trials]
    best = frame.iloc[result.best.trial]
    assert (best.value, best.x, best.step) == (result.best.value, result.best.params["x"], STEPS)
    assert {"mix.a", "mix.b", "params.value", "records.step", "accuracy"} <= set(frame.columns)
    assert "losses" not in frame


def test_in_a_notebook_text_from_the_user_stays_text():
    result = tune(space=SPACE | {"<b>": ["<script>", "<img>"]})
    page = result._repr_html_()
    assert f"<td>{result.best.value:#.4g}</td>" in page
    assert "&lt;b&gt;" in page and "<b>" not in page and "<script>" not in page and "<img>" not in page
