"""Trials that share passes end as they would alone."""

import copy
from collections import Counter
from functools import partial

import pytest
import torch
from tiny import save_tiny_model
from torch.utils._python_dispatch import TorchDispatchMode
from training import DEVICES, Cycle, assert_same_gradients, gradients, network_for, random_examples, shaken

from tunestream.config.hyperparameters import Hyperparameters
from tunestream.finetune.hardware import paying_trials
from tunestream.tasks.classify import Classification
from tunestream.tasks.dpo import DirectPreference
from tunestream.tasks.sft import Supervised
from tunestream.train import shared_pass
from tunestream.train.loop import Run, accumulate_gradient
from tunestream.train.microbatch import MicroBatching
from tunestream.train.shared_pass import SharedPass
from tunestream.train.weights import Weights
from tunestream.workers.turns import Turns, give_way

LABELS = ["yes", "no"]
RECIPES = [
    {"lora_rank": 8, "batch_size": 2, "weight_averaging": 0.25},
    {"lora_rank": 3, "batch_size": 5, "learning_rate": 3e-3, "optimizer": "sgd", "beta": 0.3},
    {"lora_rank": 16, "batch_size": 1, "lora_variant": "rslora", "output_layer_rate": 0.5},
    {"lora_rank": 8, "batch_size": 3, "lora_dropout": 0.2},
    {"lora_rank": 4, "batch_size": 2, "lora_variant": "dora"},
]


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        self.counts[function.overloadpacket.__name__] += 1
        return function(*arguments, **keywords or {})


def trial(task, shared, micro, found, number, recipe):
    """Each has its own data and length. All open alike, as under one system prompt."""
    labels = LABELS if isinstance(task, Classification) else ()
    examples = random_examples(11, number, isinstance(task, DirectPreference), labels)
    with Weights(task.base, Hyperparameters(**{"learning_rate": 1e-3} | recipe), seed=number) as weights:
        run = Run(task, weights, Cycle(examples), micro, length=10**6, seed=number, shared=shared)
        try:
            for _ in zip(range(6 - number % 3), run.updates_until(10**6), strict=False):
                pass
        except ZeroDivisionError:
            found[number] = None
        else:
            found[number] = copy.deepcopy(run.state_dict()) | {"diverged": run.diverged}


def train(task, recipes, *, together, micro=None):
    found, turns, shared = {}, Turns(), SharedPass(task, give_way) if together else None
    for number, recipe in enumerate(recipes):
        run = partial(trial, task, shared, micro or MicroBatching(300), found, number, recipe)
        turns.start(run, takes_turns=together)
    while turns:
        turns.round()
    return found


def assert_same_runs(ours, theirs, tolerance=1e-4):
    for number, alone in theirs.items():
        assert (ours[number]["tokens"], ours[number]["diverged"]) == (alone["tokens"], False)
        curves = (torch.tensor(run["history"]["sums"]) for run in (ours[number], alone))
        torch.testing.assert_close(*curves, rtol=tolerance, atol=tolerance / 10)
        for name, values in alone["weights"].items():
            assert (
                ours[number]["weights"][name] - values
            ).norm() <= 100 * tolerance * values.norm() + 1e-4, name


@pytest.fixture
def passes(monkeypatch):
    """How many trials each shared pass that succeeded had."""
    sizes, one = [], SharedPass._pass
    monkeypatch.setattr(
        SharedPass, "_pass", lambda self, shares, stack: (one(self, shares, stack), sizes.append(len(shares)))
    )
    return sizes


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("kind", "architecture", "checkpointing"),
    [
        (Supervised, "llama", False),
        (Supervised, "gpt_neox", True),
        (DirectPreference, "gpt2", False),
        (Classification, "llama", False),
        (Classification, "bert", True),
    ],
)
def test_each_trial_ends_as_it_would_alone(tmp_path, passes, kind, architecture, checkpointing, device):
    folder = save_tiny_model(tmp_path, architecture)
    task = kind(network_for(folder, LABELS if kind is Classification else (), device=device))
    recipes, micro = [each | {"head_init": "probe"} for each in RECIPES], MicroBatching(300, checkpointing)
    alone = train(task, recipes, together=False, micro=micro)
    assert_same_runs(train(task, recipes, together=True, micro=micro), alone)
    assert max(passes) == 3 and len(passes) >= 5


def test_a_gpu_without_grouped_products_gives_the_same(model_folder, passes, monkeypatch):
    monkeypatch.setattr(shared_pass, "has_grouped_product", lambda *_: False)
    task = Supervised(network_for(model_folder))
    assert_same_runs(train(task, RECIPES[:3], together=True), train(task, RECIPES[:3], together=False))
    assert max(passes) == 3


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_in_16_bits_the_curves_differ_by_rounding(model_folder, passes, dtype, device):
    task = Supervised(network_for(model_folder, dtype=dtype, device=device))
    assert_same_runs(*(train(task, RECIPES[:3], together=together) for together in (True, False)), 1e-2)
    assert max(passes) == 3


