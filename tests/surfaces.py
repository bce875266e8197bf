"""Made-up learning curves with known best configurations."""

import math
import random

BOWL = {name: {"low": 0.0, "high": 1.0} for name in "abcd"}


def distance(params):
    return sum((params[name] - best) ** 2 for name, best in zip("abcd", (0.8, 0.3, 0.6, 0.1), strict=True))


def bowl(params, step):
    return distance(params) + 1 / step


BRANIN = {"a": {"low": -5.0, "high": 10.0}, "b": {"low": 0.0, "high": 15.0}}


def branin(params, step):
    a, b = params["a"], params["b"]
    valley = b - 5.1 / (4 * math.pi**2) * a * a + 5 / math.pi * a - 6
    return valley**2 + 10 * (1 - 1 / (8 * math.pi)) * math.cos(a) + 10


FINE_TUNING = {
    "learning_rate": {"low": 2e-5, "high": 5e-3, "log": True, "prior": 3e-4},
    "batch_size": {"choices": [2, 4, 8, 16, 32], "prior": 8},
    "lora_rank": {"choices": [4, 8, 16, 32, 64], "prior": 16},
    "weight_decay": {"low": 0.0, "high": 0.2, "prior": 0.01},
    "warmup": {"low": 0.0, "high": 0.2, "prior": 0.05},
    "schedule": {"choices": ["cosine", "linear", "constant"], "prior": "cosine"},
}
MIXED = FINE_TUNING | {"mixture": {"mixture": ["a", "b", "spoilt"], "prior": {"a": 1, "b": 1, "spoilt": 1}}}


def fine_tuning(params, step, harm=0.3, noise=0.01):
    """Of 100 steps. The learning rate moves the loss by 1.5; an equal share of the spoilt source, by 0.1."""
    rate = params["learning_rate"] * (params["lora_rank"] / 16) ** 0.25
    if rate > 4.5e-3:
        return math.nan
    speed = rate / 3e-4 * (8 / params["batch_size"]) ** 0.6 * (1.1 if params["schedule"] == "constant" else 1)
    progress = speed * step * step / (step + 50 * params["warmup"])
    unrest = 0.25 * math.log1p(rate / 1.2e-3 * (8 / params["batch_size"]) ** 0.3) ** 2
    shares = params.get("mixture", {"a": 0.5, "b": 0.5, "spoilt": 0})
    spoilt = harm * shares["spoilt"] * (0.3 + 0.07 * math.sqrt(step))
    repeats = 0.03 * (shares["a"] - shares["b"]) ** 2 * step / 100
    chance = random.Random(f"{params}{step}").gauss(0, noise)
    return (
        1.8
        + 2.4 / (1 + progress / 8) ** 0.5
        + unrest
        + spoilt
        + repeats
        + 0.05 * params["weight_decay"]
        + chance
    )
