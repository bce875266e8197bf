"""Sources whose examples can be told apart, and ways to see what a stream did."""

import re
from itertools import islice

from PIL import Image
from tiny import write_jsonl

from tunestream.config.source import parse_sources
from tunestream.data.corpus import Corpus
from tunestream.text.tokenising import Encoder

# A little more than the rows that a study reads whole. See docs/data.md.
SAMPLED_TRAINING_ROWS = 25_000
SAMPLED_GIVEN_OR_LABELLED_ROWS = 132_000


def numbered_rows(count, tag="a", padding=0):
    return [{"prompt": f"[{tag}{i}]" + " sky" * padding, "completion": "It is blue."} for i in range(count)]


def numbered_file(folder, count, tag="a", padding=0):
    return str(write_jsonl(folder / f"{tag}.jsonl", numbered_rows(count, tag, padding)))


def take(items, count):
    return list(islice(items, count))


def tags(items, tokenizer):
    """The tag of each example of `numbered_rows` in these items or packs."""
    texts = tokenizer.backend_tokenizer.decode_batch([item["input_ids"].tolist() for item in items])
    return [tag for text in texts for tag in re.findall(r"\[([a-z]+\d+)\]", text)]


def all_tags(count, tag="a"):
    return sorted(f"{tag}{i}" for i in range(count))


def plain(items):
    """Items in a form that `==` compares."""
    return [
        {key: value if key == "source" else value.tolist() for key, value in item.items()} for item in items
    ]


def corpus_of(data, tokenizer, validation=(), test=(), task="sft", max_length=1024, seed=0, **more):
    roles = [parse_sources(sources) if sources else [] for sources in (data, validation, test)]
    return Corpus(*roles, encoder=Encoder(tokenizer, task, max_length), seed=seed, **more)


def table_file(path, ids):
    lines = [f"{i},{i / 2},{i % 100:03},s{i // 10}" for i in ids]
    path.write_text("\n".join(["id,x,code,site", *lines, ""]))
    return str(path)


def image_folder(folder, count, classes=("cat", "dog")):
    """The red of image i is i, and its class is i modulo the classes."""
    for i in range(count):
        (place := folder / classes[i % len(classes)]).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (6, 4), (i, 1, 2)).save(place / f"{i:03}.png")
    return str(folder)
