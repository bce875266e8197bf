from pathlib import Path

import pytest
from studies import small_study
from tiny import save_tiny_model
from transformers import AutoModelForCausalLM

import tunestream
from tunestream import InputError, TunestreamError


def run(study):
    return tunestream.run(study, progress=False)


def test_a_model_that_is_too_large_gets_no_more_than_its_default(tmp_path):
    large, small = (save_tiny_model(tmp_path / f"m{size}", hidden_size=size) for size in (64, 16))
    size = AutoModelForCausalLM.from_pretrained(small).num_parameters()
    require = {"parameters": f"<= {size}", "latency_ms": "<= 1e6"}
    study = small_study(small, tmp_path, require=require, budget="4x") | {"model": [str(large), str(small)]}
    result = run(study)
    assert Path(result.best.params["model"]).name == "m16"
    assert [trial.number for trial in result.trials if trial.params["model"].endswith("m64")] == [0]
    records = result.trials[result.best.trial].records
    assert records["parameters"] == size and records["latency_ms"] > 0
    assert f"the default breaks parameters <= {size}" in result.verdict
    assert run(study).trials[0].records["latency_ms"] == result.trials[0].records["latency_ms"]


def test_the_kept_checkpoint_keeps_to_a_limit_on_another_metric(model_folder, tmp_path):
    keys = {"train": {"length": "3 epochs", "learning_rate": 3e-3}, "budget": "3x"}
    free = run(small_study(model_folder, tmp_path / "free", **keys))
    (_, first), *_, (_, last) = free.trials[0].curve
    least = 2.718281828 ** ((first + last) / 2)
    result = run(small_study(model_folder, tmp_path / "held", require={"perplexity": f">= {least}"}, **keys))
    assert result.trials[result.best.trial].records["perplexity"] >= least
    assert result.best.validation > free.best.validation


@pytest.mark.parametrize(
    ("require", "error", "cause"),
    [
        ({"latency": "<= 20"}, InputError, 'Did you mean "latency_ms"'),
        ({"latency_ms": "20"}, InputError, "Give <="),
        ({"latency_ms": "< 0"}, InputError, "no model keeps to latency_ms < 0"),
        ({"loss": "< 0"}, TunestreamError, "no finished trial keeps to loss < 0"),
    ],
)
def test_a_limit_that_cannot_be_kept_is_named(model_folder, tmp_path, require, error, cause):
    with pytest.raises(error, match=cause):
        run(small_study(model_folder, tmp_path, require=require, budget="1x"))
