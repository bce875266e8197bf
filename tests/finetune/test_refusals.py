"""The user's mistakes: exit status 2, the cause and the fix, no slow work, and nothing left behind."""

import subprocess
import sys

import pytest
from tiny import colour_rows, save_tiny_model, write_jsonl

from tunestream.cli import main
from tunestream.train.base_model import BaseModel


@pytest.fixture
def refusal(model_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "colours.jsonl", colour_rows(60))

    def refuse(*arguments):
        capsys.readouterr()
        assert main(["run", "--model", str(model_folder), "--data", "colours.jsonl", *arguments]) == 2
        assert not (tmp_path / "runs").exists()
        printed = capsys.readouterr()
        assert not printed.out and "Traceback" not in printed.err
        return printed.err

    return refuse


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--data", "colors.jsonl"], 'colors.jsonl: no such file or folder. Did you mean "colours.jsonl"?'),
        (["--validation", "nowhere/*.csv"], "*.csv"),
        (["missing.yaml"], "Cannot read the study file missing.yaml"),
        (["train.length=100k", "tokens", "more"], "quote"),
        (["trian.length=1"], 'Did you mean "train"?'),
        (["model=./nowhere"], "is no folder"),
        (["model=."], "has no config.json"),
        (["train.learning_rate=-1"], "greater than 0"),
        (["train.max_length=5000"], "1024 positions"),
        (["train.length=10 tokens"], "too short"),
        (["--budget", "0.5x"], 'Give "1x" or more'),
        (["--budget", "1s"], "too small"),
        (["--budget", "500 tokens"], "too small for one full run"),
        (["--out", "."], "holds other files"),
        (["try.learning_rate=5", "search.learning_rate=[1e-4, 1e-3]"], "try: learning_rate"),
        (["try.lora_rank=0"], "try.lora_rank: got 0"),
        (["start_from=nowhere"], "start_from"),
        (["search.lora_alpha.low=1"], '"high" is missing'),
        (["search.length={low: 3 epochs, high: 2 epochs}"], "Swap them"),
        (["search.length={low: 1, high: 3}"], "search.length: low: 1 is no length"),
        (["train.length=2 epochs", "search.length=[1 epoch, 2 epochs]"], "fixed under train and searched"),
        (["train.length=null", "search.length.low=3 epochs", "--budget", "2x"], 'Give "3x" or more'),
        (["train.method=full", "train.lora_targets=q_proj"], "lora_targets has no effect with method=full"),
        (["train.keep=first"], "'best' or 'last'"),
        (["seed=2024-13-45"], "seed: got"),
        (["policy=bayes"], "bayes"),
        (["metric=nowhere:score"], 'Cannot import "nowhere"'),
        (["chat_template=nowhere.jinja"], "cannot read nowhere.jinja"),
        (["--task", "dpo"], "chosen"),
        (["--task", "stf"], 'Did you mean "sft"?'),
        (["metric=accuracy"], 'sft has no metric "accuracy"'),
        (["metric={name: loss, direction: maximize}"], "has its own direction"),
    ],
)
def test_a_mistake_is_refused_before_any_weights_are_loaded(refusal, monkeypatch, arguments, said):
    monkeypatch.setattr(BaseModel, "__init__", lambda *_: pytest.fail("the model was loaded"))
    assert said in refusal(*arguments)


def test_a_model_that_cannot_do_the_task_is_refused(refusal, tmp_path):
    assert "--task classify" in refusal(f"model={save_tiny_model(tmp_path / 'bert', 'bert')}")


def test_damaged_weights_and_unknown_layers_are_named(refusal, tmp_path):
    assert 'Did you mean "q_proj"?' in refusal("train.lora_targets=qproj")
    weights = save_tiny_model(tmp_path / "cut") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:5000])
    assert "Cannot load the model" in refusal("model=cut")


def test_a_time_budget_too_small_for_the_run_says_what_would_do(refusal):
    said = refusal("--budget", "60s", "train.length=1B tokens")
    assert "too small for one full run" in said and "shorter train.length" in said


@pytest.mark.parametrize(
    "arguments", [["--help"], ["--version"], ["run", "--model", "m", "--data", "no.jsonl"]]
)
def test_help_and_a_missing_file_import_neither_torch_nor_transformers(arguments):
    program = (
        f"import sys; from tunestream.cli import main; status = main({arguments});"
        "print(status, *{'torch', 'transformers', 'datasets'} & set(sys.modules))"
    )
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout
    assert printed.splitlines()[-1] == ("2" if arguments[0] == "run" else "0")
