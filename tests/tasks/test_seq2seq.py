"""`sft` of encoder-decoders, against plain transformers."""

import io
import json

import numpy as np
import pytest
import torch
from studies import inspected, small_study
from tiny import colour_rows, write_jsonl
from transformers import AutoConfig, AutoModelForSeq2SeqLM, AutoTokenizer, BartTokenizer, T5Tokenizer

import tunestream
from tunestream.cli import main
from tunestream.config.hyperparameters import Hyperparameters, Scale
from tunestream.config.study import Study
from tunestream.errors import InputError
from tunestream.tasks.seq2seq import Seq2Seq
from tunestream.tasks.sft import Supervised
from tunestream.text.examples import Example, Tokens
from tunestream.train.loop import accumulate_gradient
from tunestream.train.microbatch import MicroBatching
from tunestream.train.precision import rounding_errors
from tunestream.train.weights import Weights

LETTERS = "abcdefghijklmnopqrstuvwxyzABFIQSUY0123456789:?.-<>/"
T5 = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0}
BART = {"d_model": 32, "max_position_embeddings": 128, "init_std": 0.2} | {
    f"{side}_{key}": size
    for side in ("encoder", "decoder")
    for key, size in {"layers": 2, "attention_heads": 4, "ffn_dim": 64}.items()
}
CONFIGS = {
    "t5": ("t5", T5),
    "flan": ("t5", T5 | {"tie_word_embeddings": False, "feed_forward_proj": "gated-gelu"}),
    "bart": ("bart", BART),
    "biased": ("bart", BART),
}
SKY = "Question 7: what colour is the sky?"


def tokenizer_for(architecture):
    if architecture == "bart":
        pieces = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *"ĠĊ{}", *LETTERS]
        return BartTokenizer(vocab={piece: index for index, piece in enumerate(pieces)}, merges=[])
    words = {word for row in colour_rows(50) for word in " ".join(row.values()).split() if "-" not in word}
    pieces = ["<pad>", "</s>", "<unk>", "▁", *LETTERS, *(f"▁{word}" for word in sorted(words))]
    return T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in CONFIGS}
    for name, (architecture, settings) in CONFIGS.items():
        torch.manual_seed(0)
        model = AutoModelForSeq2SeqLM.from_config(
            AutoConfig.for_model(architecture, vocab_size=96, **settings)
        )
        if name == "flan":
            model.lm_head.weight = torch.nn.Parameter(torch.randn(96, 32) / 4)
        if name == "biased":
            model.final_logits_bias.normal_()
        if name == "bart":
            model.generation_config.update(num_beams=4, no_repeat_ngram_size=1, min_length=30)
        model.save_pretrained(folders[name])
        tokenizer_for(architecture).save_pretrained(folders[name])
    return folders


def plain_loss(model, examples):
    sizes = [len(example["labels"]) for example in examples]
    losses = [model(**{k: torch.tensor([e[k]]) for k in ("input_ids", "labels")}).loss for e in examples]
    return sum(loss * size for loss, size in zip(losses, sizes, strict=True)) / sum(sizes)


