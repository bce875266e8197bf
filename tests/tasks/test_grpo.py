"""Training with rewards: its loss against TRL's, its samples, its rewards, and whole studies."""

import itertools
import json
import re
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from tiny import colour_rows, save_tiny_model, write_jsonl
from training import DEVICES, assert_same_gradients, gradients, gradients_of, shaken
from transformers import AutoTokenizer

import tunestream
from tunestream.cli import main
from tunestream.config.load import load_study
from tunestream.errors import InputError
from tunestream.finetune.context import Choices, TrainingContext
from tunestream.tasks.grpo import GroupRelative
from tunestream.tasks.language.generation import Sampling, continuations
from tunestream.tasks.rewards.functions import Answer, Judge
from tunestream.train.loop import accumulate_gradient
from tunestream.train.microbatch import MicroBatching

REWARDS = """
def letters(answer):
    return sum(character in "abcdefghijklm" for character in answer) / max(1, len(answer))

def short(completions, **kwargs):
    return [-len(text) / 100 for text in completions]
"""


def chats(count):
    return [
        {"prompt": [{"role": "user", "content": row["prompt"] + " Tell me." * (i % 3)}], "level": i}
        for i, row in enumerate(colour_rows(count))
    ]


def context_for(model, rows, folder, device="cpu", **keys):
    data = str(write_jsonl(folder / "rows.jsonl", rows))
    study = {"model": str(model), "data": data, "device": device, "metric": {"max_new_tokens": 5}}
    study = load_study(study | {"train": {"dtype": "float32"}} | keys)
    return TrainingContext(study, Choices(128, micro_batch={"tokens": 150}), None)


def by_level(completions, level, **_):
    """One prompt in three has a flat group."""
    return [len(chat[0]["content"]) * (number % 3) for chat, number in zip(completions, level, strict=True)]


def sometimes(completion_ids, level, **_):
    return [
        ids[0] % 2 if number % 3 == 1 else None for ids, number in zip(completion_ids, level, strict=True)
    ]


