"""Whole studies on tiny models, and plain transformers to check them with."""

import json

import torch
from tiny import colour_rows, write_jsonl

from tunestream.cli import main


def small_study(model_folder, folder, **keys):
    folder.mkdir(exist_ok=True)
    data = write_jsonl(folder / "colours.jsonl", colour_rows(150))
    study = {
        "model": str(model_folder),
        "data": str(data),
        "budget": "3x",
        "out": str(folder / "out"),
        "device": "cpu",
    }
    return study | keys | {"train": {"length": "2k tokens"} | keys.get("train", {})}


def write_study(study, file):
    file.write_text(json.dumps(study))
    return str(file)


def inspected(study, folder, capsys, split):
    capsys.readouterr()
    assert main(["inspect", write_study(study, folder / "inspect.yaml"), "--rows", "all", "--json"]) == 0
    examples = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    return [example for example in examples if example["split"] == split]


@torch.no_grad()
def plain_loss(model, examples):
    total = count = 0
    for example in examples:
        trained = sum(label != -100 for label in example["labels"][1:])
        ids, labels = (torch.tensor([example[key]]) for key in ("input_ids", "labels"))
        total, count = total + model(input_ids=ids, labels=labels).loss.item() * trained, count + trained
    return total / count
