"""`tunestream eval`, checked against the study's own scores and against plain transformers."""

import json
import math
import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import sacrebleu
import torch
from peft import AutoPeftModelForCausalLM
from report_studies import tuned
from safetensors.torch import load_file
from studies import inspected
from tiny import colour_rows, write_jsonl
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

import tunestream

RELEASED = Path(__file__).parents[1] / "released" / "0.1.0"


def lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def prompt_ids(tokenizer, row):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": f"Say: {row['asked']}"}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]


@torch.no_grad()
def loss_of(model, tokenizer, rows):
    total = count = 0
    for row in rows:
        prompt, answer = prompt_ids(tokenizer, row), tokenizer(row["said"] + tokenizer.eos_token)["input_ids"]
        ids, labels = torch.tensor([prompt + answer]), torch.tensor([[-100] * len(prompt) + answer])
        total, count = total + model(ids, labels=labels).loss.item() * len(answer), count + len(answer)
    return total / count


def test_new_data_is_read_as_the_study_read_its_own(weak, project, model_folder, tokenizer, command):
    found, err = command("eval", weak.path / "best", "--data", project / "new.jsonl", "--json")
    rows, best = lines(project / "new.jsonl"), AutoPeftModelForCausalLM.from_pretrained(weak.path / "best")
    base = AutoModelForCausalLM.from_pretrained(model_folder)
    assert found["metrics"] == {"loss": pytest.approx(loss_of(best, tokenizer, rows), rel=1e-5)}
    assert found["base"] == {"loss": pytest.approx(loss_of(base, tokenizer, rows), rel=1e-5)}
    gain = found["gain"]["loss"]
    assert 0 < gain["low"] < gain["value"] == found["base"]["loss"] - found["metrics"]["loss"]
    assert (found["examples"], found["trained_examples"]) == (20, 0) and "warning" not in err


def test_predictions_have_each_row_with_the_models_own_answer(good, project, tmp_path, command):
    rows = lines(project / "new.jsonl")
    rows += [rows[0] | {"said": "It is not."}]
    data, file = (
        write_jsonl(tmp_path / "a.jsonl", [{"asked": "", "said": ""}, *rows]),
        tmp_path / "x" / "p.jsonl",
    )
    (tmp_path / "mine.py").write_text("def size(answer, reference):\n    return len(answer)\n")
    metrics = [
        "chrF",
        "exact_match",
        "valid_json",
        "perplexity",
        "token_accuracy",
        f"{tmp_path}/mine.py:size",
    ]
    flags = [word for name in metrics for word in ("--metric", name)]
    found, err = command("eval", good.path, "--data", data, *flags, "--predictions", file, "--json")
    said = lines(file)
    assert [(line["row"], line["reference"]) for line in said] == [
        (n, r["said"]) for n, r in enumerate(rows, 2)
    ]
    assert "a.jsonl:1" in err and all(
        row["asked"] in line["prompt"] for row, line in zip(rows, said, strict=True)
    )
    model, tokenizer = (
        kind.from_pretrained(good.path / "best") for kind in (AutoModelForCausalLM, AutoTokenizer)
    )
    for row, line in list(zip(rows, said, strict=True))[-3:]:
        ids = prompt_ids(tokenizer, row)
        written = model.generate(torch.tensor([ids]), max_new_tokens=9)[0, len(ids) :]
        assert line["answer"] == tokenizer.decode(written, skip_special_tokens=True) != line["base_answer"]
        references = [other["said"] for other in rows if other["asked"] == row["asked"]]
        assert line["score"] == sacrebleu.sentence_chrf(line["answer"], references).score
    answers, references = ([line[key] for line in said] for key in ("answer", "reference"))
    # The last row gives the first one's prompt a second reference.
    streams = [references[:20], [references[20], *[None] * 19]]
    assert (
        found["metrics"]["chrf"] == sacrebleu.corpus_chrf(answers[:20], streams).score > found["base"]["chrf"]
    )
    assert found["metrics"]["exact_match"] == sum(map(str.__eq__, answers[:20], references)) / 20
    assert found["metrics"]["size"] == sum(map(len, answers)) / 21 and found["metrics"]["valid_json"] == 0


