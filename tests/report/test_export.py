"""What leaves a study: the model, its card, and the trials for Optuna."""

import json
import re
import shutil
from wsgiref.util import setup_testing_defaults

import optuna
import pytest
import torch
from huggingface_hub import ModelCard
from peft import PeftModel, get_peft_model_state_dict
from report_studies import TEST_ROWS, fine_tuned, learning_curve, scripted, tuned
from safetensors.torch import load_file
from tiny import CHATML, COLOURS, colour_rows, write_jsonl
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import tunestream
from tunestream.cli import main
from tunestream.export.card import public_name


def export(folder, *arguments):
    return main(["export", str(folder), *map(str, arguments)])


def loaded_by_its_card(folder, monkeypatch):
    monkeypatch.chdir(folder)
    names = {}
    exec(re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1], names)
    return names["model"].eval(), names["tokenizer"]


@torch.no_grad()
def loss_on_the_test_rows(model, tokenizer):
    total, count = 0.0, 0
    for row in TEST_ROWS:
        question = [{"role": "user", "content": row["prompt"]}]
        prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
        answer = tokenizer(row["completion"] + tokenizer.eos_token)["input_ids"]
        ids, labels = torch.tensor([prompt + answer]), torch.tensor([[-100] * len(prompt) + answer])
        total, count = total + model(ids, labels=labels).loss.item() * len(answer), count + len(answer)
    return total / count


@pytest.mark.parametrize("method", ["lora", "qlora", "full"])
def test_a_merged_model_stands_alone_and_scores_as_the_study_says(
    tmp_path, model_folder, method, monkeypatch
):
    base = shutil.copytree(model_folder, tmp_path / "base")
    test = str(write_jsonl(tmp_path / "test.jsonl", TEST_ROWS))
    result = fine_tuned(tmp_path, base, test=test, train={"method": method, "learning_rate": 5e-3})
    assert result.base.test - result.best.test > 0.01
    expected = pytest.approx(result.best.test, abs=1e-4)
    # On some CPUs bitsandbytes would score in bfloat16, and can't do so with layers this narrow.
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False)
    assert loss_on_the_test_rows(*loaded_by_its_card(result.path / "best", monkeypatch)) == expected
    assert export(result.path, "--merge") == 0
    shutil.rmtree(base)
    merged = result.path / "merged"
    assert loss_on_the_test_rows(*loaded_by_its_card(merged, monkeypatch)) == expected
    assert not list(merged.glob("adapter*")) and "quantization" not in (merged / "config.json").read_text()
    assert export(result.path, "--merge") == (0 if method == "full" else 2)


def weights_of(model):
    return torch.cat([w.detach().flatten() for name, w in model.named_parameters() if "proj" in name])


@pytest.mark.parametrize("train", [{}, {"lora_variant": "dora"}, {"method": "qlora"}, {"method": "full"}])
def test_a_model_trained_in_16_bits_is_handed_over_with_its_update(
    train, tmp_path, model_folder, monkeypatch
):
    train = train | {"dtype": "bfloat16", "learning_rate": 1e-5, "keep": "last", "length": "500 tokens"}
    result = fine_tuned(tmp_path, model_folder, train=train, budget="1x")
    assert export(result.path, "--merge") == 0
    merged = weights_of(loaded_by_its_card(result.path / "merged", monkeypatch)[0])
    rounded = merged.bfloat16().float()
    assert merged.dtype == torch.float32 and (merged != rounded).float().mean() > 0.9
    if "method" not in train:
        base = AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.bfloat16).float()
        before = weights_of(base)
        wanted = weights_of(PeftModel.from_pretrained(base, result.path / "best").merge_and_unload())
        assert (merged - wanted).norm() < 0.01 * (wanted - before).norm()


def test_a_classifier_trained_in_16_bits_keeps_its_update(tmp_path, model_folder):
    rows = [{"text": row["prompt"], "label": row["completion"][6:-1]} for row in colour_rows(80)]
    data = str(write_jsonl(tmp_path / "labels.jsonl", rows))
    train = {"dtype": "bfloat16", "learning_rate": 1e-5, "keep": "last"}
    result = fine_tuned(tmp_path, model_folder, data=data, task="classify", train=train, budget="1x")
    before = weights_of(AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.bfloat16))
    after = weights_of(AutoModelForSequenceClassification.from_pretrained(result.path / "best"))
    assert (after != before).float().mean() > 0.9


