"""What a study is about to do, for the terminal and for result.json."""

import logging
from collections.abc import Mapping
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

from tunestream.config.load import plain_values
from tunestream.config.units import Length
from tunestream.finetune.setup import Setup
from tunestream.train.pretrained import commit_of

logger = logging.getLogger("tunestream")


def sections(setup: Setup) -> dict[str, Any]:
    context = setup.context
    study, network = context.study, context.network
    return {
        "metric": study.chosen_metric.label,
        "task": study.task,
        "study": plain_values(study),
        "setup": {
            "model": study.model,
            "revision": commit_of(study),
            "method": study.train.method,
            "device": str(network.device),
            "dtype": str(network.dtype).removeprefix("torch."),
            "packed": network.forward.is_packed,
            "micro_batch_tokens": context.micro.tokens,
            "checkpointing": context.micro.checkpointing,
            "length": setup.length,
            "epoch_tokens": sum(context.corpus.epoch_tokens().values()),
            "max_length": context.choices.max_length,
            "labels": network.labels,
            "validation_examples": len(context.held_out("validation")),
            "test_examples": len(context.held_out("test")),
        },
        "sources": sources(setup, setup.space.default() or {}, setup.length),
        "versions": {
            name: version(name) for name in ("tunestream", "torch", "transformers", "peft", "datasets")
        },
    }


def sources(setup: Setup, params: Mapping[str, Any], length: int) -> list[dict[str, Any]]:
    """With each one's share of a run with these values, and how often that run passes over it."""
    corpus = setup.context.corpus
    shares = params.get("mixture") or corpus.default_shares()
    passes = corpus.repeats(shares, length)
    return [
        asdict(summary)
        | (
            {"share": shares.get(summary.name, 0), "passes": passes[summary.name]}
            if summary.role == "data"
            else {}
        )
        for summary in corpus.summaries()
    ]


def announce(setup: Setup, described: Mapping[str, Any]) -> None:
    study, facts = setup.context.study, described["setup"]
    entries = setup.space.describe()
    searched = [name for name, dimension in setup.space.dimensions.items() if dimension.width]
    fixed = [f"{name} {entries[name]['prior']}" for name in entries if name not in (*searched, "mixture")]
    layout = "packed" if facts["packed"] else "padded"
    epochs = Length(float(f"{setup.length / facts['epoch_tokens']:.2g}"), "epochs")
    lines = [
        ("Model", f"{study.model}: {study.task} with {facts['method']}"),
        ("Device", f"{facts['device']}, {facts['dtype']}, {layout}, {setup.context.micro}"),
        *(("Data", _source_line(source)) for source in described["sources"] if source["role"] == "data"),
        (
            "Held out",
            f"{facts['validation_examples']:,} validation and {facts['test_examples']:,} test examples",
        ),
        (
            "One run",
            f"{setup.length:,} tokens ({epochs}), max_length {facts['max_length']:,}",
        ),
        ("Budget", f"{study.budget}, to {study.chosen_metric.goal} {described['metric']}, seed {study.seed}"),
        *(("Search", f"{name} {_entry_line(entries[name])}") for name in searched),
        ("Fixed", ", ".join(fixed) or "nothing"),
        ("Out", str(study.out)),
    ]
    for index, (label, text) in enumerate(lines):
        logger.info("%-9s %s", "" if index and label == lines[index - 1][0] else label, text)


def _source_line(source: Mapping[str, Any]) -> str:
    size = (
        f"{'' if source['exact'] else 'about '}{source['examples']:,} examples, {source['tokens']:,} tokens"
    )
    repeated = f", read {source['passes']:.1f} times a run" if source["passes"] > 1.05 else ""
    return f"{source['name']}: {source['shape']}; {size}; share {source['share']:.0%}{repeated}"


def _entry_line(entry: Mapping[str, Any]) -> str:
    if "mixture" in entry:
        return f"of {len(entry['mixture'])} sources"
    values = (
        ", ".join(map(str, entry["choices"]))
        if "choices" in entry
        else f"{entry['low']:g} to {entry['high']:g}"
    )
    return f"{values} (default {entry['prior']})"
