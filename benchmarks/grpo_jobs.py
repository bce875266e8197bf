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
    return [(text, right, rng.choice(forms).format(drawn)) for text, right, drawn in intents(data, rng)]


def asked_for_json(data, rng):
    form = f'Reply with JSON, whose only key is "topic". It is one of: {", ".join(TOPICS[0].values())}.'
    return [(f"{form}\n{text}", right, None) for text, right, _ in intents(data, rng)]


def asked_for_a_word(data, rng):
    return [(f"Answer in one word. {text}", right, None) for text, right, _ in orders(data, rng)]


def has_the_word(completions, answer, **_):
    pairs = zip(said(completions), answer, strict=True)
    return [(wanted in (words := re.findall(r"\w+", text))) / max(1, len(words)) for text, wanted in pairs]


def bare_sums(data, rng):
    return [(f"What is {a} + {b}?", str(a + b), None) for a, b in product(range(1, 25), repeat=2)]


class Job(NamedTuple):
    model: str
    make: Callable
    """It gives each prompt, its right answer, and an answer for the supervised start or None."""
    rewards: tuple[Callable, ...]
    max_new_tokens: int
    prompts: int = 240
    budget: str = "10x"
    epochs: int = 1
    """Of a recorded run."""

    def rows(self, data):
        rng = random.Random(0)
        made = list({row[0].lower(): row for row in self.make(data, rng)}.values())
        rng.shuffle(made)
        rows = [{"prompt": [{"role": "user", "content": text}], "answer": right} for text, right, _ in made]
        start = [
            {"prompt": text, "completion": drawn} for text, _, drawn in made[200:][: self.prompts] if drawn
        ]
        return {"validation": rows[:64], "test": rows[64:200], "data": rows[200:][: self.prompts]}, start


SMOLLM2, IN_JSON = "HuggingFaceTB/SmolLM2-135M-Instruct", (is_object, right_topic)
DEVELOPMENT = {
    "intents-14m": Job("EleutherAI/pythia-14m", intents, (exact,), 4),
    "topics-14m": Job("EleutherAI/pythia-14m", partial(intents, which=1), (exact,), 4, prompts=120, epochs=3),
    "orders-135m": Job(SMOLLM2, asked_for_a_word, (has_the_word,), 6, prompts=48),
}
JOBS = DEVELOPMENT | {
    "intents-31m": Job("EleutherAI/pythia-31m", partial(intents, which=2), (exact,), 4, prompts=160),
    "json-31m": Job("EleutherAI/pythia-31m", as_json, IN_JSON, 10, prompts=160),
    "sums-135m": Job(SMOLLM2, bare_sums, (last_number,), 8, prompts=64),
    "json-135m": Job(SMOLLM2, asked_for_json, IN_JSON, 12, prompts=64, budget="3x"),
}