@pytest.mark.parametrize(
    ("architecture", "temperature", "kl_weight"),
    [("llama", 1.0, 0.0), ("gemma2", 0.004, 0.5), ("bloom", 0.7, 0.5)],
)
def test_the_loss_and_its_gradient_are_trls(tmp_path, architecture, temperature, kl_weight):
    from datasets import Dataset
    from peft import LoraConfig
    from trl import GRPOConfig, GRPOTrainer

    model = save_tiny_model(tmp_path / "model", architecture)
    context = context_for(model, chats(30), tmp_path, reward=[by_level, {"name": sometimes, "weight": 3}])
    by_kind = {example.parts["row"]["level"] % 3: example for example in context.corpus.sample()}
    prompts, recipe = (
        [*by_kind.values()],
        {"group_size": 4, "temperature": temperature, "kl_weight": kl_weight},
    )
    with shaken(context.base, **recipe) as weights:
        groups = context.task.rollout(prompts, weights, MicroBatching(150), seed=0)
        groups[1].answers[0].ids[2:] = [2]  # Random weights seldom end an answer.
        text = context.encoder.tokenizer.decode(groups[1].answers[0].ids[:2])
        groups[1].answers[0] = groups[1].answers[0]._replace(text=text)
        groups[1].rewards[:] = (judge := context.task._judge).total(judge.each(groups[1].answers))
        loss = accumulate_gradient(context.task, weights, groups, MicroBatching(150))
        ours = gradients(weights)
    assert {group.is_flat for group in groups} == {True, False}

    rows = [prompt.parts["row"] for prompt in prompts]
    settings = {"num_generations": 4, "per_device_train_batch_size": 12, "reward_weights": [1, 3]}
    settings |= {"temperature": temperature, "beta": kl_weight, "use_cpu": True, "bf16": False}
    trainer = GRPOTrainer(
        str(model),
        reward_funcs=[by_level, sometimes],
        args=GRPOConfig(str(tmp_path), disable_dropout=True, report_to="none", **settings),
        train_dataset=Dataset.from_list(rows),
        peft_config=LoraConfig(r=4, lora_alpha=32, target_modules=list(weights.adapters)),
    )
    for name, adapter in weights.adapters.items():
        layer = trainer.model.get_submodule(f"base_model.model.{name}")
        layer.lora_A.default.weight.data, layer.lora_B.default.weight.data = (
            adapter.down.data,
            adapter.up.data,
        )
    sampled = [answer.ids for group in groups for answer in group.answers]
    trainer._generate_single_turn = lambda *_: (sampled, None, None)
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    batch = trainer._generate_and_score_completions([row for row in rows for _ in range(4)])
    (theirs := trainer.compute_loss(trainer.model, batch)).backward()
    assert loss.item() == pytest.approx(theirs.item(), rel=1e-3, abs=1e-6)
    assert_same_gradients(ours, gradients_of(trainer.model), tolerance=1e-3 if temperature < 0.1 else 1e-4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", ["llama", "bloom", "gemma2"])
def test_each_sampled_token_is_its_quantile_of_the_plain_models_distribution(tmp_path, architecture, device):
    folder = save_tiny_model(tmp_path / "model", architecture, max_position_embeddings=20)
    base = context_for(folder, chats(9), tmp_path, device, reward="valid_json").base
    rng, stops = np.random.default_rng(0), range(40)
    prompts = [rng.integers(3, 384, size).astype(np.int32) for size in (5, 17, 9)]
    draws = rng.random((3, 4, 6), np.float32)
    draws[:, 1, :3] = draws[:, 0, :3]
    asked, sampling = [ids for ids in prompts for _ in range(4)], Sampling(0.1, draws.reshape(12, 6))
    answers = continuations(base, asked, 6, list(stops), MicroBatching(50), sampling=sampling)
    assert {len(answer) for answer in answers} >= {3, 6} and answers[0][:3] == answers[1][:3]
    for index, answer in enumerate(answers):
        prompt = prompts[index // 4].tolist()
        with torch.no_grad():
            logits = base.model(torch.tensor([prompt + answer], device=device)).logits[
                0, len(prompt) - 1 : -1
            ]
        shares = (logits.cpu() / 0.1).softmax(-1)
        for token, row, draw in zip(answer, shares, draws[index // 4, index % 4], strict=False):
            assert row[:token].sum() - 1e-3 <= draw <= row[: token + 1].sum() + 1e-3
        assert not set(answer[:-1]) & set(stops)
        assert answer[-1] in stops or len(answer) == min(6, 20 - len(prompt))


def test_a_paused_run_equals_an_unbroken_one_and_counts_generated_tokens(model_folder, tmp_path):
    context = context_for(model_folder, chats(30), tmp_path, reward=by_level)
    params = {"batch_size": 2, "group_size": 3, "learning_rate": 0.01, "kl_weight": 0.1}

    def trained(*marks):
        state = None
        for mark in marks:
            with context.training(params, 200, 0) as (run, _):
                if state:
                    run.load_state_dict(state)
                torch.rand(3)
                list(run.updates_until(mark))
                state = run.state_dict()
        return run

    whole, paused = trained(260), trained(10, 45, 100, 215, 260)
    torch.testing.assert_close(whole.weights.state_dict(), paused.weights.state_dict(), rtol=0, atol=0)
    assert whole.history.points() == paused.history.points() and 230 < whole.tokens <= 260
    assert whole.read == paused.read > whole.tokens
    (tokens, first), *_ = whole.history.points()
    assert tokens == pytest.approx(6 * first["answer_tokens"], abs=0.01) and tokens <= 30


@pytest.mark.parametrize(
    ("row", "keys", "asked", "reference"),
    [
        ({"question": "2+2?", "answer": 4, "label": 0}, {}, "2+2?", "4"),
        ({"prompt": "2+2?", "context": "secret", "score": 0}, {}, "2+2?", None),
        ({"a": 2, "sum": "4"}, {"prompt": "{a}+{a}?", "completion": "{sum}"}, "2+2?", "4"),
        (
            {"messages": [{"role": "user", "content": "2+2?"}, {"role": "assistant", "content": "4"}]},
            {},
            "2+2?",
            "4",
        ),
    ],
)
def test_a_prompt_holds_no_other_column_and_keeps_its_row(
    model_folder, tmp_path, row, keys, asked, reference
):
    context = context_for(model_folder, [row], tmp_path, reward="valid_json")
    source = context.study.data[0].model_copy(update=keys)
    example = context.encoder.for_source(source, [row]).encode([row]).example(0, "rows")
    prompt = f"<|im_start|>user\n{asked}<|im_end|>\n<|im_start|>assistant\n"
    assert context.task_type.texts(context.encoder, example) == {
        "prompt": prompt,
        "reference": reference or "",
    }
    assert (example.parts["row"], example.parts["reference"]) == (row, reference)


def judged(reward, *texts, reference="#### 4", columns=()):
    parts = {"messages": [{"role": "user", "content": "2+2?"}], "reference": reference, "is_chat": False}
    answers = [
        Answer(text, [1], "sums", parts | {"row": {"id": i, "answer": 4}}) for i, text in enumerate(texts)
    ]
    judge = Judge(load_study({"model": "m", "data": "a.csv", "reward": reward}).reward, columns)
    return judge.total(judge.each(answers)).tolist()


def test_rewards_of_each_kind_get_what_they_name():
    async def of_trl(prompts, completions, answer, **kwargs):
        return [
            text == str(right) and prompts[0] == "2+2?"
            for text, right in zip(completions, answer, strict=True)
        ]

    def own(answer, prompt, id, reference, absent=1):
        return len(answer + prompt + reference) + 100 * id * absent

    assert judged(of_trl, "4", "5") == [1, 0] and judged(own, "4", "55") == [11, 112]
    assert judged({"name": "exact_match", "pattern": r"\d+"}, "2+2 is 4.", "4 or 5", "") == [1, 0, 0]
    assert judged(["exact_match", {"name": "valid_json", "weight": 0.5}], " 4", "{}", "{", reference="4") == [
        1.5,
        0.5,
        0,
    ]


def test_a_column_of_another_source_is_none_in_every_batch():
    assert judged(lambda completions, unit, **_: [u is None for u in unit], "4", columns=["unit"]) == [1]
    assert judged(lambda answer, unit: unit is None, "4", columns=["unit"]) == [1]


def test_the_error_of_a_whole_batch_is_shown_with_its_line():
    def in_pairs(completions, **_):
        return np.zeros(len(completions)).reshape(-1, 2).ravel()

    with pytest.raises(InputError, match=r"array of size 3 .*\nIn line \d+: return np.zeros"):
        judged(in_pairs, "a", "b", "c")
    with pytest.raises(InputError, match="a completion is a text"):
        judged(lambda completions, **_: [len(each[0]["content"]) for each in completions], "a")


def backtracks(answer):
    try:
        return bool(re.fullmatch("(a+)+b", "a" * 60 * (answer == "bad")))
    except Exception:
        return 0


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda answer: 1 / (answer != "bad"), "raised ZeroDivisionError"),
        (lambda completions, **_: [1 / (text != "bad") for text in completions], "raised ZeroDivisionError"),
        (lambda answer: {"good": 1}.get(answer), "returned None"),
        (lambda completions, **_: [{"good": 1}.get(text) for text in completions], "returned None"),
        (lambda answer: 1 if answer == "good" else "1", "returned '1'"),
        (lambda answer: 1 if answer == "good" else np.nan, "returned nan"),
        (lambda answer: answer == "good" or time.sleep(60), "took longer than 0.2 s"),
        (backtracks, "took longer than 0.2 s"),
    ],
)
def test_a_faulty_reward_is_named_with_the_row_and_the_answer(function, cause):
    with pytest.raises(InputError, match=rf"(?s){cause}.*of sums: {{'id': 1.*The answer: 'bad'"):
        judged({"name": function, "timeout": 0.2}, "good", "bad", "good")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--task", "grpo"], "reward is missing"),
        (["--reward", "exact"], "exact_match"),
        (["--reward", "valid_json", "--task", "sft"], "takes none"),
        (["--reward", "rewards:lacking"], 'no function "lacking"'),
        (["--reward", "rewards:misspelt", "metric.max_new_tokens=1"], 'Did you mean "completion"'),
        (["--reward", "exact_match", "metric.max_new_tokens=1"], "no group's rewards differ, in 128 groups"),
    ],
)
def test_a_study_that_cannot_learn_is_refused(project, capsys, arguments, message):
    Path("rewards.py").write_text("def misspelt(answer, compleiton): ...")
    assert main([*project, *arguments]) == 2
    assert message in capsys.readouterr().err