def test_what_does_not_fit_is_left_out_and_said(weak, project, tmp_path, command):
    def loss(rows, *flags):
        data = write_jsonl(tmp_path / "other.jsonl", rows)
        found, err = command("eval", weak.path, "--data", data, *flags, "--json")
        return found["metrics"]["loss"], err

    rows = lines(project / "new.jsonl")
    expected = loss(rows)[0]
    found, err = loss([{"asked": row["asked"], "answer": row["said"]} for row in rows])
    assert found == expected and "without the completion" in err
    found, err = loss([{"prompt": f"Say: {row['asked']}", "completion": row["said"]} for row in rows])
    assert found == expected and "without the completion and prompt" in err
    odd = [{"x": row["asked"], "y": row["said"], "z": 1} for row in rows]
    assert loss(odd, "--prompt", "Say: {x}", "data.completion={y}")[0] == expected
    err = command("eval", weak.path, "--data", tmp_path / "other.jsonl", status=2)[1]
    assert '--prompt "{x}"' in err.replace("'", '"') and "Say: {asked}" in err


def test_training_rows_are_left_out_and_each_source_has_a_line(weak, project, command, monkeypatch):
    monkeypatch.setattr("tunestream.inference.scoring.SECONDS_BETWEEN_LOGS", 0)
    out, err = command("eval", weak.path, "--data", project / "train.jsonl", project / "new.jsonl")
    assert "loss: 100% after" in err
    assert "120 of the 170 examples" in err and "50 examples of train and new" in out
    assert [line.split()[0] for line in out.strip().splitlines()[:4]] == ["base", "loss", "train", "new"]


def test_rows_that_were_trained_on_are_scored_only_when_asked(weak, project, tmp_path, command, capsys):
    rows = lines(project / "train.jsonl")
    seen = [rows[example["row"] - 1] for example in inspected(weak.study, tmp_path, capsys, "train")[:5]]
    old = write_jsonl(tmp_path / "old.jsonl", seen)
    mixed = write_jsonl(tmp_path / "mixed.jsonl", seen + lines(project / "new.jsonl"))
    found, new = (
        command("eval", weak.path, "--data", f, "--json")[0] for f in (mixed, project / "new.jsonl")
    )
    assert found["metrics"] == new["metrics"] and (found["examples"], found["trained_examples"]) == (20, 5)
    for arguments in (["eval", weak.path], ["compare", weak.path, weak.path]):
        assert "--keep-trained" in command(*arguments, "--data", old, status=2)[1]
        assert command(*arguments, "--data", old, "--keep-trained", "--json")[0]["examples"] == 5
        assert command(*arguments, "--data", mixed, "--json")[0]["examples"] == 20


@pytest.mark.parametrize("column", ["asked", "prompt", "question"])
def test_rows_without_an_answer_are_not_scored(column, weak, project, tmp_path, command):
    data = write_jsonl(tmp_path / "a.jsonl", [{column: row["asked"]} for row in lines(project / "new.jsonl")])
    for arguments in (["eval", weak.path], ["compare", weak.path, weak.path]):
        assert re.search(
            "no (completion column|column with answers)", command(*arguments, "--data", data, status=2)[1]
        )
        as_text = [*arguments, "--data", data, "--text", f"{{{column}}}"]
        assert "is read as plain text" in command(*as_text, "--metric", "chrf", status=2)[1]
    assert command(*as_text, "--json")[0]["examples"] == 20


def test_only_code_that_ones_own_study_ran_is_run_unasked(trained, project, tmp_path, command, monkeypatch):
    code = "def same(row):\n    return row\n\ndef size(answer, reference):\n    return len(answer)\n"
    marking = f"open({str(tmp_path / 'ran')!r}, 'w').close()\n{code}"
    for file in ("lib/installed_hook.py", "mine.py"):
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).write_text(code)
    monkeypatch.syspath_prepend(tmp_path / "lib")
    reading = {"prompt": "{asked}", "completion": "{said}", "transform": "installed_hook:same"}
    study = trained("hooked", reading=reading, metric=f"{tmp_path}/mine.py:size").path
    data = ["--data", project / "new.jsonl"]
    assert "size" in command("eval", study, *data, "--json")[0]["metrics"]

    def is_refused():
        commands = (["eval", study, *data], ["compare", study, study])
        return all("--trust-remote-code" in command(*each, status=2)[1] for each in commands)

    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("XDG_CACHE_HOME", str(tmp_path / "another user"))
        assert is_refused()
    with monkeypatch.context() as elsewhere:
        (tmp_path / "installed_hook.py").write_text(marking)
        elsewhere.chdir(tmp_path)
        assert is_refused()
    (tmp_path / "mine.py").write_text(marking)
    assert is_refused()
    command("export", study, "--trial", 0, "--merge")
    assert not (tmp_path / "ran").exists()
    command("eval", study, *data, "--trust-remote-code")
    assert (tmp_path / "ran").exists()


