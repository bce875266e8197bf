"""An objective that forgets to pass some of its state is refused, and no other is."""

import copy

import numpy as np
import pytest
import torch
from sklearn.linear_model import SGDRegressor
from sklearn.preprocessing import StandardScaler

import tunestream
from tunestream.workers.execution import execute
from tunestream.workers.messages import Job

X = torch.linspace(-1, 1, 24).reshape(8, 3)


@pytest.fixture
def refusals_of():
    def paused(objective, stops=(1, 4, 10, 12)):
        saved = None
        for stop in stops:
            try:
                outcome = execute(objective, Job(0, {}, 0, stop, stops[-1], saved), print)
            except tunestream.InputError as error:
                return [str(error)]
            assert outcome.value is not None, outcome.cause
            saved = outcome.checkpoint
        return []

    return paused


def build(optimiser=torch.optim.Adam):
    net = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, 1))
    return net, optimiser(net.parameters(), lr=0.01)


def update(net, opt):
    opt.zero_grad()
    (loss := (net(X) - 1).square().mean()).backward()
    opt.step()
    return loss.item()


def passing(names, optimiser=torch.optim.Adam, every=1):
    def objective(trial):
        net, opt = build(optimiser)
        decay = torch.optim.lr_scheduler.LambdaLR(opt, lambda step: 1 / (1 + step))
        objects = {"net": net, "opt": opt, "decay": decay}
        for step in trial.steps(**{name: objects[name] for name in names.split()}):
            loss = update(net, opt)
            if (step + 1) % every == 0:
                decay.step()
        return loss

    return objective


@pytest.mark.parametrize(
    ("passed", "missing"),
    [
        ("opt decay", "`net`"),
        ("net decay", "`opt`"),
        ("net opt", "`decay`"),
        ("", "`net`, `opt` and `decay`"),
    ],
)
def test_what_is_forgotten_is_named(passed, missing, refusals_of):
    [refusal] = refusals_of(passing(passed))
    assert f"starts {missing} over" in refusal


def forgets_an_estimator(trial):
    fitted = SGDRegressor()
    for _ in trial.steps():
        fitted.partial_fit(X.numpy(), np.ones(8))
    return 0.0


def forgets_an_array(trial):
    w = np.ones(3)
    for _ in trial.steps():
        w *= 0.9
    return w.sum()


def forgets_an_array_that_it_replaces(trial):
    w = np.ones(3)
    for _ in trial.steps():
        w = w * 0.9
    return w.sum()


def replaces_an_array(trial):
    w = np.ones(3)
    for _ in trial.steps(w=w):
        w = w * 0.9
    return w.sum()


def forgets_a_head(trial):
    body, head = torch.nn.Linear(3, 4), torch.nn.Linear(4, 1)
    opt = torch.optim.SGD([*body.parameters(), *head.parameters()], lr=0.1)
    for _ in trial.steps(model=body):
        loss = update(lambda x: head(body(x)), opt)
    return loss


def forgets_an_optimiser_that_accumulates(trial):
    net, opt = build()
    for step in trial.steps(net=net):
        if step % 5 == 4:
            update(net, opt)
    return 0.0


def hides_them_in_a_pair(trial):
    pair = build()
    for _ in trial.steps(log=[]):
        loss = update(*pair)
    return loss


@pytest.mark.parametrize(
    ("objective", "words"),
    [
        (forgets_an_estimator, "`fitted`"),
        (forgets_an_array, "`w`"),
        (forgets_an_array_that_it_replaces, "`w`"),
        (replaces_an_array, "`w`"),
        (forgets_a_head, "`head`"),
        (hides_them_in_a_pair, "`pair.0` and `pair.1`"),
    ],
)
def test_other_state_that_starts_over_is_noticed(objective, words, refusals_of):
    [refusal] = refusals_of(objective)
    assert f"starts {words} over" in refusal


def test_an_optimiser_that_updates_seldom_is_watched_long_enough(refusals_of):
    [refusal] = refusals_of(forgets_an_optimiser_that_accumulates, stops=(10, 20, 30))
    assert "starts `opt` over" in refusal


def offsets_its_schedule(trial):
    net, opt = build()
    decay = torch.optim.lr_scheduler.LambdaLR(opt, lambda step: 1 / (1 + trial.start + step))
    for _ in trial.steps(net=net, opt=opt):
        loss = update(net, opt)
        decay.step()
    return loss


def scales_each_batch(trial):
    fitted, scaler = SGDRegressor(), StandardScaler()
    for _ in trial.steps(fitted=fitted):
        fitted.partial_fit(scaler.fit_transform(X.numpy()), np.ones(8))
    return 0.0


def saves_by_hand(trial):
    (net, opt), state = build(), {}
    steps = trial.steps(state=state)
    if state:
        net.load_state_dict(state["net"])
        opt.load_state_dict(state["opt"])
    for _ in steps:
        loss = update(net, opt)
    state.update(copy.deepcopy({"net": net.state_dict(), "opt": opt.state_dict()}))
    return loss


def has_an_inner_loop(trial):
    state = {"sum": 0.0}
    for _ in trial.steps(state=state):
        torch.manual_seed(0)
        net, opt = build()
        state["sum"] += update(net, opt) + update(net, opt)
    return state["sum"]


def resets_a_scratch_model(trial):
    net, opt = build(torch.optim.SGD)
    start = copy.deepcopy(net.state_dict())
    for _ in trial.steps(net=net):
        net.load_state_dict(start)
        loss = update(net, opt)
    return loss


def restarts_its_optimiser(trial):
    net, opt = build()
    for step in trial.steps(all={"pair": (net, opt)}):
        if step == 1:
            opt.state.clear()
        loss = update(net, opt)
    return loss


def has_no_state(trial):
    curve, buffer, scores = np.arange(12.0), np.zeros(3), {"loss": np.inf}
    for step in trial.steps():
        buffer[:] = scores["loss"] = curve[step]
    return scores["loss"]


@pytest.mark.parametrize(
    "objective",
    [
        passing("net opt decay"),
        passing("net opt decay", every=5),
        passing("net decay", torch.optim.SGD),
        offsets_its_schedule,
        scales_each_batch,
        saves_by_hand,
        has_an_inner_loop,
        resets_a_scratch_model,
        restarts_its_optimiser,
        has_no_state,
    ],
)
def test_a_sound_objective_is_not_refused(objective, refusals_of):
    assert refusals_of(objective) == []


def test_the_study_has_no_winner_however_often_it_is_run(tmp_path):
    space = {"x": {"low": 0.0, "high": 1.0, "prior": 0.5}}
    for _ in range(2):
        with pytest.raises(tunestream.InputError, match="starts `opt` over"):
            tunestream.tune(passing("net decay"), space, steps=20, budget="5x", out=tmp_path)
        assert tunestream.load(tmp_path).best is None
