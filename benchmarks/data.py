"""The data layer beside the plain `datasets` pipeline: speed, laziness, shares, slow sources and packs.

    python benchmarks/data.py DATA [speed|laziness|sorted|shares|slow|packs|waiting ...]
    python benchmarks/data.py DATA against --other CHECKOUT/src

DATA is a folder that holds gsm8k/train.jsonl, gsm8k/test.jsonl and banking77/train.csv. `laziness` and
`sorted` write 12 GB of files under --scratch, and delete them unless that folder was given.
"""

import argparse
import csv
import json
import os
import resource
import statistics
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from itertools import islice
from multiprocessing import get_context
from pathlib import Path

os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
from transformers import AutoTokenizer

import tunestream
from tunestream import stream


def show(what, value, unit=""):
    digits = 0 if value >= 1000 or isinstance(value, int) else 2
    print(f"  {what:<52}{value:>10,.{digits}f} {unit}", flush=True)


@contextmanager
def empty_cache():
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TUNESTREAM_CACHE"] = folder
        yield


def tokens_a_second(items):
    """Of CPU time, in all threads."""
    started = time.process_time()
    tokens = sum(len(item["input_ids"]) for item in items)
    return tokens / (time.process_time() - started)


def read_rows(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def gsm8k_copies(data, folder, copies):
    """Two sources. Each copy of a row is numbered, so that no shard is found in the cache twice."""
    rows, paths = read_rows(data / "gsm8k/train.jsonl"), [folder / "even.jsonl", folder / "odd.jsonl"]
    for half, path in enumerate(paths):
        with path.open("w") as file:
            for copy in range(copies):
                for row in rows[half::2]:
                    print(json.dumps(row | {"question": f"{copy}. {row['question']}"}), file=file)
    return [str(path) for path in paths]


def plain_pipeline(paths, tokenizer):
    """It only joins and tokenises the columns: no chat template, no labels and no tensors."""

    def tokenise(batch):
        texts = [f"{q}\n{a}" for q, a in zip(batch["question"], batch["answer"], strict=True)]
        return {"input_ids": tokenizer(texts, return_attention_mask=False)["input_ids"]}

    parts = [datasets.load_dataset("json", data_files=path, split="train", streaming=True) for path in paths]
    parts = [part.map(tokenise, batched=True, remove_columns=["question", "answer"]) for part in parts]
    yield from datasets.interleave_datasets(parts).shuffle(seed=0, buffer_size=1000)


def bare_tokenizer(texts, tokenizer):
    for start in range(0, len(texts), 1000):
        for ids in tokenizer(texts[start : start + 1000], return_attention_mask=False)["input_ids"]:
            yield {"input_ids": ids}


def speed(options, tokenizer, scratch):
    paths = gsm8k_copies(options.data, scratch, 3)
    texts = [f"{row['question']}\n{row['answer']}" for path in paths for row in read_rows(Path(path))]

    def ours(**settings):
        return tokens_a_second(stream(paths, tokenizer=tokenizer, epochs=1, **settings))

    with empty_cache():  # Imports and first calls, on both sides.
        next(iter(stream(paths, tokenizer=tokenizer))), next(plain_pipeline(paths, tokenizer))
    runs = []
    for _ in range(options.repeats):
        with empty_cache():
            runs.append(
                {
                    "bare tokenizer": tokens_a_second(bare_tokenizer(texts, tokenizer)),
                    "plain pipeline": tokens_a_second(plain_pipeline(paths, tokenizer)),
                    "cold": ours(),
                    "warm": ours(seed=1),
                    "warm, packed": ours(seed=2, pack=True),
                }
            )
    rates = {name: statistics.median(run[name] for run in runs) for name in runs[0]}
    for name, rate in rates.items():
        show(name, rate, "tokens/s")
    show("cold over plain", rates["cold"] / rates["plain pipeline"], "times")
    show("cold over bare", 100 * rates["cold"] / rates["bare tokenizer"], "%")
    for name in ("warm", "warm, packed"):
        show(f"{name} over plain", rates[name] / rates["plain pipeline"], "times")


def cold_speed(paths, model):
    tokenizer = AutoTokenizer.from_pretrained(model)
    with empty_cache():  # Imports and first calls.
        next(iter(stream(paths, tokenizer=tokenizer)))
    with empty_cache():
        return tokens_a_second(stream(paths, tokenizer=tokenizer, epochs=1))


def against(options, tokenizer, scratch):
    """Another version of tunestream and this one, in turns, each in a process of its own."""
    paths, rates = gsm8k_copies(options.data, scratch, 3), {"other": [], "this": []}
    for _ in range(options.repeats):
        for name, found in rates.items():
            sys.path[:0] = first = [str(options.other.absolute())] if name == "other" else []
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                found.append(pool.submit(cold_speed, paths, options.model).result())
            del sys.path[: len(first)]
    for name, found in rates.items():
        show(f"cold, {name} version", statistics.median(found), "tokens/s")
    show(
        "this over the other", 100 * statistics.median(rates["this"]) / statistics.median(rates["other"]), "%"
    )


def first_examples(path, model):
    """In a process of its own: seconds to the first example, and peak MB after 5,000."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    waits = []
    for seed in range(6):
        with empty_cache():
            started = time.perf_counter()
            items = iter(stream(path, tokenizer=tokenizer, seed=seed))
            next(items)
            waits.append(time.perf_counter() - started)
            tokens_a_second(islice(items, 0 if seed else 5000))
            items.close()
    # The first also pays for imports and for copying the tokenizer, which would hide a difference.
    return statistics.median(waits[1:]), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def laziness(options, tokenizer, scratch):
    content, figures = (options.data / "gsm8k/train.jsonl").read_bytes(), []
    for name, size in (("100 MB", 10**8), ("10 GB", 10**10)):
        if not (path := scratch / f"{size}.jsonl").exists():
            with path.open("wb") as file:
                file.writelines([content] * round(size / len(content)))
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            figures.append(pool.submit(first_examples, str(path), options.model).result())
        show(f"{name}: first example", 1000 * figures[-1][0], "ms")
        show(f"{name}: peak memory", figures[-1][1], "MB")
    show("growth of the time to the first example", figures[1][0] / figures[0][0], "times")
    show("growth of peak memory", figures[1][1] / figures[0][1], "times")


def sorted_files(options, tokenizer, scratch):
    original, lines, table = (
        options.data / "banking77/train.csv",
        scratch / "1GB.jsonl",
        scratch / "1GB.parquet",
    )
    with original.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    repeats = 10**9 // sum(len(json.dumps(row)) + 1 for row in rows)
    if not table.exists():
        with lines.open("w") as file:
            file.writelines((json.dumps(row) + "\n") * repeats for row in rows)
        columns = pa.Table.from_pylist(rows)
        with pq.ParquetWriter(table, columns.schema) as writer:
            for start in range(0, len(rows), 1000):
                places = range(start, min(start + 1000, len(rows)))
                writer.write_table(columns.take([place for place in places for _ in range(repeats)]))
    for path in (original, lines, table):
        source, found = {"path": path, "prompt": "{text}", "completion": "{category}"}, []
        for seed in range(options.repeats):
            with empty_cache():
                items = islice(stream(source, tokenizer=tokenizer, seed=seed), 1000)
                found.append(len({tuple(item["labels"][item["labels"] >= 0].tolist()) for item in items}))
        show(f"{path.name}: fewest labels in the first 1,000", min(found), "of 77")


def shares(options, tokenizer, scratch):
    banking = {"path": options.data / "banking77/train.csv", "prompt": "{text}", "completion": "{category}"}
    sources = [
        {"path": options.data / "gsm8k/train.jsonl", "name": "maths", "weight": 0.5},
        banking | {"name": "banking", "weight": 0.3},
        {"path": options.data / "gsm8k/test.jsonl", "name": "text", "text": "{question}", "weight": 0.2},
    ]
    tokens = Counter()
    with empty_cache():
        for item in islice(stream(sources, tokenizer=tokenizer), 20_000):
            tokens[item["source"]] += len(item["input_ids"])
    error = max(abs(tokens[source["name"]] / tokens.total() - source["weight"]) for source in sources)
    show("largest error of a share over 20,000 examples", 100 * error, "points")


def slow(options, tokenizer, scratch):
    rows = read_rows(options.data / "gsm8k/test.jsonl")

    def slow_rows():
        for row in rows:
            time.sleep(0.003)
            yield row

    seconds = []
    for count in (1, 4):
        with empty_cache():
            started = time.perf_counter()
            tokens_a_second(stream([slow_rows] * count, tokenizer=tokenizer, epochs=1))
            seconds.append(time.perf_counter() - started)
        show(f"{count} of {len(rows):,} rows at 3 ms a row", seconds[-1], "s")
    show("four sources over one", seconds[1] / seconds[0], "times")


def packs(options, tokenizer, scratch):
    for max_length in (512, 1024, 4096):
        with empty_cache():
            data = stream(
                options.data / "gsm8k/train.jsonl",
                tokenizer=tokenizer,
                max_length=max_length,
                epochs=1,
                pack=True,
            )
            fill = statistics.mean(len(pack["input_ids"]) / max_length for pack in data)
        show(f"fill of packs of {max_length}", 100 * fill, "%")


def waiting(options, tokenizer, scratch):
    with empty_cache(), tempfile.TemporaryDirectory() as out:
        study = {
            "model": options.model,
            "data": str(scratch / "waiting.jsonl"),
            "budget": "1x",
            "out": f"{out}/study",
        }
        Path(gsm8k_copies(options.data, scratch, 5)[0]).rename(study["data"])  # Too large to read whole.
        validation = scratch / "few.jsonl"
        validation.write_text(
            "".join(json.dumps(row) + "\n" for row in read_rows(options.data / "gsm8k/test.jsonl")[:8])
        )
        few = {"validation": str(validation), "test": str(validation)}
        result = tunestream.run(study | few | {"train": {"length": "50k tokens"}})
    show("training's wait for data, cold", 100 * result.wait_seconds / result.train_seconds, "%")


SECTIONS = {
    "speed": speed,
    "against": against,
    "laziness": laziness,
    "sorted": sorted_files,
    "shares": shares,
    "slow": slow,
    "packs": packs,
    "waiting": waiting,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("sections", nargs="*", metavar="section")
    parser.add_argument("--model", default="EleutherAI/pythia-14m")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--scratch", type=Path, help="a folder in which to keep the large files")
    parser.add_argument("--other", type=Path, help="the src folder of another version, for `against`")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"no section {', '.join(unknown)}")
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    with tempfile.TemporaryDirectory() as temporary:
        scratch = options.scratch or Path(temporary)
        scratch.mkdir(parents=True, exist_ok=True)
        for name in options.sections or [name for name in SECTIONS if options.other or name != "against"]:
            print(name)
            SECTIONS[name](options, tokenizer, scratch)


if __name__ == "__main__":
    main()
