"""What a study is about to do, for the terminal and for result.json."""

import logging
from collections.abc import Mapping
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

from tunestream.config.load import plain_values
from tunestream.finetune.preparation import Prepared
from tunestream.store.records import Description, Setup, SourceUse
from tunestream.train.pretrained import adapter_file, commit_of, without_adapter

logger = logging.getLogger("tunestream")


def describe(prepared: Prepared) -> Description:
    context, plan = prepared.context, prepared.plan
    from tunestream.train.saving import wider_stops

    study, base = context.study, context.base
    setup = Setup(
        model=without_adapter(study).model,
        revision=commit_of(without_adapter(study)),
        adapter=study.model if adapter_file(study) else None,
        method=study.train.method,
        device=str(base.device),
        dtype=str(base.dtype).removeprefix("torch."),
        packed=base.forward.is_packed,
        micro_batch_tokens=context.micro.tokens,
        checkpointing=context.micro.checkpointing,
        length=plan.length.full,
        longest=plan.length.longest if plan.length.is_searched else None,
        keep="best" if plan.length.keeps_best else "last",
        epoch_tokens=context.sizes.epoch_tokens,
        max_length=context.choices.max_length,
        labels=base.labels,
        majority_baseline=context.has_majority_baseline,
        multimodal=base.is_multimodal,
        stop_tokens=[] if base.labels else wider_stops(base.model, context.stop_tokens),
        validation_examples=len(context.held_out("validation")),
        test_examples=len(context.held_out("test")),
    )
    return Description(
        metric=context.metric.label,
        task=study.task,
        study=plain_values(study),
        setup=setup,
        sources=sources(prepared, plan.space.default() or {}, plan.length.full),
        versions={
            name: version(name) for name in ("tunestream", "torch", "transformers", "peft", "datasets")
        },
    )


def sources(prepared: Prepared, params: Mapping[str, Any], length: int) -> list[SourceUse]:
    """With each one's share of a run with these values, and how often that run passes over it."""
    corpus = prepared.context.corpus
    shares = params.get("mixture") or corpus.default_shares()
    passes = corpus.repeats(shares, length)
    uses = [SourceUse(**asdict(summary)) for summary in corpus.summaries()]
    for use in uses:
        if use.role == "data":
            use.share, use.passes = shares.get(use.name, 0), passes[use.name]
    return uses


def announce(prepared: Prepared, described: Description) -> None:
    study, facts = prepared.context.study, described.setup
    entries = prepared.plan.space.describe()
    searched = [name for name, dimension in prepared.plan.space.dimensions.items() if dimension.width]
    fixed = [f"{name} {entries[name]['prior']}" for name in entries if name not in (*searched, "mixture")]
    layout = "packed" if facts.packed else "padded"
    length, sizes = prepared.plan.length, prepared.context.sizes
    run, longest = (sizes.spelled(tokens) for tokens in (length.full, length.longest))
    tokens = f" ({length.full:,} tokens)" if sizes.known else ""
    on = f", an adapter on {facts.model}" if facts.adapter else ""
    lines = [
        ("Model", f"{study.model}{on}: {study.task} with {facts.method}"),
        ("Device", f"{facts.device}, {facts.dtype}, {layout}, {prepared.context.micro}"),
        *(("Data", _source_line(source)) for source in described.sources if source.role == "data"),
        (
            "Held out",
            f"{facts.validation_examples:,} validation and {facts.test_examples:,} test examples",
        ),
        (
            "One run",
            f"{run}{tokens}, max_length {facts.max_length:,}, keeping the {facts.keep} checkpoint",
        ),
        (
            "Budget",
            f"{study.budget}, to {prepared.context.metric.direction} {described.metric}, seed {study.seed}",
        ),
        *([("Search", f"length {run} to {longest}")] if length.is_searched else []),
        *(("Search", f"{name} {_entry_line(entries[name])}") for name in searched),
        ("Fixed", ", ".join(fixed) or "nothing"),
        ("Out", str(study.out)),
    ]
    for index, (label, text) in enumerate(lines):
        logger.info("%-9s %s", "" if index and label == lines[index - 1][0] else label, text)


def _source_line(source: SourceUse) -> str:
    size = f"{'' if source.exact else 'about '}{source.examples:,} examples, {source.tokens:,} tokens"
    repeated = f", read {source.passes:.1f} times a run" if (source.passes or 0) > 1.05 else ""
    return f"{source.name}: {source.shape}; {size}; share {source.share:.0%}{repeated}"


def _entry_line(entry: Mapping[str, Any]) -> str:
    if "mixture" in entry:
        return f"of {len(entry['mixture'])} sources"
    values = (
        ", ".join(map(str, entry["choices"]))
        if "choices" in entry
        else f"{entry['low']:g} to {entry['high']:g}"
    )
    return f"{values} (default {entry['prior']})"