@pytest.fixture
def project(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "colours.jsonl", colour_rows(80))
    Path("rewards.py").write_text(REWARDS)
    return ["run", "--model", str(model_folder), "--data", "colours.jsonl", "--out", "study", "device=cpu"]


SHORT = ["metric.max_new_tokens=3", "train.length=1500 tokens", "search.learning_rate={prior: 0.02}"]


def test_a_study_learns_and_its_model_serves_every_command(project, capsys):
    rewards = ["--reward", "rewards:letters", "--reward", "rewards:short"]
    loose = "train.kl_weight=0.05"  # The base model's weights are random.
    assert main([*project, *rewards, *SHORT, loose, "--budget", "2500 tokens"]) == 0
    result = tunestream.load("study")
    assert result.best.test > result.base.test + 0.3 and 1400 < result.tokens <= 2500
    page = Path("study/report.html").read_text()
    shown = (
        "reward/letters",
        "reward/short",
        "tokens in an answer",
        "share of groups",
        "best-rewarded answers",
    )
    assert all(words in page for words in shown)

    capsys.readouterr()
    assert main(["eval", "study", "--data", "colours.jsonl", "--predictions", "scored.jsonl"]) == 0
    assert "reward/letters" in capsys.readouterr().out
    scored = [json.loads(line) for line in Path("scored.jsonl").read_text().splitlines()]
    by_hand = [
        sum(c in "abcdefghijklm" for c in r["answer"]) / len(r["answer"]) - len(r["answer"]) / 100
        for r in scored
    ]
    assert np.mean(by_hand) == pytest.approx((result.best.test + result.best.validation) / 2)

    [asked] = re.findall("user\n(.*?)<", scored[0]["prompt"])
    assert [row["prediction"] for row in result.predict([{"prompt": asked}])] == [scored[0]["answer"]]

    assert main(["run", "study/best/study.yaml", "--out", "again"]) == 0
    assert tunestream.load("again").best.test == result.best.test
    further = ["--model", "study/best", "--data", "colours.jsonl", "--out", "further", "--budget", "1x"]
    assert main(["run", *further, *rewards, SHORT[0], "train.length=200 tokens", "train.temperature=5"]) == 0
    assert tunestream.load("further").base.test == result.best.test