def test_an_export_and_the_report_name_none_of_the_users_folders(tmp_path, model_folder, monkeypatch):
    home = tmp_path / "secret client"
    base = shutil.copytree(model_folder, home / "base")
    (home / "own.py").write_text("def same(row):\n    return row\n")
    (home / "chat.jinja").write_text(CHATML)
    data = {"path": str(write_jsonl(home / "a.jsonl", colour_rows(40))), "transform": f"{home}/own.py:same"}
    keys = {"data": data | {"system": "/no/think"}, "chat_template": str(home / "chat.jinja"), "budget": "1x"}
    result = fine_tuned(home, base, **keys)
    for name, flags in {"adapter": [], "merged": ["--merge"], "trial": ["--trial", 0]}.items():
        assert export(result.path, "--to", tmp_path / "out" / name, *flags) == 0
    files = [*tmp_path.glob("out/*/*"), result.path / "report.html", result.path / "best" / "README.md"]
    assert [file for file in files if b"secret client" in file.read_bytes()] == []
    adapter = tmp_path / "out" / "adapter"
    for name in ("base", "own.py", "chat.jinja", "a.jsonl"):
        (home / name).rename(adapter / name)
    trained = load_file(adapter / "adapter_model.safetensors")
    assert len(get_peft_model_state_dict(loaded_by_its_card(adapter, monkeypatch)[0])) == len(trained)
    assert main(["run", "study.yaml", "--out", str(tmp_path / "again")]) == 0
    torch.testing.assert_close(load_file(tmp_path / "again/best/adapter_model.safetensors"), trained)


def test_a_classifiers_card_loads_it(tmp_path, model_folder, monkeypatch):
    rows = [{"text": row["prompt"], "label": row["completion"][6:-1]} for row in colour_rows(80)]
    data = str(write_jsonl(tmp_path / "labels.jsonl", rows))
    result = fine_tuned(tmp_path, model_folder, data=data, task="classify")
    assert export(result.path, "--merge", "--to", tmp_path / "shipped") == 0
    model, _ = loaded_by_its_card(tmp_path / "shipped", monkeypatch)
    assert set(model.config.id2label.values()) == set(COLOURS.values())


def test_an_export_replaces_only_an_earlier_export(study, tmp_path, capsys):
    assert export(study.path, "--to", tmp_path / "model") == 0
    assert {f.name for f in (tmp_path / "model").iterdir()} == {
        f.name for f in (study.path / "best").iterdir()
    }
    (tmp_path / "model" / "notes.txt").write_text("mine")
    assert export(study.path, "--merge", "--to", tmp_path / "model") == 0
    names = {file.name for file in (tmp_path / "model").iterdir()}
    assert {"notes.txt", "model.safetensors"} <= names and "adapter_config.json" not in names
    before = sorted(tmp_path.rglob("*")), sorted(study.path.rglob("*"))
    for taken in (tmp_path, tmp_path / "model" / "notes.txt", study.path, study.path / "best"):
        assert export(study.path, "--merge", "--to", taken) == 2
        assert "--to" in capsys.readouterr().err
    assert (sorted(tmp_path.rglob("*")), sorted(study.path.rglob("*"))) == before


def test_what_cannot_be_exported_is_refused_with_the_fix(tmp_path, capsys):
    tuned(tmp_path / "own")
    scripted([{10: 2.0}], out=tmp_path / "unfinished", metric="loss")
    for arguments, words in [
        ([tmp_path / "own"], "--merge"),
        ([tmp_path / "own", "--merge"], "restore("),
        ([tmp_path / "unfinished", "--merge"], "Run the same command"),
        ([tmp_path / "own", "--optuna", f"sqlite:///{tmp_path}/no/folder.db"], "a folder that exists"),
        ([tmp_path / "own", "--optuna", "nonsense://me:secret@/db"], "sqlite:///"),
        ([tmp_path / "own", "--optuna", tmp_path / "own" / "study.db"], "tunestream's own"),
    ]:
        assert export(*arguments) == 2
        error = capsys.readouterr().err
        assert words in error and "secret" not in error