def test_a_model_with_dropout_or_with_trained_embeddings_takes_turns_and_ends_the_same(
    tmp_path, model_folder, passes
):
    with_rows = network_for(model_folder)
    with_rows.train_rows_of([5, 6])
    for base in (network_for(save_tiny_model(tmp_path, "gpt2")), with_rows):
        task = Supervised(base)
        assert_same_runs(train(task, RECIPES[:2], together=True), train(task, RECIPES[:2], together=False), 0)
    assert not passes


def test_a_trial_diverges_or_fails_alone(model_folder, passes):
    class Failing(Supervised):
        def summed_loss(self, examples, hparams):
            return super().summed_loss(examples, hparams) * (1 / (hparams.beta != 9))

    task = Failing(network_for(model_folder))
    recipes = [RECIPES[0], {"learning_rate": 1e30, "max_grad_norm": 0}, {"beta": 9}, RECIPES[1]]
    together, alone = (train(task, recipes, together=together) for together in (True, False))
    assert together[1]["diverged"] and together[2] is None and 3 in passes
    assert_same_runs(together, {number: alone[number] for number in (0, 3)})


def test_a_pass_that_keeps_failing_is_given_up_aloud(model_folder, monkeypatch, caplog):
    tries = []
    monkeypatch.setattr(shared_pass, "_MOST_FAILURES", 2)
    monkeypatch.setattr(SharedPass, "_pass", lambda *_: tries.append(1) or 1 / 0)
    task = Supervised(network_for(model_folder))
    assert_same_runs(*(train(task, RECIPES[:2], together=together) for together in (True, False)))
    assert len(tries) == 2 and caplog.text.count("keep failing") == 1 and "ZeroDivisionError" in caplog.text


def test_no_empty_group_reaches_the_grouped_product(model_folder, monkeypatch):
    least, product = [], torch.nn.functional.grouped_mm

    def watched(rows, weights, offs):
        least.append(offs.diff(prepend=offs.new_zeros(1)).min())
        return product(rows, weights, offs=offs)

    monkeypatch.setattr(torch.nn.functional, "grouped_mm", watched)
    for tokens in (64, 9999):
        train(Supervised(network_for(model_folder)), RECIPES[:3], together=True, micro=MicroBatching(tokens))
    assert min(least) > 0


def test_eight_trials_take_at_most_twice_the_operations_of_one(tmp_path, monkeypatch):
    """On the path that a GPU takes: 16 bits, and none of the CPU's kernels."""
    task = Supervised(network_for(save_tiny_model(tmp_path, num_hidden_layers=16), dtype="bfloat16"))
    monkeypatch.setattr(task.base.forward, "_span_tokens", 10**6)  # A GPU attends in one call.

    def operations(count):
        turns, shared, recipe = Turns(), SharedPass(task, give_way), Hyperparameters(batch_size=1)

        def endless(seed):
            with Weights(task.base, recipe, seed) as weights:
                examples = Cycle(random_examples(3, seed))
                run = Run(task, weights, examples, MicroBatching(9999), length=10**6, seed=0, shared=shared)
                list(run.updates_until(10**6))

        for seed in range(count):
            turns.start(partial(endless, seed), takes_turns=True)
        for _ in range(2):
            turns.round()
        with Operations() as counted:
            turns.round()
        turns.close()
        return counted.counts.total()

    assert operations(8) <= 2 * operations(1)


def test_adapters_are_cast_at_once_and_get_the_gradient_of_their_own_casts(tmp_path):
    base, batch = (
        network_for(save_tiny_model(tmp_path, num_hidden_layers=4), dtype="bfloat16"),
        random_examples(6),
    )
    with shaken(base, output_layer_rate=0.5) as weights:
        with Operations() as each:
            Supervised(base).backward(batch, weights, MicroBatching(200))
        expected = gradients(weights)
        with Operations() as once:
            accumulate_gradient(Supervised(base), weights, batch, MicroBatching(200))
        assert_same_gradients(gradients(weights), expected, 1e-2)
    parts = len(MicroBatching(200).cut(batch, packed=True))
    assert each.counts["_to_copy"] - once.counts["_to_copy"] == parts * 2 * len(weights.parameters)


def test_auto_takes_as_many_trials_as_keep_the_device_busy_and_fit():
    assert [paying_trials(share, 99, 1) for share in (0.5, 1.4, 2, 4, 50)] == [1, 1, 3, 6, 8]
    assert [paying_trials(50, 2.9, 1), paying_trials(50, 0.4, 1), paying_trials(50, 99, 4)] == [2, 1, 2]
    assert [paying_trials(50, 99, 1, runs) for runs in (3, 10)] == [1, 8]
