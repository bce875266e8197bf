"""A cheap objective whose value depends on every step, on saved state and on the random stream."""

import random
import time

import psutil

import tunestream

SPACE = {"x": {"low": 0.0, "high": 1.0, "prior": 0.9}, "y": {"low": 0.0, "high": 1.0, "prior": 0.5}}
STEPS = 20


def walk(trial, each_step=lambda trial, step: None, ballast=0):
    state = {"sum": 0.0, "steps": [], "ballast": bytes(ballast)}
    for step in trial.steps(state=state):
        each_step(trial, step)
        state["sum"] += random.random()
        state["steps"].append(step)
    assert state["steps"] == list(range(trial.stop))
    return (trial.params["x"] - 0.3) ** 2 + (trial.params["y"] - 0.6) ** 2 + 1 / (1 + state["sum"])


def unbroken_value(params, seed=0, steps=STEPS):
    rng, total = random.Random(seed), 0.0
    for _ in range(steps):
        total += rng.random()
    return (params["x"] - 0.3) ** 2 + (params["y"] - 0.6) ** 2 + 1 / (1 + total)


def tune(objective=walk, space=SPACE, **settings):
    return tunestream.tune(objective, space, **{"steps": STEPS, "budget": "6x"} | settings)


def history(result):
    """All that two runs of one study must agree in."""
    return [(t.params, t.state, t.curve) for t in result.trials], result.best, result.steps_spent


def interrupt_at(call, objective=walk):
    """`objective`, with a Ctrl-C at the start of that call, counted from 1."""
    calls = []

    def interrupted(trial):
        calls.append(trial.number)
        if len(calls) == call:
            raise KeyboardInterrupt
        return objective(trial)

    return interrupted


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return value


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def overfitting_loss(progress):
    return 1 + abs(progress - 40) / 100


def overfits(trial):
    state = {"progress": 0.0}
    for _ in trial.steps(state=state):
        state["progress"] += trial.params["rate"]
    return overfitting_loss(state["progress"])
