"""The jobs of tasks.py. The defaults were derived on those whose names end in -dev."""

import csv
import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import task_peers as peers

SPLITS = ("train", "validation", "test")
L3, L6 = "sentence-transformers/paraphrase-MiniLM-L3-v2", "sentence-transformers/all-MiniLM-L6-v2"


@dataclass
class Job:
    task: str
    model: str
    rows: Callable[[Path], dict]
    """From the folder of the data to the rows of each split."""
    peer: type
    metric: str
    """Our name for the peer's score."""
    max_length: int = 128
    sign: int = 1
    """-1 where lower is better."""

    def write(self, rows, split, scratch):
        path = Path(scratch) / f"{split}.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return str(path)


def drawn(pool, test, sizes, seed, key="text"):
    """Rows with distinct keys. Validation comes from the training file."""
    rng = random.Random(seed)
    pool, test = (list({str(row[key]).lower(): row for row in rows}.values()) for rows in (pool, test))
    tested = {str(row[key]).lower() for row in test}
    pool = rng.sample([row for row in pool if str(row[key]).lower() not in tested], sizes[0] + sizes[1])
    return dict(zip(SPLITS, (pool[: sizes[0]], pool[sizes[0] :], rng.sample(test, sizes[2])), strict=True))


def lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def emobank(column, sizes, seed, folder):
    def read(name):
        with open(folder / "emobank" / name, newline="") as file:
            return [{"text": row["text"], "label": float(row[column])} for row in csv.DictReader(file)]

    return drawn(read("train.csv"), read("test.csv"), sizes, seed)


def nlupp(sizes, seed, folder):
    def read(name):
        rows = json.loads((folder / "nlupp-banking" / name).read_text())
        return [{"text": row["text"], "labels": row.get("intents", [])} for row in rows]

    found = drawn(read("train.json"), read("test.json"), sizes, seed)
    known = {label for row in found["train"] for label in row["labels"]}
    return {split: [row for row in rows if known.issuperset(row["labels"])] for split, rows in found.items()}


def wnut(sizes, seed, folder):
    def read(name):
        text = "\n".join(line.strip() for line in (folder / "wnut17" / name).read_text().split("\n"))
        blocks = [[line.split("\t") for line in block.strip().split("\n")] for block in text.split("\n\n")]
        return [
            {"tokens": [word for word, _ in block], "ner_tags": [tag.split(",")[0] for _, tag in block]}
            for block in blocks
            if len(block[0]) == 2
        ]

    rows = drawn(read("train.conll"), read("test.conll"), (sizes[0], 0, sizes[2]), seed, "tokens")
    return rows | {"validation": random.Random(seed).sample(read("dev.conll"), sizes[1])}


def jsts(sizes, seed, folder):
    pool, test = (lines(folder / "jsts" / name) for name in ("train.json", "test.json"))
    found = drawn(pool, test, sizes, seed, "sentence1")
    return {s: [{k: row[k] for k in peers.Similarity.columns} for row in rows] for s, rows in found.items()}


def fairytales(sizes, seed, negatives, folder):
    """No story is in two splits. Passages of up to 90 words fit whole."""

    def read(name):
        rows = [row for row in lines(folder / "fairytaleqa" / name) if len(row["passage"].split()) <= 90]
        stories = sorted({row["story"] for row in rows})
        random.Random(seed).shuffle(stories)
        rows = sorted(
            {row["query"]: row for row in rows}.values(), key=lambda row: stories.index(row["story"])
        )
        return [{key: row[key] for key in peers.Embedding.columns} for row in rows]

    pool, test = read("train.jsonl"), read("test.jsonl")
    held = (pool[-sizes[1] :], test[: sizes[2]])
    held = [peers.with_negatives(rows, negatives) if negatives else rows for rows in held]
    return dict(zip(SPLITS, (pool[: sizes[0]], *held), strict=True))


JOBS = {
    "regress-dev": Job("regress", L6, partial(emobank, "V", (400, 200, 12), 0), peers.Regression, "r2"),
    "multilabel-dev": Job("classify", L6, partial(nlupp, (400, 200, 12), 0), peers.MultiLabel, "micro_f1"),
    "tag-dev": Job("tag", L6, partial(wnut, (300, 200, 12), 0), peers.Tagging, "f1"),
    "embed-dev": Job("embed", L6, partial(fairytales, (130, 120, 12), 0, 0), peers.Embedding, "ndcg"),
    "similarity-dev": Job("embed", L6, partial(jsts, (150, 120, 12), 0), peers.Similarity, "spearman"),
    "rerank-dev": Job(
        "rerank",
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        partial(fairytales, (40, 40, 4), 0, 4),
        peers.Reranking,
        "ndcg",
    ),
    "regress": Job("regress", L3, partial(emobank, "A", (500, 150, 900), 1), peers.Regression, "r2"),
    "multilabel": Job("classify", L3, partial(nlupp, (400, 100, 400), 1), peers.MultiLabel, "micro_f1"),
    "tag": Job("tag", L3, partial(wnut, (300, 120, 600), 1), peers.Tagging, "f1", 256),
    "embed": Job("embed", L3, partial(fairytales, (120, 60, 300), 1, 0), peers.Embedding, "ndcg"),
    "similarity": Job("embed", L3, partial(jsts, (100, 60, 400), 1), peers.Similarity, "spearman"),
    "rerank": Job(
        "rerank",
        "cross-encoder/ms-marco-TinyBERT-L2-v2",
        partial(fairytales, (120, 50, 300), 1, 7),
        peers.Reranking,
        "ndcg",
    ),
}
