"""What the search chooses besides the rate and the length, and what the verdict says that each bought."""

import math
import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from studies import inspected, plain_loss, small_study
from tiny import save_tiny_model
from transformers import AutoModelForCausalLM

import tunestream
from tunestream.cli import main
from tunestream.verdict import tables


def run(study):
    return tunestream.run(study, progress=False)


@pytest.fixture(scope="module")
def tuned(model_folder, tmp_path_factory):
    search = {"length": {"low": "1k tokens", "high": "2k tokens"}}
    study = small_study(model_folder, tmp_path_factory.mktemp("tuned"), budget="20x", search=search)
    return (study := study | {"train": {}}), run(study)


def test_the_output_layer_is_tried_unasked_and_plain_peft_loads_it(tuned, tmp_path, capsys):
    study, result = tuned
    assert result.best.params["output_layer_rate"] > 0 == result.default.params["output_layer_rate"]
    model = AutoPeftModelForCausalLM.from_pretrained(result.path / "best")
    loss = plain_loss(model, inspected(study, tmp_path, capsys, "test"))
    assert loss == pytest.approx(result.best.test, rel=1e-5)
    assert "output_layer_rate 0.0 to 0.5" in (result.path / "report.html").read_text()


def test_the_tuning_gain_is_over_the_default_stopped_early(tuned, tmp_path):
    study, result = tuned
    fixed = {name: result.default.params[name] for name in ("learning_rate", "output_layer_rate")}
    rival = run(study | {"train": fixed, "out": str(tmp_path / "rival")})
    assert len(rival.trials) == 1 and rival.best.epochs == result.trained_on.epochs > rival.default.epochs
    assert result.tuning_gain.value == pytest.approx(rival.best.test - result.best.test)
    assert result.length_gain.value + result.tuning_gain.value == pytest.approx(result.gain.value)
    assert result.training_gain.value == pytest.approx(result.base.test - result.default.test)
    assert "from training longer" in result.verdict and "from the settings" in result.verdict
    assert rival.tuning_gain == {"value": 0, "low": 0, "high": 0} and rival.gain.low > 0
    assert "The gain from training longer is real" in rival.verdict and "from tuning" not in rival.verdict


def test_a_search_with_nothing_left_to_win_stops_and_says_so(tuned, tmp_path):
    study, result = tuned
    assert result.unspent == pytest.approx(1 - result.steps_spent / 2000, abs=0.001) and result.unspent > 0.1
    assert any("of its budget unspent" in line for line in result.advice)
    later = run(study | {"budget": "60x", "out": shutil.copytree(result.path, tmp_path / "copy")})
    assert later.segments[: len(result.segments)] == result.segments != later.segments


def test_an_adapter_with_an_output_layer_is_trained_further(tuned, tmp_path):
    study, result = tuned
    later = run(study | {"model": str(result.path / "best"), "budget": "1x", "out": str(tmp_path / "out")})
    assert later.base.test == pytest.approx(result.best.test, rel=1e-5) and later.best.test < later.base.test


def test_a_tied_output_layer_is_adapted_only_if_asked_and_merges_apart_from_the_embeddings(tmp_path):
    study = small_study(save_tiny_model(tmp_path / "base", "gpt2"), tmp_path, budget="1x")
    assert run(study | {"out": str(tmp_path / "unasked")}).space["output_layer_rate"]["choices"] == [0]
    result = run(study | {"train": study["train"] | {"output_layer_rate": 1, "learning_rate": 1e-2}})
    assert main(["export", str(result.path), "--merge"]) == 0
    ids = torch.arange(10, 30)[None]
    merged = AutoModelForCausalLM.from_pretrained(result.path / "merged")(ids).logits
    adapted = AutoPeftModelForCausalLM.from_pretrained(result.path / "best")(ids).logits
    torch.testing.assert_close(merged, adapted, atol=1e-4, rtol=1e-4)


def test_the_method_is_searched_and_its_winner_is_replayed(model_folder, tmp_path):
    train, search = {"lora_rank": 1, "learning_rate": 1e-3}, {"method": ["lora", "full"]}
    result = run(study := small_study(model_folder, tmp_path, budget="4x", train=train, search=search))
    assert (result.default.params["method"], result.best.params["method"]) == ("lora", "full")
    assert "lora_rank" not in result.best.params and result.metric == "loss" and result.tuning_gain.low > 0
    assert "full is the best of the 2 methods" in (result.path / "best" / "README.md").read_text()
    assert run(study).segments == result.segments
    best = result.path / "best"
    (tmp_path / "replay.yaml").write_text(f"{(best / 'study.yaml').read_text()}out: again\n")
    again = run(tmp_path / "replay.yaml").path / "best"
    assert (again / "model.safetensors").read_bytes() == (best / "model.safetensors").read_bytes()
    assert main(["export", str(result.path), "--trial", "0"]) == 0
    assert (result.path / "trial-0" / "adapter_config.json").is_file()


def test_another_method_is_set_against_the_default_trained_on(tuned, tmp_path):
    search, train = tuned[0]["search"] | {"method": ["lora", "full"]}, {"lora_rank": 1, "learning_rate": 1e-3}
    result = run(tuned[0] | {"search": search, "train": train, "budget": "8x", "out": str(tmp_path / "out")})
    assert result.best.params["method"] == "full" and result.trained_on.epochs == result.best.epochs


def test_the_default_shows_a_required_metric_as_of_its_one_run(tuned, tmp_path):
    keys = {"train": {"learning_rate": 1e-3, "output_layer_rate": 0}, "require": {"perplexity": "<= 1000"}}
    result = run(tuned[0] | keys | {"budget": "2x", "out": str(tmp_path / "out")})
    [(_, _, default, best)] = (row for row in tables.scores(result) if row[0] == "perplexity")
    expected = [math.exp(result[name].validation) for name in ("default", "best")]
    assert [float(default), float(best)] == pytest.approx(expected, rel=0.01) and default != best


def test_a_comparison_after_one_run_is_called_so(tuned, tmp_path):
    result = run(tuned[0] | {"budget": "3x", "out": str(tmp_path / "out")})
    assert result.trials[0].step == 100 < result.trials[result.best.trial].step
    assert f"from the settings, compared at {result.default.epochs:.3g} epochs" in result.verdict


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"search": {"method": ["lora", "ful"]}}, "List some of lora, qlora and full"),
        ({"search": {"method": ["lora", "full"]}, "train": {"method": "full"}}, "Keep one of the two"),
        ({"train": {"method": "full", "output_layer_rate": 1}}, "train.method=lora"),
    ],
)
def test_a_choice_that_cannot_apply_is_refused(model_folder, tmp_path, keys, said):
    with pytest.raises(tunestream.InputError, match=said):
        run(small_study(model_folder, tmp_path, **keys))
