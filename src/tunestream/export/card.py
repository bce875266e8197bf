"""The model card: README.md beside the weights. It gets published, so it holds no folder of the user's."""

import json
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath, PureWindowsPath

from tunestream import wording
from tunestream.export.prompts import left_to_the_caller, prompts_of
from tunestream.export.vllm import vllm_command
from tunestream.store.records import Description
from tunestream.store.result import Result, description_of, ranking_of
from tunestream.tasks import task_named
from tunestream.urls import redact
from tunestream.verdict import tables
from tunestream.verdict.sentence import choice_of_model, verdict_of

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_METHODS = {"lora": "LoRA", "qlora": "LoRA on a 4-bit base model", "full": "all weights trained"}


def model_card(result: Result, folder: Path, exported: bool = False, use: str = "") -> str:
    """`folder` holds the model. `use` says how to run it, if it is in another format than it was saved in."""
    described = description_of(result)
    assert described
    setup, task, name = (
        described.setup,
        task_named(described.variant),
        _text(public_name(described.setup.model)),
    )
    adapter = (folder / "adapter_config.json").is_file()
    front = {} if use else {"library_name": "peft" if adapter else task.library}
    front |= {"pipeline_tag": task.pipeline}
    # The Hub refuses a card whose base model it doesn't have, and only a Hub model has a revision.
    front |= {"base_model": setup.model} if _HUB_ID.fullmatch(setup.model) and setup.revision else {}
    tags = json.dumps(["tunestream", described.task, setup.method])
    revision = f" at revision {_text(setup.revision)}" if setup.revision else ""
    origin = f", starting from the adapter {_text(public_name(setup.adapter))}" if setup.adapter else ""
    blocks = [
        "\n".join(["---", *(f"{key}: {json.dumps(v)}" for key, v in front.items()), f"tags: {tags}", "---"]),
        f"# {name}, tuned",
        f"{'An adapter for' if adapter else 'A whole model made from'} {name}"
        f"{revision}, by {task.title} with {_METHODS[setup.method]}{origin}. "
        f"It is the best of {wording.counted(len(result.trials), 'trial')} in a tunestream study with a "
        f"budget of {result.budget}. The licences of the base model and of the data apply to it.",
        *usage(result, described, folder, exported, use),
        *_scores(result, described),
        *_data(result, described),
        *_recipe(result, described),
        "## Versions",
        markdown_table([["library", "version"], *([k, str(v)] for k, v in described.versions.items())]),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def usage(result: Result, described: Description, folder: Path, exported: bool, use: str) -> Iterator[str]:
    yield "## Use"
    task, merged = task_named(described.variant), not (folder / "adapter_config.json").is_file()
    base = stand_in_for_base(described) if exported or described.setup.multimodal else None
    if base and not merged:
        yield f"The base model was a local folder. Put the path of your copy in place of {_text(base)}."
    code = task.loading_code(described, ".", merged=merged, base=base)
    yield "In this folder:\n\n" + (use or f"```python\n{code}\n```")
    if not merged and (command := vllm_command(described, folder, ".", stand_in_for_base(described))):
        yield f"Or serve it with vLLM, and ask for the model `tuned`:\n\n```sh\n{command}\n```"
    prompts, left = prompts_of(result, described)[0], left_to_the_caller(result, described)
    if prompts.system:
        yield "The chat template adds the system prompt of training, where a request has none."
    if any(prompts.pieces) and task.input_key not in left:
        yield "The chat template puts each message into the prompt of training, so send it bare."
    for key, templates in left.items():
        yield f"**The model does not add the {key} template that it was trained with.** Fill it in yourself:"
        yield "\n".join(f"    {json.dumps(template, ensure_ascii=False)}" for template in templates)


def stand_in_for_base(described: Description) -> str | None:
    """For the path of a local base model. A bare name would be taken for a model on the Hub."""
    model = described.setup.model
    return None if _HUB_ID.fullmatch(model) else f"./{public_name(model)}"


def public_name(path: str) -> str:
    """A Hub id or a URL without its secrets; of a local path, only the last part, or a study's name.

    A web address keeps only its host and its file's name, since a shared link has its secret in the path.
    """
    if "::" in path:
        return "::".join(map(public_name, path.split("::")))
    path = path.removeprefix("file://")
    path = re.sub(r"^(https?://[^/]+)/.+/(?=[^/]+$)", r"\1/.../", redact(path))
    if "://" in path or _HUB_ID.fullmatch(path):
        return path
    local = (PureWindowsPath if "\\" in path else PurePosixPath)(path)
    return f"{local.parent.name}/best" if local.name == "best" and local.parent.name else local.name


def _scores(result: Result, described: Description) -> Iterator[str]:
    yield "## Scores"
    yield _text(choice_of_model(result))
    yield _text(verdict_of(result)[1])
    yield markdown_table(tables.titled(result, tables.scores(result)))
    split, sources = tables.by_source(result)
    if len(names := sources.get("best", {})) > 1:
        rows = [[name, *(wording.score(model.get(name)) for model in sources.values())] for name in names]
        yield markdown_table(tables.titled(result, [[f"{split} source", *sources], *rows]))
    yield markdown_table(tables.gains(result))
    yield markdown_table(tables.confirmations(result))
    setup = described.setup
    base = "The base is the adapter that training began from" if setup.adapter else "The base is untrained"
    if setup.majority_baseline:
        base = f"The {setup.baseline} gives one answer to all"
    yield (
        f"{ranking_of(result).better.capitalize()} is better. "
        f"{base}, the default was trained without tuning, and the best is this model. "
        f"{wording.counted(setup.validation_examples, 'validation example')} chose it"
        + (f", and {wording.counted(n, 'test example')} judged it." if (n := setup.test_examples) else ".")
    )


def _data(result: Result, described: Description) -> Iterator[str]:
    if table := tables.sources(result):
        places = {
            source.get("name"): public_name(path)
            for role in ("data", "validation", "test")
            for source in described.study.get(role) or []
            if (path := source.get("path"))
        }
        yield "## Data"
        column = ["from", *(places.get(source.name, "") for source in tables.source_uses(result))]
        yield markdown_table(
            [[*row, place] for row, place in zip(table, column, strict=True)] if places else table
        )


def _recipe(result: Result, described: Description) -> Iterator[str]:
    yield "## Recipe"
    yield markdown_table(tables.recipe(result, fixed=True))
    setup = described.setup
    facts = {
        "max_length": setup.max_length,
        "seed": described.study.get("seed", 0),
        "device": setup.device,
        "number type": setup.dtype,
    }
    yield markdown_table([["setting", "value"], *([k, str(v)] for k, v in facts.items())])
    yield "To train it again, see that `study.yaml` names your files, and run `tunestream run study.yaml`."


def _text(text: str) -> str:
    """Names from the data stay text in Markdown. An underscore inside a word is no emphasis."""
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", wording.printable(text))


def markdown_table(table: tables.Table) -> str:
    if len(table) < 2:
        return ""
    rows = [[_text(cell) for cell in row] for row in table]
    rows.insert(1, ["---"] * len(rows[0]))
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
