"""Studies and a stream state stored by f06032d. expected.json holds what that commit gave on going on."""

import json
import shutil
from itertools import islice
from pathlib import Path

import pytest
from released.comparing import missing
from released.overfitting_objective import loss, tune_keeping_the_best
from transformers import AutoTokenizer

import tunestream
from tunestream.cli import main

FIXTURES = Path(__file__).with_name("f06032d")
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
FINE_TUNED = ["plain", "paused", "several", "classify", "given"]
ROUNDING = 2e-5


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(FIXTURES, tmp_path / "copy")


def assert_it_grew(before, after):
    assert (before.format, after.format, after.status) == (1, 2, "finished")
    assert after.segments[: len(before.segments)] == before.segments
    assert after.steps_spent > before.steps_spent
    assert "failed" not in {trial.state for trial in after.trials}


@pytest.mark.parametrize("name", [*FINE_TUNED, "sweep", "tune"])
def test_a_study_reads_as_it_was_written_and_is_left_as_it_is(stored, name):
    written = json.loads((stored / name / "result.json").read_text())
    for trial in written["trials"] if name == "tune" else ():  # It gave those of the last pause.
        trial["records"]["progress"] = pytest.approx(trial["params"]["rate"] * trial["records"]["kept_step"])
    assert missing(written, tunestream.load(stored / name).to_dict()) == []
    assert main(["status", str(stored / name)]) == main(["report", str(stored / name)]) == 0
    assert (stored / name / "study.db").read_bytes() == (FIXTURES / name / "study.db").read_bytes()


@pytest.mark.parametrize("name", FINE_TUNED)
def test_a_study_is_extended_on_its_own_holdout_and_classes(stored, name):
    before, released = tunestream.load(stored / name), EXPECTED[name]
    assert main(["run", str(stored / f"{name}.yaml"), "--budget", "5x"]) == 0
    assert_it_grew(before, after := tunestream.load(stored / name))
    # Four of the test rows of "given" were trained on, and no longer count.
    assert after.setup.test_examples == before.setup.test_examples - 4 * (name == "given")
    for key in ("labels", "validation_examples", "epoch_tokens", "length"):
        assert after.setup[key] == before.setup[key]
    for split in ["validation"] if name == "given" else ["validation", "test"]:
        assert after.default[split] == pytest.approx(released["default"][split], rel=ROUNDING)
    scores = {(repr(t["params"]), step): value for t in released["trials"] for step, value in t["curve"]}
    trained = {segment.trial for segment in after.segments[len(before.segments) :]}
    new = {
        (repr(t.params), step): value for t in after.trials if t.number in trained for step, value in t.curve
    }
    shared = new.keys() & scores.keys()
    assert shared
    for key in shared:  # On another processor, the release's own third run is 0.15% from what it wrote.
        assert new[key] == pytest.approx(scores[key], rel=1e-3 if key[1] <= 200 else 5e-3)


def test_a_model_that_joins_a_stored_study_gets_its_holdout(stored):
    before = tunestream.load(stored / "several")
    shutil.copytree(stored / "decoder", stored / "third")
    models = [word for name in ("decoder", "other", "third") for word in ("--model", str(stored / name))]
    assert main(["run", str(stored / "several.yaml"), *models, "--budget", "5x"]) == 0
    bases = {model.name: model.base for model in tunestream.load(stored / "several").models}
    [released] = (model.base for model in before.models if model.name == "decoder")
    assert bases["third"] == pytest.approx(released, rel=ROUNDING)


def test_a_sweep_is_extended(stored):
    before = tunestream.load(stored / "sweep")
    assert main(["sweep", str(stored / "sweep.yaml"), "--budget", "8x"]) == 0
    assert_it_grew(before, after := tunestream.load(stored / "sweep"))
    assert after.best.value == pytest.approx((after.best.params["x"] - 0.3) ** 2 + 0.1, abs=1e-3)
    assert after.best.value <= before.best.value


def test_a_study_that_keeps_its_best_pause_is_extended(stored):
    before, state = tunestream.load(stored / "tune"), {}
    before.restore(state=state)
    assert loss(state["progress"]) == before.best.value
    assert_it_grew(before, after := tune_keeping_the_best(stored, "8x"))
    after.restore(state=state)
    assert loss(state["progress"]) == after.best.value <= before.best.value


def test_a_stream_goes_on_exactly(monkeypatch):
    monkeypatch.chdir(FIXTURES)
    saved, tokenizer = EXPECTED["stream"], AutoTokenizer.from_pretrained(FIXTURES / "decoder")
    data = tunestream.stream(saved["sources"], tokenizer=tokenizer, **saved["settings"])
    data.load_state_dict(saved["state"])
    assert [item["input_ids"].tolist() for item in islice(data, 8)] == saved["next"]
