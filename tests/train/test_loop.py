import copy

import pytest
import torch
from tiny import save_tiny_model
from training import Cycle, assert_same_gradients, gradients, network_for, random_examples

from tunestream.config.hyperparameters import Hyperparameters
from tunestream.tasks.classify import Classification
from tunestream.tasks.dpo import DirectPreference
from tunestream.tasks.sft import Supervised
from tunestream.train.history import MOST_POINTS, History
from tunestream.train.loop import Run, learning_rate_at
from tunestream.train.memory import Footprint
from tunestream.train.microbatch import MicroBatching
from tunestream.train.weights import Weights

RECIPE = Hyperparameters(learning_rate=1e-2, batch_size=3, lora_rank=4, lora_dropout=0.1, weight_decay=0.1)
LABELS = ["yes", "no"]


def train(task, examples, marks, state=None, recipe=RECIPE, micro=None):
    with Weights(task.base, recipe, seed=0) as weights:
        run = Run(task, weights, Cycle(examples), micro or MicroBatching(150), length=2000, seed=0)
        if state:
            run.load_state_dict(state)
        for mark in marks:
            list(run.updates_until(mark))
        return copy.deepcopy(run.state_dict()) | {"gradients": gradients(weights), "diverged": run.diverged}


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    """It has dropout of its own, and ties its head to its embedding."""
    return save_tiny_model(tmp_path_factory.mktemp("gpt2"), "gpt2")


def task_and_examples(folder, kind, method):
    labels = LABELS if kind is Classification else ()
    examples = random_examples(11, pairs=kind is DirectPreference, labels=labels)
    return kind(network_for(folder, labels, method=method)), examples


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("kind", [Supervised, DirectPreference, Classification])
def test_a_paused_trial_ends_with_the_same_weights_as_an_unbroken_one(gpt2, kind, method):
    unbroken, state = train(*task_and_examples(gpt2, kind, method), [2000]), None
    for mark in (10, 700, 1250, 2000):
        torch.rand(mark)
        state = train(*task_and_examples(gpt2, kind, method), [mark], state)
        assert state["tokens"] <= mark
    assert state["updates"] == unbroken["updates"] > 3
    assert all(state["weights"][name].equal(values) for name, values in unbroken["weights"].items())


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("kind", [Supervised, DirectPreference, Classification])
def test_no_trial_leaves_anything_behind_in_the_base_model(gpt2, kind, method):
    task, examples = task_and_examples(gpt2, kind, method)
    model = task.base.model
    before = copy.deepcopy(model.state_dict())
    first = train(task, examples, [600])
    assert train(
        task,
        examples,
        [2000],
        recipe=Hyperparameters(learning_rate=1e30, batch_size=1, lora_rank=9, max_grad_norm=0),
    )["diverged"]
    with pytest.raises(TypeError):
        train(task, examples, [600, None])
    assert all(values.equal(before[name]) for name, values in model.state_dict().items())
    assert not any(weight.requires_grad or weight.grad is not None for weight in model.parameters())
    assert not any("forward" in vars(module) or module._forward_hooks for module in model.modules())
    torch.testing.assert_close(train(task, examples, [600])["weights"], first["weights"], rtol=0, atol=0)


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("optimizer", ["adamw", "muon", "sgd"])
def test_each_optimiser_learns_and_resumes_exactly_also_past_the_schedules_end(gpt2, optimizer, method):
    changes = {"optimizer": optimizer, "weight_averaging": 0.25, "schedule": "constant", "lora_dropout": 0}
    recipe, state = (
        RECIPE.model_copy(update=changes | {"learning_rate": 0.1 if optimizer == "sgd" else 3e-3}),
        None,
    )
    task, examples = task_and_examples(gpt2, Supervised, method)
    unbroken = train(task, examples[:3], [4500], recipe=recipe)
    for mark in (700, 2000, 4500):
        state = train(task, examples[:3], [mark], state, recipe=recipe)
    for part in ("weights", "average"):
        torch.testing.assert_close(state[part], unbroken[part], rtol=0, atol=0)
    losses = [point[2] for point in state["history"]["sums"]]
    assert state["history"] == unbroken["history"] and losses[-1] < losses[0]


def test_the_average_is_over_the_latest_share_of_the_updates(model_folder):
    task, seen = Supervised(network_for(model_folder)), []
    with Weights(task.base, RECIPE.model_copy(update={"weight_averaging": 0.5}), seed=0) as weights:
        run = Run(task, weights, Cycle(random_examples(9)), MicroBatching(150), length=2000, seed=0)
        name = next(iter(weights.parameters))
        seen = [weights.parameters[name].detach().clone() for _ in run.updates_until(2000)]
    # At a half, each update counts in proportion to its number.
    expected = sum(number * values for number, values in enumerate(seen, 1)) / sum(range(len(seen) + 1))
    torch.testing.assert_close(run.average[name], expected)


