"""The arguments that several commands share, and the study that they describe."""

from collections.abc import Callable
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from tunestream.errors import InputError
from tunestream.urls import redact

if TYPE_CHECKING:
    from tunestream.config.study import Study


def option(kind: Any, about: str, metavar: str | None = None, **more: Any) -> Any:
    """An annotation for `with_flags`."""
    return Annotated[kind | None, Option(help=about, metavar=metavar, **more)]


Settings = Annotated[
    list[str] | None,
    Argument(metavar="[STUDY.yaml] [key=value]...", help="A study file, and dotted keys to override."),
]
Folder = Annotated[Path, Argument(metavar="DIR", help="The study's folder.")]
Out = Annotated[str | None, Option(metavar="DIR", help="The study's folder.")]
Ray = Annotated[str | None, Option(metavar="ADDRESS", help='A Ray cluster to run on, or "local".')]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Trust = Annotated[
    bool, Option("--trust-remote-code", help="Run the code that the study names, or that its model brings.")
]

SOURCES = {
    "data": option(list[str], "A file, glob, folder, URL or Hub dataset id. Repeat for several.", "PATH"),
    "validation": option(list[str], "Default: held out of the data.", "PATH"),
    "test": option(list[str], "Default: held out of the data.", "PATH"),
}
TEMPLATES = {
    name: option(str, about, rich_help_panel="Templates, for every source")
    for name, about in {
        "prompt": 'Such as "{question}".',
        "completion": 'Such as "{answer}".',
        "text": "Plain text, a text to label, or a query.",
        "label": "The class, labels, score or tags of a text.",
        "text_pair": "The second text of a pair, or a query's passage.",
        "chosen": "For dpo, the better answer.",
        "rejected": "For dpo, the worse answer; for a query, its negatives.",
        "system": "A system prompt for rows that have none.",
    }.items()
}
STUDY = {
    "model": option(
        list[str], "A Hub id or a folder, of a model or an adapter. Repeat to choose among them."
    ),
    **SOURCES,
    "task": option(str, "sft, dpo, classify, regress, tag, embed, rerank or grpo. Default: what fits."),
    "reward": option(list[str], "For grpo: module:function, exact_match or valid_json. Repeat for a sum."),
    "metric": option(str, "What chooses the winner, such as exact_match. Default: the task's own."),
    "budget": option(str, '"10x" epochs or given runs (the default), "30m", "50M tokens".'),
    "out": Out,
    "workers": option(int, "Segments that run at the same time."),
    "gpus_per_trial": option(int, "The GPUs that train each trial together."),
    **TEMPLATES,
}


def with_flags(**flags: Any) -> Callable[[Any], Any]:
    """Add these options, by name and annotation, to a command that takes them as `**flags`."""

    def add(command: Any) -> Any:
        *own, _ = signature(command).parameters.values()
        shared = [Parameter(n, own[0].kind, default=None, annotation=kind) for n, kind in flags.items()]
        required = sum(parameter.default is Parameter.empty for parameter in own)
        command.__signature__ = Signature([*own[:required], *shared, *own[required:]])
        return command

    return add


def study_from(settings: list[str] | None, **flags: Any) -> "Study":
    """The study that a command line describes: the file, then the flags, then each key=value."""
    from tunestream.config.load import study_values
    from tunestream.config.overrides import apply_overrides, is_override, parse_override
    from tunestream.config.study import Study
    from tunestream.tasks import check_for_any_task, task_of

    files = [argument for argument in settings or [] if not is_override(argument)]
    if len(files) > 1 or any("://" in file for file in files):
        raise InputError(
            f"Expected one local study file, but got {' and '.join(repr(redact(file)) for file in files)}.\n"
            "Give each source its own --data, and quote globs and values with spaces: 'train.length=2 epochs'"
        )
    flags = {key: value for key, value in flags.items() if value not in (None, [])}
    if isinstance(models := flags.get("model"), list) and len(models) == 1:
        flags["model"] = models[0]
    templates = {key: flags.pop(key) for key in TEMPLATES if key in flags}
    on_command_line: list[str] = [key for key in SOURCES if key in flags]
    for key in on_command_line:
        flags[key] = [{"path": path, **templates} for path in flags[key]]
    overrides = dict(parse_override(argument) for argument in settings or [] if is_override(argument))
    values = study_values(files[0] if files else None, flags | overrides)
    if not on_command_line:  # The templates are then for the study file's sources.
        roles = [role for role in SOURCES if values.get(role)]
        values = apply_overrides(values, {f"{role}.{k}": v for role in roles for k, v in templates.items()})
    for key, example in (("model", "HuggingFaceTB/SmolLM2-135M-Instruct"), ("data", "train.jsonl")):
        if not values.get(key):
            raise InputError(f"No {key} was given. Add it to the study file, or pass --{key} {example}")
    study = Study.parse(values)
    check_for_any_task(study, task_of)
    return study
