"""An adapter as the model: it is scored as the base, trained further, and shipped as one adapter."""

import json
import shutil

import pytest
import torch
from huggingface_hub import constants
from peft import AutoPeftModelForCausalLM, IA3Config, LoraConfig, get_peft_model
from studies import inspected, plain_loss, small_study
from tiny import colour_rows, save_multimodal_model, save_tiny_model, write_jsonl
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import tunestream
from tunestream.cli import main
from tunestream.store.result import description_of
from tunestream.tasks import task_named

QUICK = {"length": "600 tokens", "learning_rate": 0.01}


def peft_adapter(base, folder, config, kind=AutoModelForCausalLM):
    """With no tokenizer beside it, and weights that change the model."""
    torch.manual_seed(1)
    model = get_peft_model(kind.from_pretrained(base), config)
    for weight in (weight for weight in model.parameters() if weight.requires_grad):
        weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return folder


def lora(**options):
    return LoraConfig(**{"task_type": "CAUSAL_LM", "r": 4, "target_modules": "all-linear"} | options)


def run(model, folder, **keys):
    study = small_study(model, folder, **{"budget": "1x"} | keys | {"train": QUICK | keys.get("train", {})})
    return study, tunestream.run(study, progress=False)


def shipped(result):
    names = {}
    exec(task_named(result.task).loading_code(description_of(result), str(result.path / "best")), names)
    return names["model"]


@pytest.fixture(scope="module")
def adapter(model_folder, tmp_path_factory):
    return peft_adapter(model_folder, tmp_path_factory.mktemp("adapter"), lora())


@pytest.mark.parametrize(
    ("architecture", "options", "method"),
    [
        ("llama", {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"1.mlp.up_proj": 30}}, "lora"),
        ("llama", {"use_dora": True, "target_modules": ["v_proj"]}, "lora"),
        ("gpt2", {"use_rslora": True, "fan_in_fan_out": True, "trainable_token_indices": [2, 1]}, "lora"),
        ("llama", {"trainable_token_indices": [1, 2]}, "full"),
    ],
)
def test_base_and_best_have_the_scores_that_peft_gives_them(architecture, options, method, tmp_path, capsys):
    base = save_tiny_model(tmp_path / "base", architecture)
    given = peft_adapter(base, tmp_path / "given", lora(**options))
    study, result = run(given, tmp_path / "study", train={"method": method})
    examples = inspected(study, tmp_path, capsys, "test")
    before = plain_loss(AutoPeftModelForCausalLM.from_pretrained(given), examples)
    assert result.base.test == pytest.approx(before, rel=1e-5) and result.best.test < before
    assert plain_loss(shipped(result), examples) == pytest.approx(result.best.test, rel=1e-5)
    assert (result.setup.model, result.setup.adapter) == (str(base), str(given))


def test_a_studys_model_goes_on_where_it_ended_and_can_be_merged_and_replayed(model_folder, tmp_path, capsys):
    _, first = run(model_folder, tmp_path / "first", train={"lora_rank": 3})
    study, second = run(first.path / "best", tmp_path / "second", budget="3x", train={"learning_rate": None})
    assert second.base.test == pytest.approx(first.best.test, rel=1e-6)
    config = json.loads((second.path / "best/adapter_config.json").read_text())
    assert (config["r"], config["base_model_name_or_path"]) == (3, str(model_folder))
    assert tunestream.run(study, progress=False).best == second.best
    for file in ("report.html", "best/README.md"):
        assert f"from the adapter {first.path.name}/best" in (second.path / file).read_text()
    assert main(["run", str(second.path / "best/study.yaml"), "--out", str(tmp_path / "replay")]) == 0
    assert tunestream.load(tmp_path / "replay").best.test == pytest.approx(second.best.test, rel=1e-6)
    examples = inspected(study, tmp_path, capsys, "test")
    shutil.rmtree(first.path)
    assert main(["export", str(second.path), "--merge"]) == 0
    merged = AutoModelForCausalLM.from_pretrained(second.path / "merged")
    assert plain_loss(merged, examples) == pytest.approx(second.best.test, rel=1e-4)


def test_a_multimodal_models_adapter_goes_on_too(tmp_path):
    _, first = run(save_multimodal_model(tmp_path / "base", "gemma3"), tmp_path / "first")
    _, second = run(first.path / "best", tmp_path / "second")
    assert second.base.test == pytest.approx(first.best.test, rel=1e-6)


