"""Sources that release 0.1.0 sampled. 0.1.0/large.json.gz rests on them, so never change what they hold."""

import csv
import gzip
import hashlib
import io
import json
import random
import zipfile

import datasets
import pyarrow as pa
import pyarrow.parquet as pq

WORDS = ["the", "sky", "is", "blue", "snow", "white", "rose", "red", "and", "what"]


def rows(count=26_000, prompts=4000):
    """Most prompts recur, so also outside any sample."""
    rng = random.Random(0)

    def words():
        return " ".join(WORDS[int(rng.random() * 10)] for _ in range(1 + int(rng.random() * 4)))

    asked = (int(rng.random() * prompts) if prompts else number for number in range(count))
    return [{"prompt": f"What is {number}?", "completion": f"{words()}\n{words()}"} for number in asked]


def lines(found):
    return "".join(json.dumps(row) + "\n" for row in found).encode()


def table(found):
    csv.writer(text := io.StringIO()).writerows([found[0].keys(), *(row.values() for row in found)])
    return text.getvalue()


def book():
    paragraphs = (f"{row['prompt']} {row['completion']}.\n" * 9 + "\n" for row in rows(17_000, None))
    return "".join(paragraphs).replace("\n", "\r\n").encode("utf-8-sig")


def messages():
    return [
        {"chat_id": number, "role": role, "content": text}
        for number, row in enumerate(rows(14_000))
        for role, text in zip(("user", "assistant"), row.values(), strict=True)
    ]


def in_files(path, count):
    path.mkdir()
    found, edges = rows(), [26_000 * number**2 // count**2 for number in range(count + 1)]
    for number in range(count):
        (path / f"{number:02}.jsonl").write_bytes(lines(found[edges[number] : edges[number + 1]]))


def in_archive(path):
    found = rows(prompts=None)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("a.jsonl", lines(found[:9000]))
        archive.writestr("b.jsonl", lines(found[9000:]))


WRITERS = {
    "rows.jsonl": lambda path: path.write_bytes(lines(rows())),
    "rows.jsonl.gz": lambda path: path.write_bytes(gzip.compress(lines(rows()), mtime=0)),
    "rows.csv": lambda path: path.write_bytes(f"Answers\r\n\r\n{table(rows())}".encode("utf-8-sig")),
    "wide.csv": lambda path: path.write_bytes(table(rows()).encode("utf-16")),
    "rows.json": lambda path: path.write_text(json.dumps(rows(), indent=2)),
    "wrapped.json": lambda path: path.write_text(json.dumps({"version": 1, "data": rows()})),
    "rows.parquet": lambda path: pq.write_table(pa.Table.from_pylist(rows()), path, row_group_size=7000),
    "few": lambda path: in_files(path, 5),
    "many": lambda path: in_files(path, 40),
    "rows.zip": in_archive,
    "book.txt": lambda path: path.write_bytes(book()),
    "messages.jsonl": lambda path: path.write_bytes(lines(messages())),
    "small.jsonl": lambda path: path.write_bytes(lines(rows(1500))),
}
NAMES = [*WRITERS, "dataset", "generator"]


def source_of(name, folder):
    if name == "dataset":
        return {"name": "a", "path": datasets.Dataset.from_list(rows())}
    if name == "generator":
        return {"name": "a", "generator": lambda: iter(rows())}
    WRITERS[name](folder / name)
    return {"name": "a", "path": str(folder / name)}


def scored(corpus):
    """Each held-out split, as the count and the hash of its examples in their order."""
    found = {split: corpus.held_out(split)["a"] for split in ("validation", "test")}
    return {
        split: [
            len(held),
            hashlib.sha256(repr([one.tokens.ids.tolist() for one in held]).encode()).hexdigest(),
        ]
        for split, held in found.items()
    }
