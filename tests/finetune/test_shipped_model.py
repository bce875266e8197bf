"""The model in best/, loaded by the lines that a user is given."""

import json
import os
import shlex
import stat

import pytest
import torch
from released.imitation import as_early_format_1
from safetensors.torch import load_file
from studies import inspected, plain_loss, small_study, write_study
from tiny import (
    CHATML,
    colour_rows,
    save_multimodal_model,
    save_tiny_model,
    tiny_config,
    tiny_tokenizer,
    write_jsonl,
)
from tokenizers.processors import TemplateProcessing
from training import network_for, padded, random_examples
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    PreTrainedTokenizerFast,
)

import tunestream
from tunestream.cli import main
from tunestream.config.hyperparameters import Hyperparameters
from tunestream.store.result import description_of
from tunestream.tasks import task_named
from tunestream.train.forward import Padded
from tunestream.train.weights import Weights

END = 2


def run(model, tmp_path, **keys):
    study = small_study(model, tmp_path / "study", **{"budget": "1x"} | keys)
    return study, tunestream.run(study, progress=False)


def loaded(result, folder=None):
    names = {}
    place = str(folder or result.path / "best")
    exec(task_named(result.task).loading_code(description_of(result), place, merged=bool(folder)), names)
    return names["model"], names["tokenizer"]


def merged(result):
    assert main(["export", str(result.path), "--merge"]) == 0
    return result.path / "merged"


