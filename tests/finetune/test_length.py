"""The study chooses the length and keeps the best checkpoint."""

import json
import math
import random
import shutil

import pytest
from peft import AutoPeftModelForCausalLM
from studies import inspected, plain_loss, small_study
from tiny import write_jsonl

import tunestream
from tunestream.finetune.objective import FineTuning
from tunestream.finetune.plan import STEPS
from tunestream.tasks.sft import Supervised


def run(study):
    return tunestream.run(study, progress=False)


def overfitting(model_folder, folder, **keys):
    """Answers of random letters: their alphabet is soon learned, and all the rest is memorised."""
    rng, study = random.Random(0), small_study(model_folder, folder, **keys)
    rows = [{"prompt": f"Q{i}", "completion": "".join(rng.choices("qxzjkvwb", k=12))} for i in range(52)]
    for role, part in (("data", rows[:12]), ("validation", rows[12:32]), ("test", rows[32:])):
        study[role] = str(write_jsonl(folder / f"{role}.jsonl", part))
    return study | {"train": {"method": "full", "learning_rate": 1e-2} | keys.get("train", {})}


def weights(folder):
    [file] = (folder / "best").glob("*.safetensors")
    return file.read_bytes()


def replayed(result, out):
    file = result.path / "best" / "study.yaml"
    (out.parent / "replay.yaml").write_text(f"{file.read_text()}out: {json.dumps(str(out))}\n")
    return run(out.parent / "replay.yaml")


@pytest.fixture(scope="module")
def searched(model_folder, tmp_path_factory):
    study = small_study(
        model_folder, tmp_path_factory.mktemp("searched"), budget="4x", train={"length": None}
    )
    return study, run(study)


def test_with_no_length_given_the_best_trial_trains_on_within_the_budget(searched, tmp_path):
    study, result = searched
    assert result.best.epochs > 2 and result.default.epochs == 1 and result.outcome == "real"
    assert 3.8 * result.setup.epoch_tokens < result.tokens <= 4 * result.setup.epoch_tokens
    alone = run(study | {"budget": "1x", "out": tmp_path / "alone"})
    assert (alone.best.test, alone.best.epochs) == (result.default.test, 1)


def test_the_saved_model_is_the_averaged_one_that_was_scored_and_is_replayed_exactly(
    searched, tmp_path, capsys
):
    study, result = searched
    model = AutoPeftModelForCausalLM.from_pretrained(result.path / "best")
    assert plain_loss(model, inspected(study, tmp_path, capsys, "test")) == pytest.approx(
        result.best.test, rel=1e-5
    )
    assert weights(replayed(result, tmp_path / "again").path) == weights(result.path)
    assert "tokens" not in (result.path / "best" / "study.yaml").read_text()


def test_every_trial_has_its_training_history(searched):
    written = json.loads((searched[1].path / "result.json").read_text())
    for trial in written["trials"]:
        assert 0 < len(trial["history"]) <= 128
        assert all(p["loss"] > 0 and p["grad_norm"] > 0 for p in trial["history"])
        assert max(p["learning_rate"] for p in trial["history"]) == pytest.approx(
            trial["params"]["learning_rate"]
        )
    assert written["trials"][written["best"]["trial"]]["history"][-1]["epochs"] > 2
    assert written["best"]["metrics"] == {"loss": written["best"]["test"]}


def test_the_same_budget_trains_nothing_more_and_a_larger_one_trains_on(searched, tmp_path):
    study, result = searched
    study = study | {"out": shutil.copytree(result.path, tmp_path / "copy")}
    assert run(study).segments == result.segments
    assert (
        run(study | {"budget": "5x"}).trials[result.best.trial].step > result.trials[result.best.trial].step
    )
    for train, said in (({"length": "1 epoch"}, "was searched"), ({"keep": "last"}, "from best to last")):
        with pytest.raises(tunestream.InputError, match=said):
            run(study | {"train": train})


def test_a_trial_that_fails_while_it_trains_on_keeps_what_it_had(searched, tmp_path, monkeypatch):
    study, result = searched
    train = FineTuning.__call__
    monkeypatch.setattr(
        FineTuning, "__call__", lambda self, trial: 1 / 0 if trial.start >= STEPS else train(self, trial)
    )
    later = run(study | {"out": shutil.copytree(result.path, tmp_path / "copy"), "budget": "5x"})
    assert later.best.test == result.best.test and "ZeroDivisionError" in later.trials[later.best.trial].cause


def test_a_long_run_stops_once_it_is_clearly_worse_and_ships_its_best_epoch(model_folder, tmp_path):
    study = overfitting(model_folder, tmp_path, budget="1x", train={"length": "40 epochs"})
    result = run(study)
    last = run(study | {"out": tmp_path / "last", "train": study["train"] | {"keep": "last"}})
    [trial] = result.trials
    assert result.best.validation == min(value for _, value in trial.curve) < last.best.validation - 0.2
    assert result.best.epochs < len(trial.curve) < 30 and result.tokens < 0.75 * last.tokens
    assert last.best.epochs == 40 and len(last.trials[0].curve) == 1
    assert weights(replayed(result, tmp_path / "again").path) == weights(result.path)


def test_search_length_bounds_the_trials(model_folder, tmp_path):
    search, train = (
        {"length": {"low": "0.5 epochs", "high": "1.5 epochs"}},
        {"length": None, "learning_rate": 1e-3},
    )
    result = run(small_study(model_folder, tmp_path, budget="6x", search=search, train=train))
    assert (result.default.epochs, result.best.epochs) == (0.5, 1.5)


def test_keep_last_trains_one_epoch_and_chooses_no_length(model_folder, tmp_path):
    result = run(small_study(model_folder, tmp_path, budget="3x", train={"length": None, "keep": "last"}))
    assert result.best.epochs == 1 and max(trial.step for trial in result.trials) == result.steps


def test_a_run_that_diverges_ships_its_best_earlier_checkpoint(model_folder, tmp_path, monkeypatch):
    loss, calls = Supervised.summed_loss, iter(range(10**6))
    monkeypatch.setattr(
        Supervised, "summed_loss", lambda *a: loss(*a) * (1 if next(calls) < 15 else math.nan)
    )
    result = run(overfitting(model_folder, tmp_path, budget="1x", train={"length": "10 epochs"}))
    assert result.best.epochs == 2 and result.best.test < result.base.test
    assert "Diverged" in result.trials[0].cause


def test_a_better_rate_wins_though_the_budget_cannot_finish_its_run(model_folder, tmp_path):
    search = {"learning_rate": {"low": 1e-5, "high": 1e-2, "prior": 3e-5, "log": True}}
    result = run(small_study(model_folder, tmp_path, budget="2x", search=search))
    winner = result.trials[result.best.trial]
    assert winner.step < result.steps and winner.state == "finished" and result.outcome == "real"
    assert result.best.params["learning_rate"] > 2e-4 and result.tokens <= 4000
    assert weights(replayed(result, tmp_path / "again").path) == weights(result.path)


def test_the_best_checkpoint_is_one_that_keeps_to_the_guard(model_folder, tmp_path):
    other = write_jsonl(
        tmp_path / "other.jsonl", [{"text": f"{i}% ZQX; {{{i * 7}}} ~JKV" * 3} for i in range(10)]
    )
    train = {"length": "12 epochs", "learning_rate": 3e-3}
    result = run(
        overfitting(model_folder, tmp_path, budget="1x", train=train, guard={"data": other, "tolerance": 0.1})
    )
    assert result.guard["best"] <= result.guard["base"] + 0.1
    assert result.best.validation > min(value for _, value in result.trials[0].curve)