def test_a_long_history_stays_small_and_keeps_its_means():
    history = History()
    for update in range(1, 10_001):
        history.add(10 * update, float(update), 1.0, 0.5)
    points = history.points()
    assert MOST_POINTS / 2 <= len(points) <= MOST_POINTS and points[-1][0] == 100_000
    assert points[0] == (1280, {"loss": 64.5, "grad_norm": 1.0, "learning_rate": 0.5})


def test_the_last_batch_is_cut_to_fit_the_run(model_folder):
    examples = random_examples(50)
    state = train(
        Supervised(network_for(model_folder)),
        examples,
        [2000],
        recipe=Hyperparameters(learning_rate=1e-3, batch_size=20),
    )
    used = state["position"]["position"]
    assert used % 20 and state["tokens"] == sum(map(len, examples[:used]))
    assert state["tokens"] <= 2000 < state["tokens"] + len(examples[used])


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [("linear", [0.5, 1, 0.75, 0]), ("cosine", [0.5, 1, 0.853553, 0]), ("constant", [0.5, 1, 1, 1])],
)
def test_the_schedule_spans_the_full_run(schedule, rates):
    recipe = Hyperparameters(learning_rate=1.0, warmup=0.2, schedule=schedule)
    assert [learning_rate_at(recipe, p) for p in (0.1, 0.2, 0.4, 1)] == pytest.approx(rates, abs=1e-6)


class Cramped(Supervised):
    """Fails in the second micro-batch, so that half a gradient has already been added up."""

    def __init__(self, network, room):
        super().__init__(network)
        self.room, self.calls = room, 0

    def summed_loss(self, examples, recipe):
        self.calls += 1
        if self.calls > 1 and sum(map(len, examples)) > self.room:
            torch.empty(2**60, dtype=torch.uint8)
        return super().summed_loss(examples, recipe)


def test_out_of_memory_means_smaller_micro_batches_and_the_same_gradient(model_folder):
    network, examples, recipe = (
        network_for(model_folder),
        random_examples(12),
        Hyperparameters(learning_rate=1e-3, batch_size=12),
    )
    mark, micro = sum(map(len, examples)), MicroBatching(400)
    cramped = train(Cramped(network, 120), examples, [mark], recipe=recipe, micro=micro)
    assert micro.tokens <= 120 and cramped["updates"] == 1
    assert_same_gradients(
        cramped["gradients"], train(Supervised(network), examples, [mark], recipe=recipe)["gradients"]
    )


def test_out_of_memory_at_the_smallest_micro_batch_is_an_error(model_folder):
    micro = MicroBatching(400)
    with pytest.raises(RuntimeError, match="allocate memory"):
        train(Cramped(network_for(model_folder), 0), random_examples(12), [2000], micro=micro)
    assert micro.checkpointing


def test_less_memory_means_smaller_micro_batches_and_then_checkpointing():
    footprint = Footprint(model=0, trained=2**26, layers=32, layer_per_token=2**18, rest_per_token=2**16)
    roomy, tight, cramped = (footprint.micro_batching(gb * 2**30, 1024, on_cpu=False) for gb in (64, 16, 4))
    assert roomy.tokens > tight.tokens and not tight.checkpointing and cramped.checkpointing
    assert footprint.peak(cramped, 1024) < 4 * 2**30


def test_reference_log_probabilities_are_computed_once_a_study(model_folder, tmp_path):
    network, pairs = network_for(model_folder), random_examples(11, pairs=True)
    untrained_passes = []
    network.model.base_model.register_forward_hook(
        lambda *_: untrained_passes.append(1) if not torch.is_grad_enabled() else None
    )
    for _process in range(2):
        task = DirectPreference(network, folder=tmp_path)
        for rate in (1e-3, 1e-2):
            train(task, pairs, [2000], recipe=Hyperparameters(learning_rate=rate))
    assert len(untrained_passes) == len(pairs)


def test_an_example_longer_than_the_rest_of_the_run_does_not_end_it_early(model_folder):
    examples = [*random_examples(1, opening=300), *random_examples(30)]
    network = network_for(model_folder)
    with Weights(network, RECIPE, seed=0) as weights:
        run = Run(Supervised(network), weights, Cycle(examples), MicroBatching(150), length=300, seed=0)
        list(run.updates_until(300))
    assert 250 < run.tokens <= 300
