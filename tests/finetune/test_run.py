"""A study from its file to its folder."""

import json
import shutil
from pathlib import Path

import pytest
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from studies import inspected, plain_loss, small_study, write_study
from tiny import colour_rows, save_tiny_model, tiny_tokenizer, write_jsonl
from transformers import AutoModelForCausalLM, AutoTokenizer

import tunestream
from tunestream.cli import main
from tunestream.config.load import load_study
from tunestream.tasks.sft import Supervised


@pytest.fixture(scope="module")
def finished(model_folder, tmp_path_factory):
    study = small_study(model_folder, tmp_path_factory.mktemp("finished"), budget="5x")
    return study, tunestream.run(study, progress=False)


def copy_of(finished, folder):
    shutil.copytree(finished[0]["out"], folder / "out")
    return finished[0] | {"out": str(folder / "out")}


def adapter(out):
    return load_file(Path(out) / "best" / "adapter_model.safetensors")


def test_the_folder_holds_what_the_contract_lists(finished):
    out = Path(finished[0]["out"])
    assert {"result.json", "best", "report.html", "study.db", "checkpoints"} <= {
        p.name for p in out.iterdir()
    }
    assert {"README.md", "study.yaml", "adapter_config.json"} <= {p.name for p in (out / "best").iterdir()}
    stored = json.loads((out / "result.json").read_text())
    assert (stored["format"], stored["metric"], stored["direction"]) == (2, "loss", "minimize")
    assert stored["default"]["trial"] == 0 and stored["trials"][0]["state"] == "finished"
    assert stored["best"]["validation"] < stored["default"]["validation"] < stored["base"]["validation"]
    assert stored["gain"]["low"] <= stored["gain"]["value"] <= stored["gain"]["high"]
    assert stored["gain"]["value"] == pytest.approx(stored["default"]["test"] - stored["best"]["test"])
    assert 0 < stored["train_seconds"] < stored["seconds"] and 0 <= stored["data_wait_share"] < 1


def test_the_budget_is_kept_and_looks_at_more_trials_than_runs(finished):
    result = finished[1]
    assert 6000 < result.tokens <= 10_000
    assert len(result.trials) > 5 and any(trial.state == "paused" for trial in result.trials)


@pytest.mark.parametrize("split", ["validation", "test"])
def test_best_scored_with_plain_transformers_gives_the_loss_in_the_result(finished, tmp_path, capsys, split):
    study, result = finished
    examples = inspected(study, tmp_path, capsys, split)
    for model, expected in (
        (AutoPeftModelForCausalLM.from_pretrained(result.path / "best"), result.best),
        (AutoModelForCausalLM.from_pretrained(result.path / "best"), result.best),
        (AutoModelForCausalLM.from_pretrained(study["model"]), result.base),
    ):
        assert plain_loss(model, examples) == pytest.approx(expected[split], rel=1e-5)


