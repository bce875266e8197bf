"""Jobs for training with rewards that one core can learn. The rewards follow TRL's convention.

A base model of this size never hits a format by chance. So most jobs start with a short supervised run on
answers drawn at random: it shows what answers look like, and not which is right.
"""

import csv
import json
import random
import re
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import NamedTuple

NAMES = ("Ann", "Ben", "Carl", "Dora", "Emma", "Fred", "Gina", "Hugo", "Ivy", "Jack", "Kate", "Leo")
THINGS = ("pens", "cats", "eggs", "books", "coins", "hats")
TOPICS = (
    {
        "card_arrival": "delivery",
        "request_refund": "refund",
        "cash_withdrawal_charge": "cash",
        "cancel_transfer": "cancel",
    },
    {
        "activate_my_card": "activate",
        "transaction_charged_twice": "twice",
        "exchange_rate": "rate",
        "change_pin": "pin",
    },
    {
        "age_limit": "age",
        "declined_card_payment": "declined",
        "terminate_account": "close",
        "pending_top_up": "pending",
        "transfer_fee_charged": "fee",
        "lost_or_stolen_card": "lost",
    },
)


def said(completions):
    return [completion[0]["content"].strip() for completion in completions]


def exact(completions, answer, **_):
    return [float(text == wanted) for text, wanted in zip(said(completions), answer, strict=True)]


def parsed(text):
    try:
        return value if isinstance(value := json.loads(text), dict) else {}
    except ValueError:
        return {}


def is_object(completions, **_):
    return [0.5 * (list(parsed(text)) == ["topic"]) for text in said(completions)]


def right_topic(completions, answer, **_):
    pairs = zip(said(completions), answer, strict=True)
    return [0.5 * (parsed(text).get("topic") == wanted) for text, wanted in pairs]


def last_number(completions, answer, **_):
    pairs = zip(said(completions), answer, strict=True)
    return [float(re.findall(r"\d+", text)[-1:] == [wanted]) for text, wanted in pairs]


def intents(data, rng, which=0):
    topics = TOPICS[which]
    with open(data / "banking77" / "train.csv", newline="", encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if row["category"] in topics and len(row["text"]) < 90]
    return [(row["text"].strip(), topics[row["category"]], rng.choice([*topics.values()])) for row in rows]


def orders(data, rng):
    rows = []
    for number in range(10, 1000):
        cells = {"Who?": rng.choice(NAMES), "What?": rng.choice(THINGS), "Which box?": str(number)}
        question, text = rng.choice([*cells]), "{} sent {} in box {}.".format(*cells.values())
        rows.append((f"{text} {question}", cells[question], rng.choice([*cells.values()])))
    return rows


def as_json(data, rng):
    forms = ('{{"topic": "{}"}}', "topic: {}", "{{topic: {}}}", "It is about {}.")
    return [(text, right, rng.choice(forms).format(drawn)) for text, right, drawn in intents(data, rng, 1)]


def sums(data, rng, most=4):
    return [
        (f"{name} has {a} {thing} and gets {b} more. How many?", str(a + b), str(rng.randint(2, 2 * most)))
        for name, thing, a, b in product(NAMES, THINGS, range(1, most + 1), range(1, most + 1))
    ]


def bare_sums(data, rng):
    return [(f"What is {a} + {b}?", str(a + b), None) for a, b in product(range(1, 25), repeat=2)]


class Job(NamedTuple):
    model: str
    make: Callable
    """It gives each prompt, its right answer, and an answer for the supervised start or None."""
    rewards: tuple[Callable, ...]
    max_new_tokens: int
    prompts: int = 240

    def rows(self, data):
        rng = random.Random(0)
        made = list({row[0].lower(): row for row in self.make(data, rng)}.values())
        rng.shuffle(made)
        rows = [{"prompt": [{"role": "user", "content": text}], "answer": right} for text, right, _ in made]
        start = [
            {"prompt": text, "completion": drawn} for text, _, drawn in made[200:][: self.prompts] if drawn
        ]
        return {"validation": rows[:64], "test": rows[64:200], "data": rows[200:][: self.prompts]}, start


JOBS = {
    "intents-14m": Job("EleutherAI/pythia-14m", intents, (exact,), 4),
    "orders-14m": Job("EleutherAI/pythia-14m", orders, (exact,), 4),
    "json-14m": Job("EleutherAI/pythia-14m", as_json, (is_object, right_topic), 10, prompts=160),
    "intents-31m": Job("EleutherAI/pythia-31m", partial(intents, which=2), (exact,), 4, prompts=160),
    "sums-14m": Job("EleutherAI/pythia-14m", sums, (exact,), 3),
    "sums-135m": Job("HuggingFaceTB/SmolLM2-135M-Instruct", bare_sums, (last_number,), 8, prompts=64),
}
