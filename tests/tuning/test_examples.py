import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from tiny import colour_rows, write_jsonl

import tunestream

ROOT = Path(__file__).parents[2]


def run_example(name):
    return runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


def unbroken(example):
    """The winner again, in one segment."""
    result = example["result"]
    space = {name: {"choices": [value]} for name, value in result.best.params.items()}
    again = tunestream.tune(example["objective"], space, steps=result.steps, budget="1x")
    assert len(again.segments) == 1 < len(result.trials[result.best.trial].segments)
    return again.best.value


def test_the_image_classifier_beats_its_default_and_pauses_exactly():
    example = run_example("image_classifier.py")
    result = example["result"]
    assert result.trials[result.best.trial].records["accuracy"] > 0.85
    assert result.default.value > result.best.value == unbroken(example)
    logits = example["model"].eval()(example["images"][1400:])
    assert torch.nn.functional.cross_entropy(logits, example["labels"][1400:]).item() == result.best.value


def test_the_image_classifier_may_pause_at_the_end_of_an_epoch():
    from tunestream.workers.execution import execute
    from tunestream.workers.messages import Job

    objective, values = runpy.run_path(str(ROOT / "examples/image_classifier.py"))["objective"], set()
    for stops in ([70], [21, 22, 23, 44, 50, 70]):
        saved = None
        for stop in stops:
            outcome = execute(objective, Job(0, {"lr": 0.01, "channels": 4}, 0, stop, 70, saved), print)
            saved = outcome.checkpoint
        values.add(outcome.value)
    assert len(values) == 1 and None not in values


def test_partial_fit_pauses_exactly():
    example = run_example("partial_fit.py")
    assert 0.9 < example["result"].best.value == unbroken(example)


def test_the_black_box_is_minimised():
    result = run_example("black_box.py")["result"]
    assert len(result.trials) == 40 and result.best.value < 1


def test_the_trl_script_pauses_exactly_and_hands_over_an_adapter(model_folder, tmp_path, monkeypatch):
    from peft import AutoPeftModelForCausalLM

    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    data = write_jsonl(tmp_path / "rows.jsonl", colour_rows(60))
    monkeypatch.setattr(sys, "argv", ["sft_trainer.py", str(model_folder), str(data), str(tmp_path / "out")])
    example = run_example("sft_trainer.py")
    assert example["result"].best.value == unbroken(example)
    model = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out" / "adapter")
    assert model.peft_config["default"].r == example["result"].best.params["rank"]


@pytest.mark.parametrize(
    "block",
    re.findall(r"```python\n(.*?)```", (ROOT / "docs/tune.md").read_text().split("## `run()`")[0], re.S),
)
def test_the_guide_to_tune_shows_only_code_from_the_examples(block):
    assert any(block in path.read_text() for path in (ROOT / "examples").glob("*.py"))