def test_dpo_is_held_to_the_adapter_and_not_to_the_model_under_it(adapter, tmp_path):
    rows = [{"prompt": r["prompt"], "chosen": r["completion"], "rejected": "No."} for r in colour_rows(60)]
    data = str(write_jsonl(tmp_path / "pairs.jsonl", rows))
    _, result = run(adapter, tmp_path, task="dpo", data=data, train={"learning_rate": 1e-12})
    assert result.base.test == result.best.test == 0.5
    assert result.trials[0].history[0]["loss"] == pytest.approx(0.6931, abs=1e-3)


def test_a_classifiers_adapter_gets_a_new_head_and_is_shipped_whole(tmp_path, capsys):
    base = save_tiny_model(tmp_path / "base", "bert")
    config = lora(task_type="SEQ_CLS", target_modules=["query", "value"])
    given = peft_adapter(base, tmp_path / "given", config, AutoModelForSequenceClassification)
    rows = [{"text": row["prompt"], "label": row["completion"]} for row in colour_rows(90)]
    data = str(write_jsonl(tmp_path / "labelled.jsonl", rows))
    study, result = run(given, tmp_path / "study", task="classify", data=data)
    model = shipped(result)
    losses = [
        model(torch.tensor([e["input_ids"]]), labels=torch.tensor([model.config.label2id[e["label"]]])).loss
        for e in inspected(study, tmp_path, capsys, "test")
    ]
    assert torch.stack(losses).mean().item() == pytest.approx(result.best.test, rel=1e-3, abs=1e-5)


def test_an_adapter_and_its_base_model_come_from_the_hub_each_at_its_own_commit(
    adapter, model_folder, tmp_path, monkeypatch
):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for name, folder, commit in (("whole", model_folder, "a" * 40), ("adapter", adapter, "b" * 40)):
        repository = tmp_path / "hub" / f"models--someone--{name}"
        snapshot = shutil.copytree(folder, repository / "snapshots" / commit)
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text(commit)
    file = snapshot / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"base_model_name_or_path": "someone/whole"}))
    _, result = run("someone/adapter", tmp_path / "study", revision="b" * 40)
    assert (result.setup.model, result.setup.revision) == ("someone/whole", "a" * 40)
    assert f"model: someone/adapter\nrevision: {'b' * 40}" in (result.path / "best/study.yaml").read_text()
    assert shipped(result).peft_config["default"].base_model_name_or_path == "someone/whole"


@pytest.mark.parametrize(
    ("config", "keys", "said"),
    [
        (IA3Config(task_type="CAUSAL_LM"), {}, "it is IA3"),
        (lora(modules_to_save=["lm_head"]), {}, "it changes lm_head.weight"),
        (lora(init_lora_weights="pissa"), {}, "changes the base model"),
        (lora(), {"train": {"lora_rank": 8}}, "keeps its own, 4"),
        (lora(), {"search": {"lora_alpha": [8, 16]}}, "keeps its own, 8"),
        (lora(), {"train": {"lora_targets": "q_proj"}}, "keeps its own layers"),
    ],
)
def test_what_cannot_be_trained_further_is_refused(config, keys, said, model_folder, tmp_path):
    with pytest.raises(tunestream.InputError, match=said):
        run(peft_adapter(model_folder, tmp_path / "given", config), tmp_path / "study", **keys)


def test_a_base_model_that_was_changed_or_is_gone_is_named(tmp_path):
    base = save_tiny_model(tmp_path / "base")
    given = peft_adapter(base, tmp_path / "given", lora())
    _, result = run(given, tmp_path / "study")
    with pytest.raises(tunestream.InputError, match="such as a study's best/"):
        run(result.path, tmp_path / "other")
    save_tiny_model(base, hidden_size=16)
    with pytest.raises(tunestream.InputError, match="differs from this one"):
        run(given, tmp_path / "study")
    with pytest.raises(tunestream.InputError, match="does not fit its base model"):
        run(given, tmp_path / "other")
    shutil.rmtree(base)
    with pytest.raises(tunestream.InputError, match="correct base_model_name_or_path"):
        run(given, tmp_path / "other")
