"""Studies and stream states stored by release 0.1.0, which every later release must open and go on from.

0.1.0/expected.json and streams.json hold what that release gave when it went on. The tests use only the
public interface, and leave it to the policy which trials go on.

The data now comes in another order, which a warning must say. Each test states what holds in spite of that.
"""

import json
import logging
import shutil
from collections import Counter
from contextlib import contextmanager
from functools import cache
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import optuna
import pytest
import torch
from released.comparing import missing
from released.reading_objective import STEPS, tune_on_a_stream
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import tunestream
from tunestream.cli import main

FIXTURES = Path(__file__).with_name("0.1.0")
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
STREAMS = json.loads((FIXTURES / "streams.json").read_text())
INTERRUPTED = ["mixture", "dpo", "classify", "full"]
STUDIES = [*INTERRUPTED, "finished", "tune"]
ROUNDING = 2e-5
"""Relative. It leaves room for another processor, or another order of summing."""


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(FIXTURES, tmp_path / "copy")


def read_result(folder):
    return json.loads((folder / "result.json").read_text())


@contextmanager
def logged_warnings():
    messages, handler, logger = [], logging.Handler(logging.WARNING), logging.getLogger("tunestream")
    handler.emit = lambda record: messages.append(record.getMessage())
    logger.addHandler(handler)
    try:
        yield messages
    finally:
        logger.removeHandler(handler)


def order_changed(warnings):
    return any("order" in message.lower() for message in warnings)


@pytest.fixture(scope="module")
def extended(tmp_path_factory):
    """A study before and after it is resumed with its own budget, and then given a larger one."""
    folder = shutil.copytree(FIXTURES, tmp_path_factory.mktemp("released") / "copy")

    @cache
    def extend(name):
        before = tunestream.load(folder / name)
        with logged_warnings() as warnings:
            for flags in ([], ["--budget", "4x"]):
                assert main(["run", str(folder / f"{name}.yaml"), *flags]) == 0
        # The high rates of full amplify rounding, to 1e-4; lost optimiser moments move it by 0.2.
        tolerance = 2e-3 if name == "full" else ROUNDING
        # The other studies train on all of their rows in each update. Another order moved this one by 0.007.
        if name == "mixture":
            assert order_changed(warnings)
            tolerance = 0.015
        after = tunestream.load(folder / name)
        return SimpleNamespace(
            before=before,
            after=after,
            new_segments=after.segments[len(before.segments) :],
            warnings=warnings,
            tolerance=tolerance,
        )

    return extend


def released_run(name, trial):
    """What the release made of this trial's parameters, if that was recorded."""
    return next((run for run in EXPECTED[name]["trials"] if not missing(run["params"], trial.params)), None)


@pytest.mark.parametrize("name", STUDIES)
def test_a_study_reads_as_it_was_written(stored, name):
    written, result = read_result(stored / name), tunestream.load(stored / name)
    assert missing(written, result.to_dict()) == []
    assert list(result.to_pandas()["state"]) == [trial["state"] for trial in written["trials"]]


@pytest.mark.parametrize("name", STUDIES)
def test_status_report_and_export_work_on_a_study(stored, name, capsys):
    folder, storage = stored / name, f"sqlite:///{stored / 'optuna.db'}"
    written = read_result(folder)
    assert main(["status", str(folder), "--json"]) == 0
    assert missing(written, json.loads(capsys.readouterr().out)) == []
    assert main(["status", str(folder)]) == 0
    assert written["metric"] in capsys.readouterr().out
    assert main(["report", str(folder)]) == 0
    assert "</html>" in (folder / "report.html").read_text(encoding="utf-8")
    assert main(["export", str(folder), "--optuna", storage]) == 0
    exported = optuna.load_study(study_name=name, storage=storage).trials
    assert [t.intermediate_values for t in exported] == [dict(t["curve"]) for t in written["trials"]]


@pytest.mark.parametrize("name", INTERRUPTED)
def test_an_extended_study_keeps_its_history_and_reaches_a_verdict(extended, name):
    study = extended(name)
    before, after = study.before, study.after
    assert (before.status, after.status, after.budget) == ("interrupted", "finished", "4x")
    assert after.segments[: len(before.segments)] == before.segments
    assert (
        missing([t.params for t in before.trials], [t.params for t in after.trials[: len(before.trials)]])
        == []
    )
    assert before.steps_spent < after.steps_spent <= 400
    assert {trial.state for trial in after.trials} <= {"paused", "finished"}
    assert not [message for message in study.warnings if "damaged" in message]
    assert after.verdict and (after.path / "best" / "study.yaml").exists()


@pytest.mark.parametrize("name", INTERRUPTED)
def test_paused_trials_go_on_from_their_checkpoints(extended, name):
    study = extended(name)
    paused = {
        trial.number: trial.step for trial in study.before.trials if trial.state == "paused" and trial.step
    }
    starts = {segment.trial: segment.start for segment in reversed(study.new_segments)}
    resumed = paused.keys() & starts.keys()
    assert resumed and all(starts[number] == paused[number] for number in resumed)
    # Training again from step 0 would reach the same scores, but not on so few tokens.
    for number in resumed:
        trial = study.after.trials[number]
        assert sum(segment.records["tokens"] for segment in trial.segments) <= (
            study.before.setup["length"] * trial.step / 100
        )


