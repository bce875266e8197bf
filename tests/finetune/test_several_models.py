"""`model: [A, B]`: whole studies of tiny models with different tokenizers."""

import json
import math
import pickle
import shutil
import weakref
from pathlib import Path

import jsonschema
import optuna
import pytest
import torch
from peft import AutoPeftModelForCausalLM
from studies import inspected, plain_loss, small_study, write_study
from tiny import colour_rows, save_tiny_model, write_jsonl
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

import tunestream
from tunestream.cli import main
from tunestream.config.load import load_study
from tunestream.config.models import each_model
from tunestream.finetune import candidates, search
from tunestream.finetune.objective import FineTuning
from tunestream.report import summary
from tunestream.report.html.page import describe
from tunestream.store.result import models_of
from tunestream.train.base_model import BaseModel
from tunestream.tuning.driver import drive
from tunestream.verdict import tables


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """ "bytes" has a token for each byte and no chat template. "taught" has seen rows like the study's."""
    root = tmp_path_factory.mktemp("models")
    alphabet = ["<s>", "<unused>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    save_tiny_model(root / "bytes", "gpt2", hidden_size=16)
    (root / "bytes/chat_template.jinja").unlink()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(root / "bytes")
    taught = save_tiny_model(root / "taught")
    model, tokenizer = AutoModelForCausalLM.from_pretrained(taught), AutoTokenizer.from_pretrained(taught)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for row in colour_rows(30, seed=5):
        chat = [
            {"role": "user", "content": row["prompt"]},
            {"role": "assistant", "content": row["completion"]},
        ]
        ids = tokenizer.apply_chat_template(chat, return_tensors="pt")["input_ids"]
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(taught)
    return [str(root / "bytes"), str(taught)]


def study_of(folders, folder, **keys):
    folder.mkdir(exist_ok=True)
    data = str(write_jsonl(folder / "colours.jsonl", colour_rows(40)))
    return {
        "model": folders,
        "data": data,
        "budget": "4x",
        "out": str(folder / "out"),
        "device": "cpu",
    } | keys


def run(study):
    return tunestream.run(study, progress=False)


@pytest.fixture
def loads(monkeypatch):
    """For each model that is loaded: its folder's name, and how many were still in memory."""
    found, alive, load = [], weakref.WeakSet(), BaseModel.__init__

    def counted(base, study, *arguments, **options):
        found.append((Path(study.model).name, len(alive)))
        load(base, study, *arguments, **options)
        alive.add(base.model)

    monkeypatch.setattr(BaseModel, "__init__", counted)
    return found


@pytest.fixture(scope="module")
def done(folders, tmp_path_factory):
    study = study_of(folders, tmp_path_factory.mktemp("several"))
    return study, run(study)


@pytest.fixture
def copied(done, tmp_path):
    return done[0] | {"out": str(shutil.copytree(done[0]["out"], tmp_path / "out"))}


def outline(result):
    return [(s.trial, s.stop, s.value) for s in result.segments], [trial.params for trial in result.trials]


def test_the_better_model_wins_and_is_named_as_in_a_study_of_one(done, folders, tmp_path):
    result = done[1]
    assert (result.default.params["model"], result.best.params["model"]) == ("bytes", "taught")
    assert result.get("training_gain") is None and "the model and settings" in tables.gains(result)[-1][0]
    config = json.loads((result.path / "best/adapter_config.json").read_text())
    replay = load_study(result.path / "best/study.yaml")
    assert result.setup.model == result.study.model == config["base_model_name_or_path"] == folders[1]
    assert (replay.model, replay.other_models) == (folders[1], [])
    assert folders[1] not in (result.path / "best/README.md").read_text()
    assert main(["run", str(result.path / "best/study.yaml"), "--out", str(tmp_path / "again")]) == 0
    again = tunestream.load(tmp_path / "again")
    assert (again.base.test, again.best.test) == pytest.approx((result.base.test, result.best.test), rel=1e-6)
    assert result.gain.value == pytest.approx(result.default.test - result.best.test)


def test_each_model_has_its_own_tokens_and_defaults_on_the_same_rows(done, folders, tmp_path, capsys):
    study, result = done
    examples = inspected(study, tmp_path, capsys, "test")
    by_model = {name: [e for e in examples if e["model"] == name] for name in ("bytes", "taught")}
    assert [e["row"] for e in by_model["bytes"]] == [e["row"] for e in by_model["taught"]]
    rows, own = colour_rows(40), by_model["taught"]
    nats = plain_loss(AutoPeftModelForCausalLM.from_pretrained(result.path / "best"), own)
    nats *= sum(label != -100 for example in own for label in example["labels"])
    size = sum(len(rows[example["row"] - 1]["completion"]) for example in own)
    assert result.metric == "bits_per_byte" and result.best.test == pytest.approx(nats / math.log(2) / size)
    alone = run(
        study | {"model": folders[0], "metric": "bits_per_byte", "budget": "1x", "out": tmp_path / "one"}
    )
    assert result.default.params == {"model": "bytes"} | alone.default.params
    assert result.default.test == pytest.approx(alone.default.test, rel=1e-6)
    assert result.trials[1].params["learning_rate"] == result.models[0].space["learning_rate"]["prior"]
    assert result.trials[1].params["learning_rate"] != result.default.params["learning_rate"]


def test_status_report_and_export_show_every_model(done, tmp_path, capsys):
    result = done[1]
    assert [model.name for model in result.models] == ["taught", "bytes"]
    assert 3.5 < sum(model.runs * model.charge for model in result.models) <= 4
    assert main(["status", str(result.path)]) == 0
    assert "tokens/s" in capsys.readouterr().out
    page, figures = describe(result)
    assert page["choice"].startswith("taught is the best of the 2 models. The default is that of bytes")
    for plot, measure in (("model-size", "parameters"), ("model-speed", "tokens_per_second")):
        points = [(*trace["x"], *trace["y"]) for trace in figures[plot]["data"]]
        assert points == [(model[measure], model.validation) for model in result.models[::-1]]
    assert all(sample["default"] is not None for sample in result.samples)
    storage = f"sqlite:///{tmp_path}/trials.db"
    assert (
        main(["export", str(result.path), "--merge", "--to", str(tmp_path / "m"), "--optuna", storage]) == 0
    )
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "m").config.model_type == "llama"
    assert optuna.load_study(study_name="out", storage=storage).best_params["model"] == "taught"