def test_the_card_gives_data_recipe_scores_and_versions_and_no_folder(study, model_folder):
    card = ModelCard.load(study.path / "best" / "README.md")
    assert card.data.library_name == "peft" and card.data.base_model is None
    assert (
        f"| test loss | {study.base.test:.3f} | {study.default.test:.3f} | {study.best.test:.3f} |"
        in card.text
    )
    for words in (
        "colours.jsonl",
        "\\<i\\>sums\\</i\\>",
        "| lora_alpha |",
        f"{study.best.epochs:.3g} epochs",
        f"| torch | {study.versions.torch} |",
    ):
        assert words in card.text
    assert str(study.path.parent) not in card.content and str(model_folder) not in card.content


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("openai/gsm8k", "openai/gsm8k"),
        ("/home/me/data/*.jsonl", "*.jsonl"),
        ("C:\\Users\\me\\a.csv", "a.csv"),
        ("zip://a.csv::file:///home/me/all.zip", "zip://a.csv::all.zip"),
        ("https://me:secret@example.org/a.csv?token=secret", "https://example.org/a.csv"),
        ("https://files.example/s/k3y/rows.csv?dl=1", "https://files.example/.../rows.csv"),
    ],
)
def test_a_published_name_holds_no_secret(path, name):
    assert public_name(path) == name


def dashboard(storage, path):
    """Ask optuna-dashboard's own web application, as its page does."""
    import optuna_dashboard

    request, statuses = {"PATH_INFO": path}, []
    setup_testing_defaults(request)
    body = optuna_dashboard.wsgi(storage)(request, lambda status, *_: statuses.append(status))
    assert statuses == ["200 OK"]
    return json.loads(b"".join(body))


def test_optuna_and_its_dashboard_open_the_export(tmp_path):
    def objective(trial):
        assert trial.number != 3
        return -learning_curve(trial) + trial.params["mix"]["a"]

    space = {
        "lr": {"low": 1e-5, "high": 1e-1, "log": True},
        "width": [32, 64, 128],
        "shape": [(1, 2), None, print],
        "depth": {"low": 1, "high": 8, "when": {"width": 32}},
        "mix": {"mixture": ["a", "b"]},
    }
    result = tuned(tmp_path / "mine", objective, space, direction="maximize", try_first={"lr": 0.09})
    url = f"sqlite:///{tmp_path}/optuna.db"
    assert export(result.path, "--optuna", url) == 0
    study = optuna.load_study(study_name="mine", storage=url)
    assert (study.best_trial.number, study.best_value) == (result.best.trial, result.best.value)
    assert study.best_params["mix.a"] == result.best.params["mix"]["a"]
    states = {"finished": "COMPLETE", "paused": "PRUNED", "diverged": "FAIL", "failed": "FAIL"}
    assert {trial.state for trial in result.trials} == set(states)
    for ours, theirs in zip(result.trials, study.trials, strict=True):
        assert (theirs.state.name, theirs.params["lr"]) == (states[ours.state], ours.params["lr"])
        assert theirs.intermediate_values == {step: value for step, value in ours.curve if value is not None}
    [summary] = dashboard(url, "/api/studies")["study_summaries"]
    detail = dashboard(url, f"/api/studies/{summary['study_id']}")
    assert len(detail["trials"]) == len(result.trials) and detail["has_intermediate_values"]
    assert [trial["number"] for trial in detail["best_trials"]] == [result.best.trial]


def test_a_second_export_to_optuna_replaces_the_first_and_nothing_else(tmp_path, capsys):
    url = f"sqlite:///{tmp_path}/optuna.db"
    for budget in ("2x", "3x"):
        result = tuned(tmp_path / "mine", budget=budget)
        assert export(result.path, "--optuna", tmp_path / "optuna.db") == 0
    study = optuna.load_study(study_name="mine", storage=url)
    assert len(study.trials) == len(tunestream.load(result.path).trials)
    study.add_trial(optuna.create_trial(value=0.0))
    assert export(result.path, "--optuna", url) == 2 and "--name" in capsys.readouterr().err
    assert export(result.path, "--optuna", url, "--name", "again") == 0
    assert len(study.trials) == len(result.trials) + 1