@pytest.mark.parametrize("name", INTERRUPTED)
def test_trials_reach_the_scores_that_they_reached_in_the_release(extended, name):
    study, released, reached = extended(name), {}, {}
    for segment in study.new_segments:
        run = released_run(name, study.after.trials[segment.trial])
        if run and str(segment.stop) in run["validation"]:
            released[segment.trial, segment.stop] = run["validation"][str(segment.stop)]
            reached[segment.trial, segment.stop] = segment.value
    assert {trial.number for trial in study.before.trials if trial.step} & {number for number, _ in reached}
    assert reached == pytest.approx(released, rel=study.tolerance)


@pytest.mark.parametrize("name", INTERRUPTED)
def test_the_verdict_scores_the_released_weights_on_the_released_holdout(extended, name):
    study = extended(name)
    for key in ("validation", "test", "validation_by_source", "test_by_source"):
        assert study.after.base[key] == pytest.approx(EXPECTED[name]["base"][key], rel=ROUNDING)
    assert study.after.default.test == pytest.approx(EXPECTED[name]["trials"][0]["test"], rel=ROUNDING)
    if run := released_run(name, study.after.trials[study.after.best.trial]):
        assert study.after.best.test == pytest.approx(run["test"], rel=study.tolerance)


@pytest.mark.parametrize("name", INTERRUPTED)
def test_a_study_keeps_the_space_defaults_and_length_that_it_began_with(extended, name):
    study, written = extended(name), read_result(FIXTURES / name)
    after = study.after
    assert missing(written["space"], after.to_dict()["space"]) == []
    assert all(
        len(entry["choices"]) == 1 for key, entry in after.space.items() if key not in written["space"]
    )
    assert missing(written["default"]["params"], after.default.params) == [] and after.default.trial == 0
    kept = (
        "method",
        "length",
        "epoch_tokens",
        "max_length",
        "labels",
        "validation_examples",
        "test_examples",
    )
    assert {key: after.setup[key] for key in kept} == {key: written["setup"][key] for key in kept}


def test_without_a_length_new_trials_still_train_for_one_epoch(extended):
    study = extended("mixture")
    epoch = study.before.setup["epoch_tokens"]
    assert "length" not in study.before.study["train"] and len(study.after.trials) > len(study.before.trials)
    for trial in study.after.trials:
        tokens = sum(segment.records["tokens"] for segment in trial.segments)
        assert (0.9 * epoch if trial.state == "finished" else 0) <= tokens <= epoch * trial.step / 100


def test_a_new_trial_trains_with_the_released_recipe(extended):
    study = extended("full")
    [new] = study.after.trials[len(study.before.trials) :]
    assert new.value == pytest.approx(
        released_run("full", new)["validation"][str(new.step)], rel=study.tolerance
    )


def test_a_study_that_overfits_still_hands_over_its_last_checkpoint(extended):
    after = extended("full").after
    for entry in (after.default, after.best):
        trial = after.trials[entry.trial]
        assert trial.curve[-1] == (100, entry.value)
        assert entry.validation == pytest.approx(entry.value)
        assert entry.value > 1.2 * min(value for _, value in trial.curve)
    model = AutoModelForCausalLM.from_pretrained(after.path / "best")
    tokenizer = AutoTokenizer.from_pretrained(after.path / "best")
    total = count = 0
    for item in tunestream.stream(FIXTURES / "notes.jsonl", tokenizer=tokenizer, epochs=1):
        trained = int((item["labels"][1:] != -100).sum())
        total += model(input_ids=item["input_ids"][None], labels=item["labels"][None]).loss.item() * trained
        count += trained
    assert total / count == pytest.approx(after.best.value, rel=1e-4)


def test_the_guard_still_refuses_the_trial_that_scores_best(extended):
    after, released = extended("dpo").after, EXPECTED["dpo"]
    refused = after.trials[2]
    assert refused.state == "finished" and refused.value < after.best.value
    assert refused.records["guard"] == pytest.approx(released["trials"][2]["guard"], rel=ROUNDING)
    assert after.guard["base"] == pytest.approx(released["guard"]["base"], rel=ROUNDING)
    assert after.guard["best"] <= after.guard["base"] + released["guard"]["tolerance"]


def test_a_finished_study_trains_nothing_and_keeps_its_verdict_and_model(stored):
    """The copy has moved, so best/ is written again from the stored checkpoint."""
    folder = stored / "finished"
    before, written = tunestream.load(folder), read_result(folder)
    assert main(["run", str(stored / "finished.yaml")]) == 0
    after = tunestream.load(folder)
    assert after.segments == before.segments
    kept = ("status", "tokens", "steps_spent", "outcome", "verdict", "trials")
    assert missing({key: written[key] for key in kept}, read_result(folder)) == []
    assert after.best.trial == before.best.trial
    assert after.best.test == pytest.approx(before.best.test, rel=ROUNDING)
    weights = "finished/best/adapter_model.safetensors"
    torch.testing.assert_close(load_file(stored / weights), load_file(FIXTURES / weights), rtol=0, atol=0)


