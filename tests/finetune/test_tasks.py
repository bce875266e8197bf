"""Each task, method and metric through a whole study."""

import math

import numpy as np
import pytest
import torch
from sklearn.metrics import confusion_matrix, f1_score
from studies import inspected, plain_loss, small_study
from tiny import COLOURS, colour_rows, save_tiny_model, write_jsonl
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

import tunestream
from tunestream.train.quantisation import four_bit

LEARNS = {"learning_rate": 1e-2, "batch_size": 2, "length": "12k tokens", "method": "full"}


def run(study):
    return tunestream.run(study, progress=False)


@pytest.mark.parametrize("method", ["full", "qlora"])
def test_each_method_leaves_a_model_that_scores_as_the_result_says(tmp_path, capsys, method):
    base = save_tiny_model(tmp_path / "base", hidden_size=64, num_key_value_heads=4, tie_word_embeddings=True)
    study = small_study(base, tmp_path, train={"method": method})
    result = run(study)
    assert ("lora_rank" in result.best.params) == (method == "qlora")
    loading = (
        {"quantization_config": four_bit(torch.float32), "device_map": "cpu"} if method == "qlora" else {}
    )
    model = AutoModelForCausalLM.from_pretrained(result.path / "best", **loading)
    assert result.best.test < result.base.test
    assert plain_loss(model, inspected(study, tmp_path, capsys, "test")) == pytest.approx(
        result.best.test, rel=1e-3
    )


def test_lora_targets_and_the_chat_template_can_be_set(model_folder, tmp_path):
    template = "{% for m in messages %}[{{ m.role }}] {{ m.content }}<|im_end|>{% endfor %}"
    template += "{% if add_generation_prompt %}[assistant]{% endif %}"
    (file := tmp_path / "template.jinja").write_text(template)
    train = {"lora_targets": ["q_proj", "layers.0.mlp.up_proj"]}
    best = (
        run(small_study(model_folder, tmp_path, budget="1x", train=train, chat_template=file)).path / "best"
    )
    adapted = [
        name
        for name, _ in AutoModelForCausalLM.from_pretrained(best).named_modules()
        if name.endswith("lora_A")
    ]
    assert [name.split(".")[-2] for name in adapted] == ["q_proj", "up_proj", "q_proj"]
    assert AutoTokenizer.from_pretrained(best).chat_template == template


def test_dpo_learns_the_preference_and_searches_beta(model_folder, tmp_path):
    pairs = [
        {"prompt": r["prompt"], "chosen": r["completion"], "rejected": "No idea."} for r in colour_rows(100)
    ]
    data = write_jsonl(tmp_path / "pairs.jsonl", pairs)
    result = run(small_study(model_folder, tmp_path, task="dpo", data=data, train={"length": "3k tokens"}))
    assert (result.metric, result.direction) == ("preference_accuracy", "maximize")
    assert (result.base.test, result.best.test) == (0.5, 1.0)
    assert len({trial.params["beta"] for trial in result.trials}) > 1


@pytest.mark.parametrize(
    ("architecture", "method", "metric"),
    [
        ("distilbert", "lora", "macro_f1"),
        ("llama", "lora", "accuracy"),
        ("bert", "full", "loss"),
        ("llama", "qlora", "loss"),
        ("bert", "qlora", "loss"),
    ],
)
def test_a_classifier_loads_with_its_label_names_and_scores_as_the_result_says(
    tmp_path, architecture, method, metric
):
    things = list(COLOURS) * 25
    rows = [
        {"text": f"{thing} number {i} is like the {thing}", "label": COLOURS[thing]}
        for i, thing in enumerate(things)
    ]
    given = {
        name: write_jsonl(tmp_path / f"{name}.jsonl", part)
        for name, part in (("data", rows[30:]), ("test", rows[:30]))
    }
    base = save_tiny_model(tmp_path / "base", architecture, hidden_size=64, initializer_range=0.1)
    train = {"method": method, "learning_rate": 2e-3, "batch_size": 4, "length": "1 epoch"}
    result = run(
        small_study(base, tmp_path, task="classify", metric=metric, budget="1x", train=train, **given)
    )
    classifier = pipeline("text-classification", str(result.path / "best"), top_k=None, device="cpu")
    said, true = (
        classifier([row["text"] for row in rows[:30]], batch_size=1 if "bert" in architecture else 4),
        [row["label"] for row in rows[:30]],
    )
    first = [ranking[0]["label"] for ranking in said]
    chances = [
        {guess["label"]: guess["score"] for guess in ranking}[t]
        for ranking, t in zip(said, true, strict=True)
    ]
    expected = {
        "accuracy": np.mean(np.array(first) == true),
        "macro_f1": f1_score(true, first, average="macro"),
        "loss": -np.log(chances).mean(),
    }
    assert result.best.test == pytest.approx(expected[metric], rel=1e-3)
    assert (result.best.test < result.base.test) == (metric == "loss")
    assert result.best.metrics == pytest.approx(expected, rel=1e-3)
    assert (
        result.classes["confusion"] == confusion_matrix(true, first, labels=result.classes["labels"]).tolist()
    )
    assert result.base.metrics["accuracy"] == pytest.approx(1 / 6)
    assert result.base.metrics["loss"] == pytest.approx(math.log(6), rel=1e-2)
    card = (result.path / "best" / "README.md").read_text()
    assert all(words in card for words in ("majority class", "test accuracy", "test macro F1"))