def base_model(folder, tied):
    """Its template ends turns with a reserved token that is not its EOS, and has many twins."""
    save_tiny_model(folder, eos_token_id=0, tie_word_embeddings=tied)
    model = AutoModelForCausalLM.from_pretrained(folder)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        layer.weight.data[[1, END, *range(150, 200)]] = layer.weight.data[150].clone()
    model.save_pretrained(folder)
    tokenizer = tiny_tokenizer(None)
    tokenizer.chat_template = CHATML
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("tied", [True, False])
def test_a_base_model_learns_its_end_token_and_stops_at_it(tied, tmp_path, capsys):
    train = {"length": "3 epochs", "learning_rate": 0.02, "batch_size": 4}
    before = os.umask(0o027)
    try:
        study, result = run(base_model(tmp_path / "base", tied), tmp_path, train=train)
        folders = [None, merged(result)]
    finally:
        os.umask(before)
    examples = inspected(study, tmp_path, capsys, "test")
    for folder in folders:
        model, tokenizer = loaded(result, folder)
        assert plain_loss(model, examples) == pytest.approx(result.best.test, rel=1e-4)
        chat = [{"role": "user", "content": "Question 0-1: what colour is the sky?"}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        written = model.generate(**prompt, max_new_tokens=30)[0, prompt["input_ids"].shape[1] :].tolist()
        assert written.index(END) == len(written) - 1 and tokenizer.eos_token_id == END
        files = list((folder or result.path / "best").iterdir())
        assert {stat.S_IMODE(file.stat().st_mode) for file in files} == {0o640}
    assert json.loads((result.path / "best/generation_config.json").read_text())["eos_token_id"] == [END, 0]


@pytest.mark.parametrize(
    ("architecture", "tied"), [("llama", True), ("llama", False), ("gemma2", True), ("phi", False)]
)
@pytest.mark.parametrize("known_head", [True, False])
def test_token_rows_have_the_gradient_of_the_whole_matrices(architecture, tied, known_head, tmp_path):
    folder, examples = save_tiny_model(tmp_path, architecture, tie_word_embeddings=tied), random_examples(3)
    tokens = sorted({6, int(examples[0].tokens.ids[-2]), int(examples[1].tokens.ids[-2])})
    base, plain = network_for(folder), AutoModelForCausalLM.from_pretrained(folder)
    if not known_head:
        base.head, base.forward = None, Padded(base.model, causal=True)
    base.train_rows_of(tokens)
    with Weights(base, Hyperparameters(learning_rate=1e-3), seed=0), base.running():
        (-base.log_probabilities([example.tokens for example in examples]).mean()).backward()
        ours = [rows.grad for rows in base.token_rows.parameters.values()]
    plain(**padded([example.tokens for example in examples])).loss.backward()
    for grad, layer in zip(ours, (plain.get_input_embeddings(), plain.get_output_embeddings()), strict=False):
        torch.testing.assert_close(grad, layer.weight.grad[tokens], rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("architecture", ["qwen3_5", "gemma3", "gemma4", "mistral3", "qwen3_vl"])
def test_a_multimodal_model_is_adapted_under_the_names_of_its_checkpoint(architecture, tmp_path, capsys):
    folder = save_multimodal_model(tmp_path / "base", architecture)
    study, result = run(
        folder, tmp_path, train={"length": "500 tokens", "learning_rate": 0.02, "batch_size": 2}
    )
    stored = set(load_file(folder / "model.safetensors"))
    keys = load_file(result.path / "best/adapter_model.safetensors")
    adapted = {key.removeprefix("base_model.model.").partition(".lora_")[0] + ".weight" for key in keys}
    assert adapted and adapted <= stored and all("language_model" in name for name in adapted)
    examples = inspected(study, tmp_path, capsys, "test")
    assert result.best.test != pytest.approx(result.base.test, rel=1e-3)
    for place in (None, merged(result)):
        assert plain_loss(loaded(result, place)[0], examples) == pytest.approx(result.best.test, rel=1e-4)
        assert ((place or result.path / "best") / "preprocessor_config.json").is_file()
    assert set(load_file(result.path / "merged/model.safetensors")) == stored


def classifier(folder, classes):
    torch.manual_seed(0)
    config = tiny_config("bert", id2label=dict(enumerate(classes)), initializer_range=0.5)
    model, tokenizer = AutoModelForSequenceClassification.from_config(config).eval(), tiny_tokenizer(None)
    texts = [f"Note {i * 7919}" for i in range(120)]
    logits = torch.cat([model(torch.tensor([tokenizer.encode(text)])).logits for text in texts]).detach()
    model.classifier.bias.data -= logits.mean(0)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return dict(zip(texts, (logits - logits.mean(0)).argmax(1).tolist(), strict=True))


CLASSES = ["Urgent", "Normal", "Junk"]


def labelled(tmp_path, names):
    said = classifier(tmp_path / "base", CLASSES)
    rows = [{"text": text, "label": names[index]} for text, index in said.items() if index < len(names)]
    return {
        "task": "classify",
        "metric": "accuracy",
        "data": str(write_jsonl(tmp_path / "notes.jsonl", rows)),
    }


@pytest.mark.parametrize("names", [CLASSES, ["urgent", "normal", "junk"], [0, 1, 2], CLASSES[:2]])
def test_an_existing_head_keeps_its_classes(names, tmp_path):
    _, result = run(tmp_path / "base", tmp_path, train={"length": "300 tokens"}, **labelled(tmp_path, names))
    assert result.base.test == 1 and list(loaded(result)[0].config.id2label.values()) == CLASSES


def test_a_head_for_other_classes_is_replaced_with_a_warning(tmp_path, caplog):
    _, result = run(tmp_path / "base", tmp_path, train={"length": "300 tokens"}, **labelled(tmp_path, "abc"))
    assert "a new head is trained" in caplog.text and result.setup.majority_baseline
    assert list(loaded(result)[0].config.id2label.values()) == list("abc")


def test_pairs_are_scored_as_the_saved_classifier_scores_them(tmp_path, capsys):
    folder = save_tiny_model(tmp_path / "base", "bert", initializer_range=0.3)
    backend = tiny_tokenizer(None).backend_tokenizer
    backend.post_processor = TemplateProcessing(
        "C $A S", "C $A S $B:1 S:1", special_tokens=[("C", 1), ("S", 2)]
    )
    names = ["input_ids", "token_type_ids", "attention_mask"]
    PreTrainedTokenizerFast(tokenizer_object=backend, model_input_names=names).save_pretrained(folder)
    rows = [{"premise": f"Pier {i}", "hypothesis": "open" * (1 + i % 3), "label": i % 3} for i in range(60)]
    data = str(write_jsonl(tmp_path / "pairs.jsonl", rows))
    study, result = run(folder, tmp_path, task="classify", data=data, train={"length": "300 tokens"})
    (model, tokenizer), losses = loaded(result), []
    for example in inspected(study, tmp_path, capsys, "test"):
        row = rows[example["row"] - 1]
        inputs = tokenizer(row["premise"], row["hypothesis"], return_tensors="pt")
        losses.append(model(**inputs, labels=torch.tensor([row["label"]])).loss.item())
    assert sum(losses) / len(losses) == pytest.approx(result.best.test, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("change", ["where it gave 60", "keep their order"])
def test_a_released_study_is_not_extended_in_another_way_and_the_advice_works(
    change, model_folder, tmp_path, capsys
):
    if change == "where it gave 60":
        rows = [row | {"label": index % 2 == 0} for index, row in enumerate(colour_rows(60))]
        model, keys = model_folder, {"data": str(write_jsonl(tmp_path / "rated.jsonl", rows))}
    else:
        model, keys = tmp_path / "base", labelled(tmp_path, CLASSES)
    with as_early_format_1(tmp_path / "study" / "out") as as_released:
        as_released.setattr("tunestream.text.shapes.ratings.Ratings.check", lambda *_: None)
        as_released.setattr("tunestream.text.tokenising.Encoder.version", 0)
        as_released.setattr("tunestream.text.tokenising.encoder.VERSION", 0)
        study, result = run(model, tmp_path, train={"length": "300 tokens"}, **keys)
    command = ["run", write_study(study, tmp_path / "study.yaml"), "--budget", "2x"]
    assert main(command) == 2
    said = capsys.readouterr().err
    assert change in said and tunestream.load(result.path).best.test == result.best.test
    assert main([*command, *shlex.split(said.rpartition("add: ")[2])]) == 0