def test_trained_rows_are_known_without_the_training_data(trained, project, tmp_path, command):
    file = shutil.copy(project / "train.jsonl", project / "edited.jsonl")
    study, old = trained("edited", file.name).path, ["--data", project / "train.jsonl", "--json"]
    file.write_text((project / "new.jsonl").read_text())
    assert command("eval", study, *old)[0]["trained_examples"] == 120
    assert command("eval", study, "--data", file, "--json")[0]["trained_examples"] == 0
    (study / "trained-groups.bin").unlink()
    assert "edited has changed since.\nIf" in command("eval", study, *old, status=2)[1]
    assert "can't be told" in command("eval", study, *old, "--keep-trained")[1]
    shutil.copy(project / "train.jsonl", file)
    assert command("eval", study, *old)[0]["trained_examples"] == 120


def test_of_a_source_without_an_end_the_rows_that_were_read_are_known(model_folder, tmp_path, command):
    (module := tmp_path / "endless.py").write_text(
        "import itertools\ndef rows():\n"
        "    return ({'prompt': f'Count {n}', 'completion': 'Yes.'} for n in itertools.count())\n"
    )
    study = {"model": str(model_folder), "data": {"generator": f"{module}:rows"}, "budget": "1x"}
    study |= {"train": {"length": "300 tokens"}, "out": str(tmp_path / "out")}
    result = tunestream.run(study, progress=False)
    recorded = (result.path / "trained-groups.bin").stat().st_size // 8
    rows = [{"prompt": f"Count {n}", "completion": "Yes."} for n in range(10**9, 10**9 + 5)]
    found, err = command("eval", result.path, "--data", write_jsonl(tmp_path / "late.jsonl", rows), "--json")
    assert 5 < recorded < 30 and (found["examples"], found["trained_examples"]) == (5, 0)
    assert "warning" not in err


def test_an_ancestors_rows_count_though_its_code_is_not_trusted(trained, project, tmp_path, command):
    (code := tmp_path / "hook.py").write_text("def same(row):\n    return row\n")
    reading = {"prompt": "{asked}", "completion": "{said}"}
    first = trained("ancestor", reading=reading | {"transform": f"{code}:same"}).path
    second = trained("descendant", "new.jsonl", reading, model=str(first / "best")).path
    code.write_text("raise SystemExit\n")
    arguments = ["eval", second, "--data", project / "train.jsonl", "--json"]
    assert command(*arguments)[0]["trained_examples"] == 120
    (first / "trained-groups.bin").unlink()
    assert "ancestor would run" in command(*arguments, status=2)[1]


def test_progress_moves_within_a_batch_of_answers(good, project, tmp_path, command, monkeypatch):
    monkeypatch.setattr("tunestream.inference.scoring.SECONDS_BETWEEN_LOGS", 0)
    err = command("eval", good.path, "--data", project / "new.jsonl", "--predictions", tmp_path / "p.jsonl")[
        1
    ]
    shares = [int(share) for share in re.findall(r"answers: (\d+)%", err)]
    assert shares == sorted(shares) and len(set(shares)) > 3 and shares[-1] == 100


def test_a_classifier_is_scored_beside_the_majority_class(classifier, project, tmp_path, command):
    data, file = project / "labels-new.jsonl", tmp_path / "p.jsonl"
    found, _ = command("eval", classifier.path, "--data", data, "--predictions", file, "--json")
    rows, labels = lines(data), [row["label"] for row in lines(data)]
    expected = pipeline("text-classification", str(classifier.path / "best"))([row["text"] for row in rows])
    assert [(p["prompt"], p["reference"], p["answer"], p["confidence"]) for p in lines(file)] == [
        (row["text"], row["label"], said["label"], pytest.approx(said["score"], abs=1e-3))
        for row, said in zip(rows, expected, strict=True)
    ]
    assert found["metrics"]["accuracy"] == sum(p["answer"] == p["reference"] for p in lines(file)) / 20
    shares = dict(zip(classifier.setup.labels, map(math.exp, classifier.guess), strict=True))
    assert found["base"]["accuracy"] == labels.count(max(shares, key=shares.get)) / 20
    same = write_jsonl(tmp_path / "same.jsonl", [row for row in rows if row["label"] == labels[0]])
    # The guess is made from the training data, so it doesn't know that these are all of one class.
    alike = command("eval", classifier.path, "--data", same, "--json")[0]["base"]
    assert (
        alike["loss"] == pytest.approx(-math.log(shares[labels[0]]))
        and alike["loss"] > 1
        and "macro_f1" in alike
    )
    data = write_jsonl(tmp_path / "typo.jsonl", [*rows, {"text": "The sky?", "label": "bleu"}])
    assert 'Did you mean "blue"' in command("eval", classifier.path, "--data", data, status=2)[1]