def test_perplexity_and_token_accuracy_agree_with_plain_transformers(model_folder, tmp_path, capsys):
    study = small_study(model_folder, tmp_path, budget="1x", train=LEARNS | {"length": "3k tokens"})
    results = {
        name: run(study | {"metric": name, "out": tmp_path / name})
        for name in ("perplexity", "token_accuracy")
    }
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "perplexity" / "best")
    examples, hits = inspected(study, tmp_path, capsys, "test"), []
    for example in examples:
        said = model(torch.tensor([example["input_ids"]])).logits[0].argmax(-1).tolist()
        hits += [
            guess == label for guess, label in zip(said, example["labels"][1:], strict=False) if label != -100
        ]
    assert results["perplexity"].best.test == pytest.approx(math.exp(plain_loss(model, examples)), rel=1e-4)
    assert results["token_accuracy"].best.test == pytest.approx(np.mean(hits)) and np.mean(hits) > 0


def test_generated_answers_are_judged_whole_by_a_pattern_or_by_the_users_function(
    model_folder, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "judge.py").write_text(
        "def wrong(answer, reference, prompt):\n    return answer != reference and 'colour' in prompt\n"
    )
    rows = [{"prompt": row["prompt"], "completion": "It is blue."} for row in colour_rows(80)]
    tests = [
        {"prompt": row["prompt"], "completion": text}
        for row, text in zip(
            colour_rows(4, 1), ["It is blue.", "So blue.", "blue", "It is red."], strict=True
        )
    ]
    given = {
        "data": write_jsonl(tmp_path / "blue.jsonl", rows),
        "test": write_jsonl(tmp_path / "t.jsonl", tests),
    }
    study = small_study(model_folder, tmp_path, budget="1x", train=LEARNS | {"length": "4k tokens"}, **given)
    for index, (metric, expected) in enumerate(
        [
            ("exact_match", 0.25),
            ({"name": "exact_match", "pattern": r"(\w+)\."}, 0.75),
            ({"name": "judge:wrong", "direction": "minimize"}, 0.75),
        ]
    ):
        result = run(study | {"metric": metric, "out": tmp_path / str(index)})
        assert result.best.test == expected
        assert {sample["best"] for sample in result.samples} == {"It is blue."}
    assert (result.metric, result.direction, result.base.test) == ("wrong", "minimize", 1)


def test_the_winner_is_the_best_trial_that_keeps_to_the_guard(model_folder, tmp_path):
    other = write_jsonl(
        tmp_path / "other.jsonl", [{"text": f"{i}% ZQX; {{{i * 7}}} ~JKV" * 3} for i in range(10)]
    )
    train = {"method": "full", "batch_size": 2, "warmup": 0.0, "weight_decay": 0.0, "keep": "last"}
    study = small_study(
        model_folder,
        tmp_path,
        train=train,
        search={"learning_rate": {"choices": [1e-5, 1e-2], "prior": 1e-2}},
    )
    result = run(study | {"guard": {"data": other, "tolerance": 0.05}})
    assert result.default.validation < result.best.validation and result.best.params["learning_rate"] == 1e-5
    assert result.guard["best"] <= result.guard["base"] + 0.05 < result.guard["default"]
    assert "the default broke the guard" in result.verdict
    strict = study | {"guard": {"data": other, "tolerance": 0.05}, "budget": "1x", "out": tmp_path / "none"}
    with pytest.raises(tunestream.TunestreamError, match="No finished trial kept to the guard"):
        run(strict)


def test_a_users_metric_judges_labels_and_may_neither_raise_nor_change(model_folder, tmp_path):
    data = write_jsonl(
        tmp_path / "rows.jsonl", [{"text": f"row {i}", "label": "ab"[i % 2]} for i in range(60)]
    )
    study = small_study(
        model_folder, tmp_path, task="classify", data=data, budget="1x", train={"length": "1 epoch"}
    )
    judge = tmp_path / "judge.py"
    judge.write_text("def score(answer, reference):\n    return int(answer)\n")
    with pytest.raises(
        tunestream.InputError,
        match=r"score raised ValueError.*\nThe answer was '[ab]'.\nThe reference was '[ab]'",
    ):
        run(study | {"metric": f"{judge}:score"})
    judge.write_text("def score(answer, reference):\n    return answer == reference\n")
    accuracy = run(study | {"metric": "accuracy", "out": tmp_path / "accuracy"}).best.test
    assert run(study | {"metric": f"{judge}:score"}).best.test == accuracy
    judge.write_text("def score(answer, reference):\n    return 2 * (answer == reference)\n")
    with pytest.raises(tunestream.InputError, match="The code of the metric changed"):
        run(study | {"metric": f"{judge}:score"})


def test_of_many_classes_only_the_cells_that_occur_are_stored(model_folder, tmp_path):
    rows = [{"text": f"Item {index}", "label": f"kind {index % 210}"} for index in range(840)]
    study = {"model": str(model_folder), "data": str(write_jsonl(tmp_path / "rows.jsonl", rows))}
    study |= {"task": "classify", "metric": "macro_f1", "budget": "1x", "out": tmp_path / "out"}
    result = tunestream.run(
        study | {"train": {"length": "500 tokens", "head_init": "random"}}, progress=False
    )
    true, said, sizes = np.array(result.classes["counts"]).T
    assert result.classes["confusion"] is None and sizes.sum() == result.setup.test_examples
    assert result.best.test == pytest.approx(f1_score(true, said, average="macro", sample_weight=sizes))