def test_a_finished_study_is_extended(stored):
    before = tunestream.load(stored / "finished")
    assert main(["run", str(stored / "finished.yaml"), "--budget", "3x"]) == 0
    after = tunestream.load(stored / "finished")
    assert after.segments[: len(before.segments)] == before.segments and after.tokens > before.tokens
    assert after.status == "finished" and after.best.value <= before.best.value
    assert after.default.test == pytest.approx(before.default.test, rel=ROUNDING)


def test_a_winners_study_file_still_runs(stored):
    file, before = stored / "finished" / "best" / "study.yaml", tunestream.load(stored / "finished")
    file.write_text(file.read_text().replace(EXPECTED["made_in"], str(stored)))
    assert main(["run", str(file), "--out", str(stored / "replay"), "device=cpu"]) == 0
    replay = tunestream.load(stored / "replay")
    assert [trial.state for trial in replay.trials] == ["finished"]
    assert missing(before.best.params, replay.best.params) == []
    assert replay.setup["length"] == before.setup["length"] and replay.best.value < replay.base.validation


def test_a_study_of_tune_goes_on_from_inside_its_stream(stored):
    before, released, starts = tunestream.load(stored / "tune"), EXPECTED["tune"], {}
    with logged_warnings() as warnings:
        after = tune_on_a_stream(stored, "4x", lambda trial: starts.setdefault(trial.number, trial.start))
    assert after.segments[: len(before.segments)] == before.segments
    assert starts and starts == {number: before.trials[number].step for number in starts}
    assert (after.best.params, after.best.value) == ({"x": 0.2}, pytest.approx(0.01 + 1 / STEPS))
    tokenizer = AutoTokenizer.from_pretrained(stored / "decoder")
    data = tunestream.stream(stored / "colours.jsonl", tokenizer=tokenizer, epochs=1)
    todays = [int(item["input_ids"].sum()) for item in data]
    assert order_changed(warnings)
    for number, start in starts.items():
        trial = after.trials[number]
        assert trial.records["read"] == released["read"][:start] + todays[start : trial.step]
    assert after.trials[after.best.trial].records["left"] == released["left"]
    state = {}
    after.restore(state=state)
    assert state == {"read": after.trials[after.best.trial].records["read"]}


def stream_of(name):
    tokenizer = AutoTokenizer.from_pretrained(FIXTURES / "decoder")
    return tunestream.stream(STREAMS[name]["sources"], tokenizer=tokenizer, **STREAMS[name]["settings"])


def resumed(name):
    with logged_warnings() as warnings:
        (data := stream_of(name)).load_state_dict(STREAMS[name]["state"])
    assert order_changed(warnings)
    return data


def test_a_stream_goes_on_in_its_epoch_after_as_many_examples_of_each_source(monkeypatch):
    monkeypatch.chdir(FIXTURES)
    rest, whole = (list(data) for data in (resumed("epochs"), stream_of("epochs")))
    assert len(rest) == len(STREAMS["epochs"]["next"])
    # The state lies in the second epoch, after 9 examples of one source and 6 of the other.
    for source, taken in {"colours": 30 + 9, "sums": 20 + 6}.items():
        ours, all_ = (
            [i["input_ids"].tolist() for i in each if i["source"] == source] for each in (rest, whole)
        )
        assert ours == all_[taken:]


def test_a_stream_of_packs_goes_on_with_the_examples_that_it_had_not_packed(monkeypatch):
    monkeypatch.chdir(FIXTURES)
    tokenizer, packs = AutoTokenizer.from_pretrained("decoder"), list(islice(resumed("packed"), 4))
    unpacked = tunestream.stream(STREAMS["packed"]["sources"], tokenizer=tokenizer, max_length=96)
    drawn = [tuple(item["input_ids"].tolist()) for item in islice(unpacked, 150)]
    position = STREAMS["packed"]["state"]["progress"]["position"]
    left = [drawn[index] for index in position["waiting"]] + drawn[position["drawn"] :]
    examples = [
        tuple(part.tolist())
        for pack in packs
        for part in pack["input_ids"].tensor_split((pack["position_ids"] == 0).nonzero()[1:, 0])
    ]
    assert examples[0] == left[0] and Counter(examples) <= Counter(left)
    assert all(90 <= len(pack["input_ids"]) <= 96 for pack in packs)


def test_a_study_may_be_told_its_encoding(stored):
    assert main(["run", str(stored / "finished.yaml"), "data.load.encoding=utf-8", "--budget", "3x"]) == 0
    assert main(["run", str(stored / "finished.yaml"), "data.load.sep=;"]) == 2