def test_preferences_are_measured_against_the_base_model(dpo, project, tmp_path, command):
    file = tmp_path / "p.jsonl"
    found, _ = command(
        "eval", dpo.path, "--data", project / "pairs-new.jsonl", "--predictions", file, "--json"
    )
    assert {(line["rejected"], line["score"]) for line in lines(file)} == {("No.", 1)}
    assert (found["base"]["preference_accuracy"], found["metrics"]["preference_accuracy"]) == (0.5, 1)
    swapped = ["--chosen", "{rejected}", "--rejected", "{chosen}", "--json"]
    assert (
        command("eval", dpo.path, "--data", project / "pairs-new.jsonl", *swapped)[0]["metrics"][
            "preference_accuracy"
        ]
        == 0
    )
    single = write_jsonl(tmp_path / "single.jsonl", colour_rows(20, seed=1))
    assert command("eval", dpo.path, "--data", single, "--json")[0]["metrics"] == {
        "loss": pytest.approx(found["metrics"]["loss"])
    }
    command("eval", dpo.path, "--data", single, "--metric", "preference_accuracy", status=2)


def test_mistakes_are_refused_with_the_fix(weak, project, tmp_path, command):
    tuned(tmp_path / "own")
    data, before = ["--data", project / "new.jsonl"], (project / "new.jsonl").read_text()
    unfinished = shutil.copytree(weak.path, tmp_path / "unfinished", ignore=shutil.ignore_patterns("best"))
    for arguments, words in [
        ([weak.path], "--data test.jsonl"),
        ([weak.path, "new.jsonl"], "--data new.jsonl"),
        ([weak.path, "--data", project / "nwe.jsonl"], "new.jsonl"),
        ([weak.path, *data, "budget=2x"], "data.load.split"),
        ([weak.path, *data, "--metric", "blue"], 'Did you mean "bleu"'),
        ([weak.path, *data, "--predictions", project / "new.jsonl"], "part of the data"),
        ([weak.path, *data, "--predictions", project / "train.jsonl"], "part of the data"),
        ([weak.path, *data, "--predictions", weak.path / "study.db"], "predictions.jsonl"),
        ([tmp_path / "own", *data], "tune()"),
        ([unfinished, *data], "Run the same command"),
    ]:
        assert words in command("eval", *arguments, status=2)[1]
    assert (project / "new.jsonl").read_text() == before


def test_a_study_of_the_release_is_scored_compared_and_exported_as_it_was_stored(tmp_path, command):
    copy, made_in = tmp_path / "copy", json.loads((RELEASED / "expected.json").read_text())["made_in"]
    folder = shutil.copytree(RELEASED, copy) / "finished"
    assert "has moved" in command("eval", folder, "--data", copy / "few.jsonl", status=2)[1]
    config = folder / "best" / "adapter_config.json"
    config.write_text(config.read_text().replace(made_in, str(copy)))
    with closing(sqlite3.connect(folder / "study.db")) as database, database:
        database.execute("UPDATE facts SET value = replace(value, ?, ?)", (made_in, str(copy)))
    stored = tunestream.load(folder)
    assert command("eval", folder, "--data", copy / "few.jsonl", "--json")[0]["examples"] == 3
    found, _ = command("compare", folder, folder, "--json")
    assert found["a"]["value"] == pytest.approx(stored.best.test, rel=2e-5) and found["gain"]["value"] == 0
    command("export", folder, "--trial", stored.best.trial)
    exported, best = (load_file(folder / name / "adapter_model.safetensors") for name in ("trial-0", "best"))
    torch.testing.assert_close(exported, best, rtol=0, atol=0)


def test_an_adapter_trained_further_is_scored_beside_the_one_it_began_from(weak, trained, project, command):
    further = trained("further", "new.jsonl", model=str(weak.path / "best"))
    found, before = (
        command("eval", r.path, "--data", project / "train.jsonl", "--json")[0] for r in (further, weak)
    )
    assert found["base"] == before["metrics"] != found["metrics"] and found["trained_examples"] == 120
    to = Path(command("export", further.path, "--trial", 0)[0].strip())
    facts = json.loads((to / "trial.json").read_text())
    assert (facts["model"], facts["adapter"]) == (Path(weak.setup.model).name, "weak/best")
    exported, best = (
        load_file(folder / "adapter_model.safetensors") for folder in (to, further.path / "best")
    )
    torch.testing.assert_close(exported, best, rtol=0, atol=0)