def test_the_summary_of_hub_models_fits_80_columns(done, capsys, monkeypatch):
    result = done[1]
    ids = ["HuggingFaceTB/SmolLM2-135M-Instruct", "one/gpt2", "another/gpt2"]
    listed = [models_of(result)[0].model_copy(update={"name": name}) for name in ids]
    for module in (summary, tables):
        monkeypatch.setattr(module, "models_of", lambda _: listed)
    summary.print_summary(result)
    lines = capsys.readouterr().out.splitlines()[1:5]
    assert [line.split()[0] for line in lines[1:]] == ["SmolLM2-135M-Instruct", *ids[1:]]
    assert lines[0].startswith("bits per byte by model") and max(map(len, lines)) <= 80


def test_an_interrupted_study_with_room_for_one_model_ends_as_an_unbroken_one(
    done, folders, tmp_path, monkeypatch, loads
):
    study, train = study_of(folders, tmp_path), FineTuning.__call__

    def interrupted(objective, trial):
        if trial.number == 2:
            raise KeyboardInterrupt
        return train(objective, trial)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(FineTuning, "__call__", interrupted)
        run(study)
    assert [name for name, _ in loads] == ["bytes", "taught"]
    assert main(["status", study["out"]]) == main(["report", study["out"]]) == 0
    assert tunestream.load(study["out"]).base.validation == done[1].base.validation
    loads.clear()
    monkeypatch.setattr(candidates, "worker_memory", lambda _: 0)
    assert outline(run(study)) == outline(done[1])
    assert [name for name, _ in loads] == ["bytes", "taught"] * 2  # To prepare, and for the verdict.
    assert len({held for _, held in loads[1:]}) == 1


