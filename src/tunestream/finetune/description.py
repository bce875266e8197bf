"""What a study is about to do, for the terminal and for result.json."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

from tunestream import wording
from tunestream.config.load import plain_values
from tunestream.finetune.base_models import Candidate
from tunestream.finetune.preparation import Prepared
from tunestream.store.records import Description, Setup, SourceUse
from tunestream.train.pretrained import adapter_file, commit_of, load_config, without_adapter

logger = logging.getLogger("tunestream")


def describe(prepared: Prepared) -> Description:
    from tunestream.train.quantisation import unpacking_class

    context, plan = prepared.context, prepared.plan
    study, base = context.study, context.base
    own: dict[str, Any] = {"labels": [], "stop_tokens": []} | context.task.setup()
    setup = Setup(
        unit=context.encoder.unit,
        model=without_adapter(study).model,
        revision=commit_of(without_adapter(study)),
        adapter=study.model if adapter_file(study) else None,
        method=study.train.method,
        device=str(base.device),
        dtype=str(base.dtype).removeprefix("torch."),
        packed=base.forward.is_packed,
        sharded=bool(base.shards),
        micro_batch_tokens=context.micro.tokens,
        checkpointing=context.micro.checkpointing,
        keep="best" if plan.length.keeps_best else "last",
        epoch_tokens=context.sizes.epoch_tokens,
        max_length=context.choices.max_length,
        majority_baseline=context.guess is not None,
        baseline=context.task.baseline,
        multimodal=base.is_multimodal,
        unpacking=unpacking_class(load_config(study)),
        **own,
        **_planned(prepared),
    )
    return Description(
        metric=context.metric.label,
        task=context.task.family(),
        study=plain_values(study),
        setup=setup,
        sources=sources(prepared, plan.space.default() or {}, plan.length.full),
        versions={
            name: version(name)
            for name in ("tunestream", "torch", "transformers", "peft", "datasets", context.task.library)
        },
    )


def sources(prepared: Prepared, params: Mapping[str, Any], length: int) -> list[SourceUse]:
    """With each one's share of a run with these values, and how often that run passes over it."""
    corpus = prepared.context.corpus
    shares = params.get("mixture") or corpus.default_shares()
    passes = corpus.repeats(shares, round(length / prepared.context.cost_ratio))
    uses = [SourceUse(**asdict(summary)) for summary in corpus.summaries()]
    for use in uses:
        if use.role == "data":
            use.share, use.passes = shares.get(use.name, 0), passes[use.name]
    return uses


def with_plan(described: Description, prepared: Prepared) -> Description:
    """After a change of the plan or of the holdout. No model is loaded for it."""
    plan = prepared.plan
    setup = described.setup.model_copy(update=_planned(prepared))
    uses = sources(prepared, plan.space.default() or {}, plan.length.full)
    return described.model_copy(update={"setup": setup, "sources": uses})


def _planned(prepared: Prepared) -> dict[str, Any]:
    context, length = prepared.context, prepared.plan.length
    return {
        "length": length.full,
        "longest": length.longest if length.is_searched else None,
        "validation_examples": len(context.held_out("validation")),
        "test_examples": len(context.held_out("test")),
    }


def announce(candidates: Sequence[Candidate], charges: Sequence[float]) -> None:
    """What several models have in common is said once."""
    blocks = [_lines(candidate.prepared, candidate.described) for candidate in candidates]
    study, lines = candidates[0].context.study, []
    common = [line for line in blocks[0] if len(blocks) > 1 and all(line in block for block in blocks)]
    for candidate, block, charge in zip(candidates, blocks, charges, strict=True):
        if len(blocks) > 1:
            counts = f"; a run counts as {charge:g}x" * (study.budget.unit == "runs" and charge > 1)
            block[0] = ("Model", f"{block[0][1]}, {wording.amount(candidate.parameters)} parameters{counts}")
        lines += [line for line in block if line not in common]
    for index, (label, text) in enumerate(lines := lines + common):
        gap = "\n" * (index > 0 and (label == "Model" or index == len(lines) - len(common)))
        is_repeat = index and not gap and label == lines[index - 1][0]
        logger.info("%s%-9s %s", gap, "" if is_repeat else label, text)


def _lines(prepared: Prepared, described: Description) -> list[tuple[str, str]]:
    study, facts = prepared.context.study, described.setup
    entries = prepared.plan.space.describe()
    searched = [name for name, dimension in prepared.plan.space.dimensions.items() if dimension.width]
    fixed = [f"{name} {entries[name]['prior']}" for name in entries if name not in (*searched, "mixture")]
    layout = "packed" if facts.packed else "padded"
    length, sizes = prepared.plan.length, prepared.context.sizes
    run, longest = (sizes.spelled(tokens) for tokens in (length.full, length.longest))
    tokens = f" ({length.full:,} tokens)" if sizes.known else ""
    on = f", an adapter on {facts.model}" if facts.adapter else ""
    trials, ranks = prepared.context.choices.trials_per_pass, study.gpus_per_trial
    layout += f", {trials} trials a pass" * (trials > 1) + f", {ranks} ranks a trial" * (ranks > 1)
    layout += ", sharded" * facts.sharded
    return [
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
