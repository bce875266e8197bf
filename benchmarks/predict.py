"""Rows a second of `predict` against a batched transformers `pipeline`, on one study's model.

usage: predict.py DIR FILE.csv COLUMN [--rows N] [--batch-sizes N...] [--max-new-tokens N]

Both sides have the merged model in float32, loaded and warm, and decode greedily. Ours reads a file and
writes one, and the peer is given a list. It runs at each batch size, on the rows as they come and sorted by
length. Times are the process's CPU time, so set OMP_NUM_THREADS=1.
"""

import argparse
import csv
import json
import random
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from transformers import pipeline

from tunestream.config.source import Source
from tunestream.inference.exporting import export
from tunestream.inference.prediction import Predictor
from tunestream.train.device import tuned_cpu
from tunestream.train.pretrained import quietly


def timed(function, *arguments):
    began = time.process_time()
    return function(*arguments), time.process_time() - began


def peer_of(study, folder, most):
    if not study.task.generates:
        classify = pipeline("text-classification", str(folder), device="cpu", truncation=True)
        return lambda texts, size: [found["label"] for found in classify(texts, batch_size=size)]
    write = pipeline("text-generation", str(folder), device="cpu", dtype="float32")
    write.tokenizer.pad_token = write.tokenizer.pad_token or write.tokenizer.eos_token
    write.tokenizer.padding_side = "left"

    def answer(texts, size):
        chats = [[{"role": "user", "content": text}] for text in texts]
        found = write(chats, batch_size=size, max_new_tokens=most, do_sample=False)
        return [each[0]["generated_text"][-1]["content"] for each in found]

    return answer


def main(options, scratch):
    with options.file.open(newline="", encoding="utf-8") as file:
        texts = sorted({row[options.column] for row in csv.DictReader(file)})
    texts = random.Random(0).sample(texts, options.rows)
    predictor, most = Predictor(options.study), options.max_new_tokens
    folder, _ = export(predictor.study, scratch / "model", None, "merged", None, checks=False)
    peer = peer_of(predictor.study, folder, most)

    def ours(texts):
        data, out = scratch / "in.jsonl", scratch / "out.jsonl"
        data.write_text("".join(json.dumps({options.column: text}) + "\n" for text in texts))
        predictor.write([Source(path=str(data), name="in")], out, most)
        return [json.loads(line)["prediction"] for line in out.read_text().splitlines()]

    ours(texts[:2]), peer(texts[:2], 2)
    answers, seconds = timed(ours, texts)
    print(f"predict: {len(texts) / seconds:.2f} rows/s", flush=True)
    for name, order in (("as they come", texts), ("sorted", sorted(texts, key=len))):
        for size in options.batch_sizes:
            with tuned_cpu():
                found, theirs = timed(peer, order, size)
            by_text = dict(zip(order, found, strict=True))
            same = sum(
                by_text[text].strip() == ours.strip() for text, ours in zip(texts, answers, strict=True)
            )
            speed = f"{len(texts) / theirs:.2f} rows/s, ratio {theirs / seconds:.2f}"
            print(f"pipeline, {name}, batches of {size}: {speed}, {same} answers equal", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", type=Path)
    parser.add_argument("file", type=Path)
    parser.add_argument("column")
    parser.add_argument("--rows", type=int, default=128)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[8, 32, 64])
    parser.add_argument("--max-new-tokens", type=int, default=96)
    with TemporaryDirectory() as folder, quietly():
        main(parser.parse_args(), Path(folder))