def test_a_timeout_leaves_the_memory_to_the_worker_and_changes_no_score(done, folders, tmp_path, monkeypatch):
    def drive_without_a_model(objective, *rest):
        assert not any("base" in vars(each.context) for each in objective.objectives.values())
        drive(objective, *rest)

    monkeypatch.setattr(search, "drive", drive_without_a_model)
    result = run(study_of(folders, tmp_path, timeout="10m"))
    assert outline(result)[1] == outline(done[1])[1]
    assert result.best.test == pytest.approx(done[1].best.test, rel=1e-4)


def test_a_larger_budget_a_wider_space_and_another_model_extend_it(
    done, copied, folders, model_folder, capsys
):
    before = done[1]
    assert outline(run(copied | {"model": folders[::-1]})) == outline(before)
    more = {"model": [*folders, str(model_folder)], "budget": "7x", "search": {"lora_rank": [2, 64]}}
    assert main(["run", write_study(copied | more, Path(copied["out"]).with_suffix(".yaml"))]) == 0
    after = tunestream.load(copied["out"])
    assert after.segments[: len(before.segments)] == before.segments and after.setup.model == folders[1]
    assert {model.name: model.runs >= 1 for model in after.models} == dict.fromkeys(
        after.space["model"]["choices"], True
    )
    assert len(after.models) == 3 and 2 in {trial.params["lora_rank"] for trial in after.trials}
    for model in (folders, folders[0]):
        with pytest.raises(tunestream.InputError, match="The list of models has lost"):
            run(copied | more | {"model": model})


def test_a_workers_copy_with_a_guard_a_mixture_and_repeats(folders, tmp_path, monkeypatch):
    def drive_a_copy(objective, *rest):
        copy = pickle.loads(pickle.dumps(objective))
        assert len({each.context.loaded for each in copy.objectives.values()}) == 1
        assert set(map(Path, folders)) <= set(copy.files())
        drive(copy, *rest)

    monkeypatch.setattr(search, "drive", drive_a_copy)
    other, guard = (str(write_jsonl(tmp_path / f"{n}.jsonl", colour_rows(20, seed=n))) for n in (1, 2))
    study = study_of(folders, tmp_path, guard={"data": guard, "tolerance": 0.5}, confirm=1)
    study |= {"data": [study["data"], other], "train": {"length": "1k tokens"}}
    result = run(study | {"try": {"model": "taught", "learning_rate": 0.0123}})
    assert result.best.params["model"] == "taught" and result.guard.default is None
    assert [t.params["model"] for t in result.trials if t.params["learning_rate"] == 0.0123] == ["taught"]
    assert (
        len({json.dumps(t.params["mixture"]) for t in result.trials}) > 1 and result.confirm.gain["value"] > 0
    )
    assert "failed" not in {trial.state for trial in result.trials}


def test_long_texts_are_held_out_whole_and_a_budget_of_tokens_is_kept(folders, tmp_path, capsys):
    rows = [{"body": " ".join(row["prompt"] for row in colour_rows(4, seed))} for seed in range(30)]
    data = {"path": str(write_jsonl(tmp_path / "texts.jsonl", rows))}
    study = study_of(folders, tmp_path, data=data, budget="5k tokens")
    study["train"] = {"max_length": 48, "length": "0.3 epochs"}
    examples = inspected(study, tmp_path, capsys, "validation")
    first, second = ([e["row"] for e in examples if e["model"] == name] for name in ("bytes", "taught"))
    assert set(first) == set(second) and len(first) > len(second) > len(set(second))
    result = run(study)
    assert 4000 * (1 - result.unspent) < result.tokens <= 5000
    assert result.gain.low < result.gain.value < result.gain.high


