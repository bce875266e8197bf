"""`tunestream compare`."""

import json
import math
import shutil
from pathlib import Path

import pytest
from tiny import CHATML, save_tiny_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast


@pytest.fixture(scope="module")
def bytewise(project):
    """A model with a token for each byte."""
    words = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    backend.pre_tokenizer, backend.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    backend.add_special_tokens(words[:3])
    folder = save_tiny_model(project / "bytewise")
    PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=words[2], chat_template=CHATML
    ).save_pretrained(folder)
    return str(folder)


def test_the_common_test_set_gives_the_studies_own_scores_and_the_gain_of_b(weak, good, command):
    found, err = command("compare", weak.path, good.path, "--json")
    assert (found["a"]["value"], found["b"]["value"]) == pytest.approx(
        (weak.best.test, good.best.test), rel=1e-4
    )
    gain = found["gain"]
    assert (
        0 < gain["low"] < gain["value"] == found["a"]["value"] - found["b"]["value"]
        and gain["value"] < gain["high"]
    )
    assert found["examples"] == 15 and not found["warnings"] and "warning" not in err
    assert found["differences"]["method"] == {"a": "lora", "b": "full"}
    assert found["differences"]["learning_rate"]["b"] == 0.01
    assert not found["differences"].keys() & {"model", "data", "prompt", "seed"}
    assert command("compare", good.path, weak.path, "--json")[0]["gain"]["value"] == -gain["value"]
    out, _ = command("compare", good.path, weak.path, "--metric", "perplexity", "--metric", "chrf")
    assert "/good is better: it beats" in out and "in perplexity" in out and "15 test examples" in out
    assert "chrF" in out


def test_studies_with_no_test_row_in_common_compare_only_on_given_data(weak, trained, project, command):
    test = {"path": str(project / "new.jsonl"), "prompt": "Other: {asked}", "completion": "{said}"}
    leaky = trained("leaky", reading={"prompt": "Other: {asked}", "completion": "{said}"}, test=test)
    err = command("compare", weak.path, leaky.path, status=2)[1]
    assert "no test example in common" in err and "--data FILE" in err
    found, _ = command("compare", weak.path, leaky.path, "--data", project / "new.jsonl", "--json")
    assert found["b"]["value"] == pytest.approx(leaky.best.test, rel=1e-5) and not found["warnings"]
    assert found["differences"]["prompt"] == {"a": "Say: {asked}", "b": "Other: {asked}"}
    found, err = command(
        "compare", weak.path, leaky.path, "--data", project / "train.jsonl", "--keep-trained", "--json"
    )
    assert "/weak was trained on 120 of the 150" in found["warnings"][0] and found["warnings"][1] in err


def test_studies_compare_after_their_file_has_grown_and_across_tokenizers(
    trained, bytewise, project, command
):
    file = shutil.copy(project / "train.jsonl", project / "growing.jsonl")
    before = trained("before", file.name)
    file.write_text(file.read_text() + (project / "new.jsonl").read_text())
    after = trained("after", file.name, model=bytewise)
    found, err = command("compare", before.path, after.path, "--json")
    assert found["metric"] == "bits_per_byte" and 10 < found["examples"] <= 15 and not found["warnings"]
    assert found["differences"]["data"] == {"a": "growing (150 rows)", "b": "growing (170 rows)"}
    assert "warning" not in err
    new = ["--data", project / "new.jsonl", "--keep-trained", "--json"]
    found, size = command("compare", before.path, after.path, *new)[0], (project / "new.jsonl").read_text()
    size = sum(len(line.split('"')[-2]) for line in size.splitlines())
    loss = command("eval", after.path, *new)[0]["metrics"]["loss"]
    assert found["b"]["value"] == pytest.approx(loss * (size + 20) / math.log(2) / size)
    # Each tokenizer cuts a long text into passages of its own.
    (book := project / "book.txt").write_text("What colour is the sky? It is blue.\n\n" * 80)
    found, _ = command("compare", before.path, after.path, "--data", book, "--json")
    assert (
        found["examples"] == 1
        and found["b"]["value"] > 2 * found["a"]["value"]
        and found["gain"]["low"] is None
    )


def test_passages_that_two_studies_cut_at_other_places_are_no_common_test_set(trained, project, command):
    (project / "long.txt").write_text("".join(f"Line {n} says that the sky is blue.\n" for n in range(400)))
    a, b = (trained(f"cut-{n}", "long.txt", {}, train={"max_length": n}).path for n in (32, 48))
    assert "no test example in common" in command("compare", a, b, status=2)[1]
    assert command("compare", a, a, "--json")[0]["examples"] > 1


def test_other_tasks_compare_where_they_share_a_metric(weak, dpo, classifier, project, command):
    found, _ = command("compare", dpo.path, dpo.path, "--json")
    assert (found["metric"], found["b"]["value"]) == ("preference_accuracy", dpo.best.test)
    found, _ = command("compare", weak.path, dpo.path, "--data", project / "pairs-new.jsonl", "--json")
    assert found["metric"] == "loss" and found["differences"]["task"] == {"a": "sft", "b": "dpo"}
    found, _ = command("compare", classifier.path, classifier.path, "--json")
    assert (
        found["a"]["metrics"] == pytest.approx(classifier.best.metrics, rel=1e-3) and not found["differences"]
    )
    assert (
        "for text classification, so they share no metric"
        in command("compare", weak.path, classifier.path, status=2)[1]
    )


def test_a_study_of_several_models_is_that_of_its_winner(
    weak, trained, bytewise, model_folder, project, command
):
    result = trained("models", model=[bytewise, str(model_folder)], budget="2x")
    assert result.setup.model == str(model_folder) and result.best.trial != 0
    found, _ = command("compare", weak.path, result.path, "--metric", "bits_per_byte", "--json")
    assert found["b"]["value"] == pytest.approx(result.best.test) and "model" not in found["differences"]
    found, _ = command("eval", result.path, "--data", project / "new.jsonl", "--json")
    assert found["base_model"] == str(model_folder) and found["gain"]["bits_per_byte"]["low"] > 0
    loser = Path(command("export", result.path, "--trial", 0)[0].strip())
    assert json.loads((loser / "adapter_config.json").read_text())["base_model_name_or_path"] == "./bytewise"
    assert len(PreTrainedTokenizerFast.from_pretrained(loser)) == 259