def plain_answer(folder, *messages):
    model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    chats = [[{"role": "user", "content": message}] for message in messages]
    inputs = tokenizer.apply_chat_template(chats, return_tensors="pt", padding=True)
    return tokenizer.batch_decode(model.generate(**inputs), skip_special_tokens=True)


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("name", CONFIGS)
def test_the_loss_and_its_gradient_are_those_of_transformers(models, name, method):
    from peft import LoraConfig, get_peft_model

    study = Study.parse(
        {"model": str(models[name]), "data": "x", "device": "cpu", "train": {"method": method}}
    )
    task, rng = Seq2Seq(base := Seq2Seq.load_model(study, {}, "float32")), np.random.default_rng(0)
    assert (base.head is None) == (name == "biased") and "lm_head" not in base.targets
    # The longest prompt is as long as the longest answer, so that the stacks' batches would look alike.
    sizes = [(9, 2), (3, 9), (5, 5), (2, 1)]
    sides = [{"input_ids": rng.integers(5, 96, a), "labels": rng.integers(5, 96, b)} for a, b in sizes]
    batch = [
        Example("", Tokens(np.r_[*side.values()].astype(np.int32), np.arange(a + b) >= a), 0)
        for side, (a, b) in zip(sides, sizes, strict=True)
    ]
    model = AutoModelForSeq2SeqLM.from_pretrained(models[name])
    if method == "lora":
        get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules=list(base.targets)))
    theirs = {key.replace(".default", ""): w for key, w in model.named_parameters() if w.requires_grad}
    with Weights(base, Hyperparameters(), seed=0) as weights:
        assert weights.parameters.keys() == theirs.keys()
        for key, weight in weights.parameters.items():
            theirs[key].data.copy_(weight.data.normal_(std=0.05) if "lora_B" in key else weight.data)
        (
            expected := plain_loss(model.eval(), [{k: v.tolist() for k, v in s.items()} for s in sides])
        ).backward()
        for micro in (MicroBatching(1000), MicroBatching(24, checkpointing=True)):
            assert accumulate_gradient(task, weights, batch, micro).item() == pytest.approx(
                expected.item(), 1e-5
            )
            for key, weight in weights.parameters.items():
                torch.testing.assert_close(weight.grad, theirs[key].grad, rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize("name", ["t5", "bart"])
def test_the_default_rate_grows_with_the_weights_in_full_too(models, name):
    study = Study.parse({"model": str(models[name]), "data": "x", "train": {"method": "full"}})
    scale = Scale("full", weight_rms=Seq2Seq.load_model(study, {}, "float32").weight_rms)
    ours, usual = (task.default_space(scale)["learning_rate"]["prior"] for task in (Seq2Seq, Supervised))
    assert 3 < ours / usual < 10


@pytest.mark.parametrize("name", ["t5", "bart"])
def test_rounding_to_16_bits_is_measured_through_both_stacks(models, name):
    study = Study.parse({"model": str(models[name]), "data": "x"})
    assert 0 < rounding_errors(study, torch.device("cpu"), torch.bfloat16, [])["bfloat16"] < 0.2


@pytest.mark.parametrize("name", ["t5", "bart"])
def test_each_side_is_tokenised_and_cut_as_transformers_does_it(models, name, tmp_path, capsys):
    rows = [*colour_rows(30), {"prompt": "what " * 50, "completion": "blue " * 50}]
    study = small_study(models[name], tmp_path, train={"max_length": 40})
    study |= {
        "test": str(write_jsonl(tmp_path / "test.jsonl", [r | {"prompt": "A " + r["prompt"]} for r in rows]))
    }
    tokenizer = AutoTokenizer.from_pretrained(models[name], model_max_length=40)
    for found, row in zip(inspected(study, tmp_path, capsys, "test"), rows, strict=True):
        plain = tokenizer(f"A {row['prompt']}", text_target=row["completion"], truncation=True)
        assert (found["input_ids"], found["labels"]) == (plain["input_ids"], plain["labels"])


def test_each_answer_of_a_chat_is_an_example_and_old_turns_make_room(models, tmp_path, capsys):
    turns = [("system", "Be brief."), ("user", "one </s>"), ("assistant", "1"), ("user", "two")]
    turns += [("assistant", "2"), ("user", "three"), ("assistant", "3")]
    chat = write_jsonl(tmp_path / "chat.jsonl", [{"messages": [{"role": r, "content": c} for r, c in turns]}])
    study = small_study(models["bart"], tmp_path, test=str(chat), train={"max_length": 64})
    found = inspected(study, tmp_path, capsys, "test")
    assert [(each["text"], *each["trained"]) for each in found] == [
        ("<s>Be brief.\n\none </s></s>", "<s>1</s>"),
        ("<s>System: Be brief.\n\nUser: one </s>\n\nAssistant: 1\n\nUser: two</s>", "<s>2</s>"),
        ("<s>System: Be brief.\n\nUser: two\n\nAssistant: 2\n\nUser: three</s>", "<s>3</s>"),
    ]
    assert [each["input_ids"].count(2) for each in found] == [1, 1, 1]


@pytest.mark.parametrize("name", ["t5", "bart"])
def test_characters_that_the_model_cannot_write_are_named(models, name, tmp_path, capsys):
    rows = [*colour_rows(30), {"prompt": "Q", "completion": "{a}\nb"}]
    keyed = tmp_path / "keyed.json"
    keyed.write_text(
        json.dumps({f"id{n}": {"q": r["prompt"], "a": r["completion"]} for n, r in enumerate(rows)})
    )
    flags = ["--model", str(models[name]), "--data", str(keyed), "--prompt", "{q}", "--completion", "{a}"]
    assert main(["inspect", *flags]) == 0
    out, err = capsys.readouterr()
    assert "</s>⟦" in out
    assert ('characters "\\n", "{", "}"' in err and "1 row with characters" in err) == (name == "t5")


def test_no_answer_matches_a_reference_by_leaving_out_what_it_cannot_write(models):
    encoder = Seq2Seq.encoder(tokenizer := AutoTokenizer.from_pretrained(models["t5"]), 64, hash)
    prompt, answer = tokenizer.encode("the sky?"), tokenizer.encode("is{blue")
    tokens = Tokens(np.array(prompt + answer, np.int32), np.arange(len(prompt + answer)) >= len(prompt))
    assert Seq2Seq.texts(encoder, Example("", tokens, 0)) == {
        "prompt": "the sky?",
        "reference": "is<unk>blue",
    }


def test_what_cannot_work_is_refused_with_the_cause(models, tmp_path):
    from transformers import MBartTokenizer

    text = write_jsonl(tmp_path / "text.jsonl", [{"text": row["prompt"]} for row in colour_rows(40)])
    with pytest.raises(InputError, match=r"(?s)plain text.*needs prompts with answers.*--prompt"):
        tunestream.run(small_study(models["t5"], tmp_path, data=str(text)), progress=False)
    with pytest.raises(InputError, match="NLLB, mBART and Marian"):
        Seq2Seq.encoder(MBartTokenizer(), 64, hash)


def searched(models, name, folder, **keys):
    study = small_study(models[name], folder, budget="1x")
    source = {"path": study["data"], "prompt": "Say: {prompt}", "system": "Be brief."}
    metric = {"name": "chrf", "max_new_tokens": 16}
    train = study["train"] | {"learning_rate": 3e-3, "batch_size": 4}
    return study | {"data": [source], "metric": metric, "train": train} | keys


@pytest.fixture(scope="module")
def finished(models, tmp_path_factory):
    studies = {name: searched(models, name, tmp_path_factory.mktemp(name)) for name in ("flan", "bart")}
    studies["flan"]["train"] |= {"output_layer_rate": 1.0}
    return {name: (study, tunestream.run(study, progress=False)) for name, study in studies.items()}


@pytest.mark.parametrize("name", ["flan", "bart"])
def test_the_saved_model_gets_the_reported_scores_in_transformers(
    finished, name, tmp_path, capsys, monkeypatch
):
    from sacrebleu import corpus_chrf

    study, result = finished[name]
    best, examples = result.path / "best", inspected(study, tmp_path, capsys, "test")
    rows = [colour_rows(150)[example["row"] - 1] for example in examples]
    *answers, sky = plain_answer(best, *(row["prompt"] for row in rows), SKY)
    score = corpus_chrf(answers, [[row["completion"] for row in rows]]).score
    assert result.task == "sft" and result.best.test == pytest.approx(score) and score > 0
    assert "AutoModelForSeq2SeqLM" in (best / "README.md").read_text()
    assert rows[0]["completion"][:5] in (result.path / "report.html").read_text()

    assert [row["prediction"] for row in result.predict([row["prompt"] for row in rows])] == answers
    file = write_jsonl(tmp_path / "rows.jsonl", rows)
    assert main(["eval", str(result.path), "--data", str(file), "--json"]) == 0
    scores = json.loads(capsys.readouterr().out)
    loss = plain_loss(AutoModelForSeq2SeqLM.from_pretrained(best), examples).item()
    assert (
        scores["metrics"] == pytest.approx({"chrf": score, "loss": loss}, 1e-4)
        and loss < scores["base"]["loss"]
    )

    monkeypatch.setattr("sys.stdin", io.StringIO(f"{SKY}\n{'x' * 9000}\n"))
    assert main(["chat", str(result.path)]) == 0
    out, err = capsys.readouterr()
    assert out.splitlines()[0].removesuffix(" [cut at 16 tokens]") == sky and "The message is skipped" in err


def test_exports_answer_as_the_best_model_does(finished, tmp_path):
    path = finished["bart"][1].path
    for number, flags in enumerate((["--merge"], ["--trial", "0"])):
        assert main(["export", str(path), "--to", str(to := tmp_path / str(number)), *flags]) == 0
        assert plain_answer(to, SKY) == plain_answer(path / "best", SKY)


def test_training_goes_on_from_the_best_model_in_full_under_a_guard(models, finished, tmp_path):
    earlier = finished["flan"][1]
    guard = {"data": str(write_jsonl(tmp_path / "guard.jsonl", colour_rows(8, seed=5))), "tolerance": 10}
    study = searched(models, "flan", tmp_path, model=str(earlier.path / "best"), guard=guard)
    result = tunestream.run(study | {"train": {"length": "1k tokens", "method": "full"}}, progress=False)
    assert result.base.test == pytest.approx(earlier.best.test) and "guard_rise" in str(
        result.trials[0].records
    )


def test_a_study_is_compared_with_that_of_a_decoder(finished, model_folder, tmp_path, capsys):
    other = tunestream.run(small_study(model_folder, tmp_path, budget="1x"), progress=False)
    assert main(["compare", str(finished["flan"][1].path), str(other.path)]) == 0
    assert "bits per byte" in capsys.readouterr().out


def test_a_search_of_two_models_and_a_mixture_resumes_exactly(models, tmp_path, monkeypatch):
    more = write_jsonl(tmp_path / "more.jsonl", colour_rows(60, seed=1))
    study = small_study(models["t5"], tmp_path, budget="2x", train={"length": "1k tokens", "batch_size": 4})
    study |= {"model": [str(models["t5"]), str(models["bart"])], "data": [study["data"], str(more)]}
    unbroken = tunestream.run(study | {"out": str(tmp_path / "unbroken")}, progress=False)
    calls, summed_loss = iter(range(10**6)), Seq2Seq.summed_loss

    def interrupted(*arguments):
        if next(calls) == 8:
            raise KeyboardInterrupt
        return summed_loss(*arguments)

    monkeypatch.setattr(Seq2Seq, "summed_loss", interrupted)
    with pytest.raises(KeyboardInterrupt):
        tunestream.run(study, progress=False)
    resumed = tunestream.run(study, progress=False)
    assert len({trial.params["model"] for trial in resumed.trials}) == 2
    assert [trial.curve for trial in resumed.trials] == [trial.curve for trial in unbroken.trials]
