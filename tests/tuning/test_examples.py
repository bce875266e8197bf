import re
import runpy
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_digits, make_classification
from tiny import colour_rows, write_jsonl

import tunestream

ROOT = Path(__file__).parents[2]


def run_example(name, *arguments):
    with mock.patch.object(sys, "argv", [name, *map(str, arguments)]):
        return runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


def unbroken(example):
    """The winner again, in one segment."""
    result = example["result"]
    space = {name: {"choices": [value]} for name, value in result.best.params.items()}
    again = tunestream.tune(
        example["objective"], space, steps=result.steps, budget="1x", data=example.get("data")
    )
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


def students(folder, files):
    inputs, labels = make_classification(400, 36, n_informative=4, n_classes=3, class_sep=2, random_state=0)
    rows = np.column_stack([inputs.round(3), np.array(["Dropout", "Enrolled", "Graduate"])[labels]])
    for number, part in enumerate(np.split(rows, files)):
        head = ",".join([*(f"x{column}" for column in range(36)), "Target"])
        np.savetxt(folder / f"{number}.csv", part, "%s", ",", header=head, comments="")
    return sorted(folder.glob("*.csv"))


def test_the_network_on_a_table_searches_two_sources_and_pauses_exactly(tmp_path):
    example = run_example("table_network.py", *students(tmp_path, 2))
    result = example["result"]
    assert result.best.test < 0.7 and result.mixture.keys() == {"0", "1"}
    assert result.best.value == unbroken(example)


def test_boosting_pauses_between_rounds_and_hands_over_its_best_pause(tmp_path):
    example = run_example("boosting.py", *students(tmp_path, 1))
    result = example["result"]
    rounds = result.trials[result.best.trial].records["kept_step"]
    assert result.best.test < 0.7 and example["state"]["booster"].current_iteration() == rounds
    space = {name: [value] for name, value in result.best.params.items()}
    again = tunestream.tune(example["objective"], space, steps=rounds, budget="1x", data=example["data"])
    assert again.best.value == pytest.approx(result.best.value, rel=1e-5)


def test_the_model_of_augmented_images_gains_on_the_test_folder(tmp_path):
    for number, (pixels, label) in enumerate(
        zip(*(part[:400] for part in load_digits(return_X_y=True)), strict=True)
    ):
        folder = tmp_path / ("train" if number < 300 else "test") / str(label)
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(15 * pixels.reshape(8, 8).astype(np.uint8)).save(folder / f"{number}.png")
    assert run_example("image_folder.py", tmp_path / "train", tmp_path / "test")["result"].gain.low > 0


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
    example = run_example("sft_trainer.py", model_folder, data, tmp_path / "out")
    assert example["result"].best.value == unbroken(example)
    model = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out" / "adapter")
    assert model.peft_config["default"].r == example["result"].best.params["rank"]


@pytest.mark.parametrize(
    "block",
    re.findall(r"```python\n(.*?)```", (ROOT / "docs/tune.md").read_text().split("## `run()`")[0], re.S),
)
def test_the_guide_to_tune_shows_only_code_from_the_examples(block):
    assert any(block in path.read_text() for path in (ROOT / "examples").glob("*.py"))
