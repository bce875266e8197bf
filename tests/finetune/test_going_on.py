"""After a first study: a wider space in the same folder, and new data in another."""

import shlex
import shutil
from pathlib import Path

import pytest
from studies import small_study, write_study
from tiny import colour_rows, write_jsonl

import tunestream
from tunestream import InputError
from tunestream.cli import main

RELEASED = Path(__file__).parents[1] / "released" / "0.1.0"


@pytest.fixture(scope="module")
def first(model_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    test = str(write_jsonl(folder / "old.jsonl", colour_rows(9, seed=2)))
    study = small_study(model_folder, folder, test=test, train={"length": "1k tokens", "lora_rank": 4})
    return study, tunestream.run(study, progress=False)


@pytest.fixture
def study(first, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return first[0] | {"out": str(shutil.copytree(first[0]["out"], tmp_path / "out"))}


def test_a_wider_space_keeps_the_trials_and_the_default(first, study, caplog):
    before = first[1]
    study |= {"train": {"length": "1k tokens"}, "budget": "6x"}
    study["search"] = {"lora_rank": [4, 64], "learning_rate": {"high": 0.5}}
    after = tunestream.run(study, progress=False)
    assert after.segments[: len(before.segments)] == before.segments and after.default == before.default
    assert after.space["learning_rate"] == before.space["learning_rate"] | {"high": 0.5}
    assert {trial.params["lora_rank"] for trial in after.trials} == {4, 64}
    assert "lora_rank [4, 64] (was 4)" in caplog.text
    assert tunestream.run(study, progress=False).segments == after.segments
    with pytest.raises(InputError, match=r"lora_rank changed from \[4, 64\] to 4"):
        tunestream.run(study | {"train": first[0]["train"], "search": {}}, progress=False)


def test_a_released_study_is_widened_to_a_tunable_that_it_lacked(tmp_path):
    folder = shutil.copytree(RELEASED, tmp_path / "copy")
    before = tunestream.load(folder / "finished")
    command = ["run", str(folder / "finished.yaml"), "--budget", "4x", "try=[{adam_beta1: 0.5}]"]
    assert main([*command, "search.adam_beta1=[0.5, 0.8]"]) == 2
    assert main([*command, "search.adam_beta1=[0.5, 0.9]"]) == 0
    after = tunestream.load(folder / "finished")
    assert after.segments[: len(before.segments)] == before.segments
    assert after.default.params == before.default.params | {"adam_beta1": 0.9}
    assert after.default.test == pytest.approx(before.default.test, rel=2e-5)
    assert {name: after.space[name] for name in before.space} == before.space
    assert 0.5 in [trial.params["adam_beta1"] for trial in after.trials]


def test_a_higher_longest_length_lets_the_leader_train_on(model_folder, tmp_path):
    study = small_study(model_folder, tmp_path) | {"train": {"learning_rate": 3e-3, "output_layer_rate": 0}}
    lengths = {"low": "500 tokens", "high": "1k tokens"}
    before = tunestream.run(study | {"search": {"length": lengths}}, progress=False)
    after = tunestream.run(study | {"search": {"length": lengths | {"high": "1500 tokens"}}}, progress=False)
    assert [max(trial.step for trial in result.trials) for result in (before, after)] == [200, 300]
    with pytest.raises(InputError, match=r"search\.length changed"):
        tunestream.run(study | {"search": {"length": lengths}}, progress=False)


def test_new_data_is_refused_with_settings_that_start_from_the_winner(first, study, capsys):
    write_jsonl(Path("new set.jsonl"), colour_rows(9, seed=3))
    file = write_study(study, Path("study.yaml"))
    command = ["run", file, "--test", "new set.jsonl", "--out", "out", "--budget", "2x"]
    assert main(command) == 2
    said = capsys.readouterr().err
    assert f"The test set changed from {study['test']} to new set.jsonl." in said
    assert "`tunestream eval out --data 'new set.jsonl'`" in said
    assert main([*command, *shlex.split(said.splitlines()[-1])]) == 0
    assert first[1].best.params in [trial.params for trial in tunestream.load("out-2").trials]
    assert "start_from: the winner of out" in capsys.readouterr().err


def test_default_ranges_give_way_to_the_earlier_winner(study, tmp_path):
    space = {"learning_rate": [0.3, 0.2], "lora_rank": [2, 3]}
    winner = tunestream.tune(lambda trial: 0.0, space, steps=1, budget="1x", out="far").best.params
    study |= {"train": {"length": "1k tokens"}, "out": "next", "start_from": "far", "budget": "2x"}
    result = tunestream.run(study, progress=False)
    assert winner.items() <= result.trials[1].params.items()
    assert result.default.params["learning_rate"] < 0.1