def test_the_winner_is_replayed_from_any_folder(finished, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = finished[1]
    again = tunestream.run(result.path / "best" / "study.yaml", progress=False)
    assert again.path.is_relative_to(tmp_path / "runs") and len(again.trials) == 1
    assert (again.best.params, again.best.validation) == (result.best.params, result.best.validation)


def test_after_ctrl_c_the_same_command_ends_as_an_unbroken_study(finished, tmp_path, monkeypatch, capsys):
    file = write_study(finished[0] | {"out": str(tmp_path / "out")}, tmp_path / "study.yaml")
    loss, updates = Supervised.summed_loss, []

    def interrupt_once(*arguments):
        updates.append(1)
        if len(updates) == 25:
            raise KeyboardInterrupt
        return loss(*arguments)

    monkeypatch.setattr(Supervised, "summed_loss", interrupt_once)
    assert main(["run", file]) == 130
    assert "same command" in capsys.readouterr().err
    assert main(["run", file]) == 0
    resumed = tunestream.load(tmp_path / "out")
    assert [t.curve for t in resumed.trials] == [t.curve for t in finished[1].trials]
    assert all(
        values.equal(adapter(tmp_path / "out")[name]) for name, values in adapter(finished[1].path).items()
    )


def test_a_finished_study_is_left_alone_and_a_larger_budget_extends_it(finished, tmp_path):
    study, before = copy_of(finished, tmp_path), finished[1]
    assert tunestream.run(study, progress=False).tokens == before.tokens
    extended = tunestream.run(study | {"budget": "16k tokens"}, progress=False)
    assert before.tokens < extended.tokens <= 16_000
    assert extended.best.validation <= before.best.validation and extended.gain


def test_a_study_goes_on_with_moved_data_and_refuses_what_differs(finished, tmp_path):
    study = copy_of(finished, tmp_path)
    moved = Path(shutil.copy(study["data"], tmp_path))
    assert tunestream.run(study | {"data": moved}, progress=False).best.test == finished[1].best.test
    write_jsonl(moved, colour_rows(150, seed=1))
    for change, named in (
        ({"data": moved}, "colours"),
        ({"model": save_tiny_model(tmp_path / "other", "qwen2")}, "model"),
        ({"search": {"lora_rank": [2, 4]}}, "lora_rank"),
        ({"train": study["train"] | {"lora_alpha": 8}}, "lora_alpha"),
        ({"metric": "perplexity"}, "metric"),
    ):
        with pytest.raises(tunestream.InputError, match=f"(?s)differs.*{named}"):
            tunestream.run(study | change, progress=False)
    assert tunestream.load(study["out"]).best.test == finished[1].best.test


def test_several_sources_search_their_mixture_unless_they_have_weights(model_folder, tmp_path):
    study = small_study(model_folder, tmp_path)
    notes = write_jsonl(
        tmp_path / "notes.jsonl", [{"text": f"Note {i}: the sky is blue."} for i in range(80)]
    )
    searched = tunestream.run(study | {"data": [study["data"], notes]}, progress=False)
    assert len({trial.params["mixture"]["notes"] for trial in searched.trials}) > 1
    assert sum(searched.best.params["mixture"].values()) == pytest.approx(1)
    weighted = [{"path": study["data"], "weight": 3}, {"path": notes, "weight": 1}]
    fixed = tunestream.run(study | {"data": weighted, "out": tmp_path / "fixed"}, progress=False)
    assert all(trial.params["mixture"] == {"colours": 0.75, "notes": 0.25} for trial in fixed.trials)
    by_source = fixed.trials[0].records["by_source"]
    assert fixed.default.validation == pytest.approx((by_source["colours"] + by_source["notes"]) / 2)


def test_a_model_with_no_chat_template_is_saved_with_the_one_it_was_trained_on(tmp_path, capsys):
    base = save_tiny_model(tmp_path / "base", "gpt_neox")
    (base / "chat_template.jinja").unlink()
    tiny_tokenizer(None).save_pretrained(base)
    study = small_study(base, tmp_path, budget="1x")
    result = tunestream.run(study, progress=False)
    assert len(result.trials) == 1 and result.best.trial == result.default.trial
    row, example = colour_rows(150), inspected(study, tmp_path, capsys, "train")[0]
    chat = [{"role": "user", "content": row[example["row"] - 1]["prompt"]}]
    saved = AutoTokenizer.from_pretrained(result.path / "best")
    assert example["text"].startswith(
        saved.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    )


def test_a_default_that_diverges_leaves_nulls_and_another_winner(model_folder, tmp_path):
    rates = {"learning_rate": {"choices": [1e-3, 1e30], "prior": 1e30}}
    result = tunestream.run(small_study(model_folder, tmp_path, search=rates), progress=False)
    stored = json.loads((result.path / "result.json").read_text())
    assert stored["trials"][0]["state"] == "diverged" and stored["best"]["params"]["learning_rate"] == 1e-3
    assert stored["default"]["validation"] is None and not (stored["gain"] or {}).get("value")


def test_final_length_and_confirm_train_the_winner_and_the_default_again(finished, tmp_path, capsys):
    study, short = copy_of(finished, tmp_path) | {"final_length": "4k tokens", "confirm": 1}, finished[1]
    long = tunestream.run(study, progress=False)
    assert long.tokens == short.tokens and 15_000 < long.repeat_tokens <= 16_000
    assert long.best.params == short.best.params and long.final["best"] == short.best.validation
    assert long.best.test < short.best.test and long.default.test < short.default.test
    assert long.gain.value == pytest.approx(long.default.test - long.best.test) and long.confirm
    model = AutoModelForCausalLM.from_pretrained(long.path / "best")
    assert plain_loss(model, inspected(study, tmp_path, capsys, "test")) == pytest.approx(
        long.best.test, rel=1e-5
    )
    replay = load_study(long.path / "best" / "study.yaml").train
    assert (replay.schedule_length or replay.length).tokens(long.setup.epoch_tokens) == 4000


def test_a_dry_run_prints_time_memory_and_disk_and_writes_nothing(model_folder, tmp_path, capsys):
    assert (
        main(["run", write_study(small_study(model_folder, tmp_path), tmp_path / "s.yaml"), "--dry-run"]) == 0
    )
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == ["Time", "Memory", "Disk"]
    assert not (tmp_path / "out").exists()


def test_a_winner_with_an_idle_source_and_an_inactive_parameter_is_replayed(
    model_folder, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    search = {"batch_size": {"choices": [1, 4], "when": {"lora_rank": 4}}}
    study = small_study(model_folder, tmp_path, budget="1x", search=search)
    data = [study["data"], {"path": study["data"], "name": "idle", "weight": 0}]
    result = tunestream.run(study | {"data": data}, progress=False)
    assert "batch_size" not in result.best.params
    assert tunestream.run(result.path / "best" / "study.yaml", progress=False).best.test == result.best.test


def test_failing_sample_answers_do_not_cost_the_model(model_folder, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("tunestream.tasks.language.generation.continuations", lambda *_: 1 / 0)
    result = tunestream.run(small_study(model_folder, tmp_path, budget="1x"), progress=False)
    assert result.samples == [] and adapter(result.path) and "lacks sample answers" in caplog.text


def test_a_failed_default_is_not_trained_again_and_costs_no_verdict(model_folder, tmp_path, monkeypatch):
    loss = Supervised.summed_loss

    def fail_at_the_default_rank(task, examples, hparams):
        if hparams.lora_rank == 64:
            raise RuntimeError("This rank doesn't work.")
        return loss(task, examples, hparams)

    monkeypatch.setattr(Supervised, "summed_loss", fail_at_the_default_rank)
    study = small_study(
        model_folder, tmp_path, confirm=1, final_length="1k tokens", search={"lora_rank": [4, 64]}
    )
    result = tunestream.run(study | {"try": {"lora_rank": 4}}, progress=False)
    assert result.trials[0].state == "failed" and result.gain is None and adapter(result.path)


def test_a_study_is_not_finished_until_it_has_its_verdict(model_folder, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    study = small_study(model_folder, tmp_path, budget="1x")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("tunestream.finetune.conclusion.export_best", interrupt)
        tunestream.run(study, progress=False)
    assert tunestream.load(study["out"]).status == "interrupted"
    assert tunestream.run(study, progress=False).status == "finished"
