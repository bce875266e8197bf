"""Small fine-tuning jobs cut from public data: the same rows for every benchmark that uses them.

DATA is a folder that holds gsm8k/, e2e/, mbpp/, disfl-qa/, banking77/, nlupp-banking/ and rasbt-preference/.
"""

import csv
import json
import random
from pathlib import Path

from commands import read_rows, write_rows

MODELS = {
    "pythia-14m": "EleutherAI/pythia-14m",
    "pythia-31m": "EleutherAI/pythia-31m",
    "pythia-70m": "EleutherAI/pythia-70m",
    "distilgpt2": "distilbert/distilgpt2",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "gpt2": "openai-community/gpt2",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "marco": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "distilbert": "distilbert/distilbert-base-uncased",
}
VALIDATION_ROWS = 64
TEST_ROWS = 64


def _table(file):
    with open(file, newline="", encoding="utf-8") as lines:
        return list(csv.DictReader(lines))


def _split(pairs):
    return _held_out_first([{"prompt": prompt, "completion": completion} for prompt, completion in pairs])


def _held_out_first(rows):
    """So the held-out rows are the same at every size of training set."""
    held = VALIDATION_ROWS + TEST_ROWS
    return rows[held:], rows[:VALIDATION_ROWS], rows[VALIDATION_ROWS:held]


def gsm8k(data):
    train, test = (read_rows(data / "gsm8k" / f"{name}.jsonl") for name in ("train", "test"))
    return _split((row["question"], row["answer"]) for row in test[: VALIDATION_ROWS + TEST_ROWS] + train)


def e2e(data):
    """One reference for each input, so that no input is in two splits."""
    rows = _table(data / "e2e" / "devset.csv")
    random.Random(0).shuffle(rows)
    return _split({row["mr"]: row["ref"] for row in rows}.items())


def _instructed(data):
    [file] = (data / "rasbt-preference").glob("*.json")
    rows = json.loads(file.read_text(encoding="utf-8"))
    random.Random(0).shuffle(rows)
    return {f"{row['instruction']}\n{row['input']}".strip(): row for row in rows}.items()


def instructions(data):
    return _split((prompt, row["output"]) for prompt, row in _instructed(data))


def politeness(data):
    rows = [{"prompt": p, "chosen": r["chosen"], "rejected": r["rejected"]} for p, r in _instructed(data)]
    return _held_out_first([row for row in rows if row["chosen"] != row["rejected"]])


def faithfulness(data):
    """The rejected answer describes another restaurant of the same name."""
    rows = [row for part in e2e(data) for row in part]
    by_name = {}
    for row in rows:
        by_name.setdefault(row["prompt"].partition(",")[0], []).append(row)
    pairs = [
        {"prompt": row["prompt"], "chosen": row["completion"], "rejected": named[index - 1]["completion"]}
        for named in by_name.values()
        for index, row in enumerate(named)
        if len(named) > 1
    ]
    random.Random(0).shuffle(pairs)
    return _held_out_first(pairs)


def disfluency(data):
    rows = json.loads((data / "disfl-qa" / "train.json").read_text(encoding="utf-8")).values()
    return _split({row["disfluent"]: row["original"] for row in rows}.items())


def mbpp(data):
    rows = read_rows(data / "mbpp" / "mbpp_test.jsonl")
    random.Random(0).shuffle(rows)
    return _split((row["prompt"], row["code"].replace("\r\n", "\n")) for row in rows)


def banking77(data, classes=12, skip=0):
    """Rows in turn from each class, so that any whole number of turns is balanced."""
    train, test = (_table(data / "banking77" / f"{name}.csv") for name in ("train", "test"))
    names = sorted({row["category"] for row in train})
    random.Random(0).shuffle(names)

    def in_turn(rows):
        random.Random(0).shuffle(rows)
        by_class = [[row for row in rows if row["category"] == name] for name in names[skip:][:classes]]
        turns = zip(*by_class, strict=False)
        return [{"text": row["text"], "label": row["category"]} for turn in turns for row in turn]

    held = in_turn(test)
    return in_turn(train), held[: 10 * classes], held[10 * classes :]


SETS = {
    "gsm8k": gsm8k,
    "e2e": e2e,
    "instructions": instructions,
    "politeness": politeness,
    "faithfulness": faithfulness,
    "disfluency": disfluency,
    "mbpp": mbpp,
    "banking77": banking77,
    "banking77b": lambda data: banking77(data, classes=20, skip=12),
    "banking77c": lambda data: banking77(data, classes=20, skip=32),
    "banking77d": lambda data: banking77(data, classes=20, skip=52),
}


def corrupted(rows, share):
    """The rows with `share` of them wrong, and the numbers of those."""
    rng, rows = random.Random(0), list(rows)
    wrong = rng.sample(range(len(rows)), round(share * len(rows)))
    for number, row in [(number, rows[number]) for number in wrong]:
        if "chosen" in row:
            rows[number] = row | {"chosen": row["rejected"], "rejected": row["chosen"]}
        else:
            key = "label" if "label" in row else "completion"
            rows[number] = row | {key: rng.choice([other[key] for other in rows if other[key] != row[key]])}
    return rows, set(wrong)


def study_of(job, data, scratch):
    """The study's keys for a job such as "pythia-14m/e2e/160": a model, a data set and its training rows.

    With "/noisy" after it, 30% of those rows are wrong. With "/sifted", the same rows are left out.
    """
    model, name, count, *noise = job.split("/")
    train, validation, test = SETS[name](Path(data))
    train, wrong = corrupted(train[: int(count)], 0.3 * bool(noise))
    train = [row for number, row in enumerate(train) if noise != ["sifted"] or number not in wrong]
    task = "classify" if "label" in train[0] else "dpo" if "chosen" in train[0] else "sft"
    study = {"model": MODELS[model], "task": task}
    for role, rows in (("data", train), ("validation", validation), ("test", test)):
        study[role] = str(write_rows(Path(scratch) / f"{name}-{count}-{role}.jsonl", rows))
    return study