def test_a_mended_reward_loses_no_work_and_a_changed_one_is_refused(project, capsys):
    fails = "import itertools\ncalls = itertools.count()\n" + REWARDS.replace(
        "    return sum", "    assert next(calls) < 400\n    return sum"
    )
    Path("rewards.py").write_text(fails)
    command = [*project, "--reward", "rewards:letters", *SHORT, "--budget", "2x"]
    assert main(command) == 2 and "AssertionError" in capsys.readouterr().err
    finished = tunestream.load("study").segments
    Path("rewards.py").write_text(REWARDS.replace("return sum", "return 2 * sum"))
    assert main(command) == 2 and "it was edited" in capsys.readouterr().err
    Path("rewards.py").write_text(REWARDS)
    assert main(command) == 0
    assert finished and tunestream.load("study").segments[: len(finished)] == finished


@pytest.mark.parametrize(("slope", "epochs"), [(0, 3), (0.01, 5)])
def test_a_trial_whose_greedy_score_is_flat_goes_on_while_its_sampled_reward_rises(
    project, monkeypatch, slope, epochs
):
    updates = itertools.count()
    monkeypatch.setattr(GroupRelative, "_rewards", lambda _, outputs: np.zeros((len(outputs.examples), 1)))
    monkeypatch.setattr(
        GroupRelative, "batch_statistics", lambda *_: {"reward": slope * next(updates), "flat_groups": 0}
    )
    fixed = ["train.learning_rate=0.001", "train.kl_weight=0", "train.batch_size=8", "train.group_size=2"]
    settings = [*fixed, "metric.max_new_tokens=2", "search.length={low: 1 epoch, high: 5 epochs}"]
    assert main([*project, "--reward", "rewards:letters", *settings, "--budget", "6x"]) == 0
    assert tunestream.load("study").trials[0].curve[-1][0] == 100 * epochs


def test_held_out_answers_keep_their_stop_token_and_a_tie_keeps_the_whole_run(
    project, model_folder, monkeypatch
):
    eos = AutoTokenizer.from_pretrained(model_folder).eos_token_id
    Path("rewards.py").write_text(
        f"def ends(completion_ids, **_): return [ids[-1] == {eos} for ids in completion_ids]"
    )

    def continuations(model, prompts, *_, sampling=None):
        return [[70, 71 if sampling and index % 2 else eos] for index in range(len(prompts))]

    monkeypatch.setattr("tunestream.tasks.language.generation.continuations", continuations)
    assert main([*project, "--reward", "rewards:ends", "--budget", "2x"]) == 0
    result = tunestream.load("study")
    assert result.base.test == result.best.test == 1
    assert result.trials[0].curve[0][0] < 100 and result.default.epochs == pytest.approx(1, abs=0.1)


def test_a_trial_stops_once_no_groups_rewards_differ(project):
    Path("rewards.py").write_text(
        "def small(completion_ids, **_): return [ids[0] < 200 for ids in completion_ids]"
    )
    settings = ["metric.max_new_tokens=1", "train.length=9000 tokens", "train.learning_rate=0.05"]
    assert (
        main(
            [
                *project,
                "--reward",
                "rewards:small",
                *settings,
                "train.method=full",
                "train.kl_weight=0",
                "--budget",
                "1x",
            ]
        )
        == 0
    )
    result = tunestream.load("study")
    assert "no group's rewards differ" in result.trials[0].cause and result.tokens < 4000