def test_a_row_that_one_model_cannot_read_counts_for_none(folders, tmp_path, caplog):
    long = {"prompt": "what colour is the sky? " * 5, "completion": "It is blue."}
    validation = str(write_jsonl(tmp_path / "validation.jsonl", [*colour_rows(5, seed=3), long]))
    study = study_of(folders, tmp_path, validation=validation, budget="2x", train={"max_length": 80})
    assert run(study).setup.validation_examples == 5 and "1 held-out prompt" in caplog.text


def test_classifiers_are_compared_by_their_own_metric(folders, tmp_path):
    rows = [{"text": row["prompt"], "label": row["completion"]} for row in colour_rows(60)]
    listed = [str(save_tiny_model(tmp_path / "bert", "bert")), folders[1]]
    data = str(write_jsonl(tmp_path / "labelled.jsonl", rows))
    result = run(study_of(listed, tmp_path, task="classify", data=data, budget="3x"))
    assert result.metric == "loss" and result.best.validation == min(m.validation for m in result.models)
    saved = json.loads((result.path / "best/config.json").read_text())["model_type"]
    assert saved == {"bert": "bert", "taught": "llama"}[result.best.params["model"]]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--budget", "1x"], "too small to compare 2 models"),
        (["metric=token_accuracy"], "each has its own tokens"),
        (["revision=main"], "that of one model"),
        (["try.model=nobody"], "not in the list of models"),
        (["search.model=[a, b]"], "model: [A, B]"),
        (["model=[]"], "No model was given"),
        (["model=[a, 3]"], "List one or more"),
        (["--model", "./nowhere"], "is no folder"),
    ],
)
def test_a_mistake_is_refused_and_leaves_nothing(arguments, said, folders, tmp_path, capsys):
    study = study_of(folders, tmp_path)
    command = ["run", "--model", folders[0], "--model", folders[1], "--data", study["data"]]
    assert main([*command, "--out", study["out"], *arguments]) == 2
    assert said in capsys.readouterr().err and not Path(study["out"]).exists()


def test_a_study_of_one_model_does_not_become_one_of_several(folders, tmp_path):
    study = small_study(folders[1], tmp_path, budget="1x", train={"length": "300 tokens"})
    before = run(study)
    with pytest.raises(tunestream.InputError, match="It has one model"):
        run(study | {"model": folders})
    assert run(study | {"model": [folders[1]]}).best == before.best


def test_a_dry_run_counts_every_model(folders, tmp_path, capsys):
    assert main(["run", write_study(study_of(folders, tmp_path), tmp_path / "study.yaml"), "--dry-run"]) == 0
    said = capsys.readouterr()
    assert said.err.count("parameters") == 2 and said.out.startswith("Time")


def test_names_are_short_and_distinct_and_the_schema_takes_a_list(capsys):
    listed = ["org/name", "/a/x/model", "/a/y/model", "/runs/first/best", "/a/other", "org/name"]
    values = {"model": listed, "data": "a.csv"}
    assert list(each_model(load_study(values))) == ["org/name", "x/model", "y/model", "first/best", "other"]
    assert main(["schema"]) == 0
    jsonschema.validate(values, json.loads(capsys.readouterr().out))


def test_an_earlier_winner_on_the_losing_model_is_tried(folders, tmp_path, caplog):
    keys = {"model": folders[0], "budget": "1x", "train": {"learning_rate": 1.23e-3}}
    earlier = run(study_of(folders, tmp_path / "earlier", **keys))
    result = run(study_of(folders, tmp_path / "next", budget="3x", start_from=str(earlier.path)))
    tried = [(trial.params["model"], trial.params["learning_rate"]) for trial in result.trials]
    assert tried.count(("bytes", 1.23e-3)) == 1 and "the budget ended before" not in caplog.text
