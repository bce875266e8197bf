"""A trial that is paused after every step equals one that never is."""

import random
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from tunestream import InputError
from tunestream.workers.execution import execute
from tunestream.workers.messages import Job, Saved


def run(objective, stops, checkpoint=None, events=None, **job):
    for stop in stops:
        listener = (events if events is not None else []).append
        outcome = execute(objective, Job(0, {}, 7, stop, stops[-1], checkpoint, **job), listener)
        assert outcome.cause is None, outcome.cause
        checkpoint = outcome.checkpoint
    return outcome.value


def assert_pauses_change_nothing(objective, **job):
    assert run(objective, range(1, 10), **job) == run(objective, [9], **job)


def network():
    return torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 1))


def descend(model, optimizer, batch):
    model(batch + random.random() + np.random.random()).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("on_disk", [False, True])
def test_model_optimiser_schedule_and_random_state_go_on_and_evaluation_shifts_nothing(
    plain, on_disk, tmp_path
):
    def objective(trial):
        model = network()
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, trial.total_steps)
        for _ in trial.steps(model=model, optimizer=optimizer, schedule=schedule):
            descend(model, optimizer, torch.randn(4, 3))
            schedule.step()
        return model(torch.randn(5, 3)).sum() + random.random()

    assert_pauses_change_nothing(objective, plain=plain, folder=tmp_path if on_disk else None)


def test_a_stateful_loader_goes_on_although_iter_draws_a_random_number():
    def objective(trial):
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        data = StatefulDataLoader(torch.randn(80, 3), batch_size=4, shuffle=True)
        for _, batch in zip(trial.steps(model=model, optimizer=optimizer, data=data), data, strict=False):
            descend(model, optimizer, batch)
        return model.eval()(torch.ones(3))

    assert_pauses_change_nothing(objective)


@pytest.mark.parametrize("own_generator", [False, True])
@pytest.mark.parametrize("step", ["batch", "epoch"])
def test_a_stateful_loader_goes_on_over_many_epochs(step, own_generator):
    def objective(trial):
        generator = torch.Generator().manual_seed(1) if own_generator else None
        loader = StatefulDataLoader(torch.arange(6.0), batch_size=2, shuffle=True, generator=generator)
        endless, seen = (batch for _ in range(99) for batch in loader), []
        for _ in trial.steps(loader=loader, seen=seen):
            seen += [batch[0] + torch.rand(()) for batch in (loader if step == "epoch" else [next(endless)])]
        return sum(seen)

    assert_pauses_change_nothing(objective)


@dataclass
class Tally:
    total: float = 0.0
    rng: random.Random = field(default_factory=lambda: random.Random(1))


@dataclass(slots=True)
class Slotted:
    total: float = 0.0


def add_to(value, amount):
    value.total += amount
    return value.total


@pytest.mark.parametrize(
    ("make", "advance"),
    [
        (list, lambda v: v.append(1) or len(v)),
        (set, lambda v: v.add(len(v)) or len(v)),
        (Counter, lambda v: v.update("a") or v["a"]),
        (lambda: defaultdict(lambda: [0]), lambda v: v["a"].append(1) or len(v["a"])),
        (lambda: deque(maxlen=4), lambda v: v.append(random.random()) or sum(v)),
        (lambda: np.zeros(2), lambda v: np.add(v, 1, out=v).sum()),
        (lambda: torch.zeros(2), lambda v: v.add_(1).sum()),
        (lambda: random.Random(3), lambda v: v.random()),
        (lambda: np.random.default_rng(3), lambda v: v.random()),
        (lambda: np.random.RandomState(3), lambda v: v.random()),
        (lambda: torch.Generator().manual_seed(3), lambda v: torch.rand(1, generator=v)),
        (lambda: iter(range(100)), next),
        (Tally, lambda v: add_to(v, v.rng.random())),
        (Slotted, lambda v: add_to(v, 1)),
        (lambda: {"scale": lambda x: x + 1, "n": 0}, lambda v: v.update(n=v["scale"](v["n"])) or v["n"]),
    ],
)
def test_an_object_without_state_dict_is_pickled_and_restored_in_place(make, advance):
    def objective(trial):
        value = make()
        return [advance(value) for _ in trial.steps(value=value, nothing=None)][-1]

    assert_pauses_change_nothing(objective)


def test_links_between_the_objects_survive():
    def objective(trial):
        class Learner:
            pass

        models, learner, scale = [network(), network()], Learner(), torch.ones(1, requires_grad=True)
        head = learner.head = torch.nn.Linear(1, 1)
        learner.models = models
        optimizer = torch.optim.Adam([scale, *(p for m in (*models, head) for p in m.parameters())], lr=0.1)

        def model(batch):
            return head(models[0](batch) + models[1](batch)) * scale

        for _ in trial.steps(models=models, learner=learner, scale=scale, optimizer=optimizer):
            descend(model, optimizer, torch.randn(4, 3))
        assert learner.models is models
        return model(torch.ones(3))

    assert_pauses_change_nothing(objective)


def test_objects_are_restored_at_the_call_and_saved_when_the_objective_returns():
    def objective(trial):
        state = {"calls": 0}
        steps = trial.steps(state=state)
        assert state["calls"] == trial.start
        assert list(steps) == [trial.start]
        state["calls"] += 1
        return state["calls"]

    assert run(objective, [1, 2, 3]) == 3


def test_leaving_the_loop_at_its_last_step_is_no_fault():
    def objective(trial):
        for step in trial.steps():
            value = random.random()
            if step == trial.stop - 1:
                break
        return value + random.random()

    assert_pauses_change_nothing(objective)


def test_every_save_inside_a_segment_is_a_place_to_go_on_from():
    def objective(trial):
        trial.autosave(0)
        state = {"parts": 0, "sum": 0.0}
        for step in trial.steps(state=state):
            while state["parts"] < 2 * (step + 1):
                state["parts"], state["sum"] = state["parts"] + 1, state["sum"] + random.random()
                trial.save_if_due()
        return state["sum"]

    events = []
    whole = run(objective, [4], events=events)
    saves = [event.checkpoint for event in events if isinstance(event, Saved)]
    assert [save.step for save in saves] == [0, 0, 1, 1, 1, 2, 2, 2, 3, 3, 3]
    assert {run(objective, [4], save) for save in saves} == {whole}


@pytest.mark.parametrize("wrap", [lambda loader: loader, iter, lambda loader: {"train": loader}])
def test_a_plain_data_loader_is_refused(wrap):
    with pytest.raises(InputError, match="StatefulDataLoader"):
        run(lambda trial: len(list(trial.steps(data=wrap(DataLoader(range(9)))))), [1, 2])
