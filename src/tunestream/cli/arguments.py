"""The arguments that describe a study, which several commands share."""

from collections.abc import Callable
from inspect import Parameter, Signature, signature
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from tunestream.errors import InputError
from tunestream.urls import redact

if TYPE_CHECKING:
    from tunestream.config.study import Study


def _template(about: str) -> Any:
    return Option(help=about, rich_help_panel="Templates, for every source")


Settings = Annotated[
    list[str] | None,
    Argument(metavar="[STUDY.yaml] [key=value]...", help="A study file, and dotted keys to override."),
]
Model = Annotated[str | None, Option("--model", help="A Hub id or a folder.")]
Models = Annotated[
    list[str] | None,
    Option("--model", help="A Hub id or a folder, of a model or an adapter. Repeat to choose among several."),
]
Data = Annotated[
    list[str] | None,
    Option("--data", metavar="PATH", help="A file, glob, folder, URL or Hub dataset id. Repeat for several."),
]
Validation = Annotated[
    list[str] | None, Option("--validation", metavar="PATH", help="Default: held out of the data.")
]
Test = Annotated[list[str] | None, Option("--test", metavar="PATH", help="Default: held out of the data.")]
Task = Annotated[str | None, Option("--task", help="sft (the default), dpo or classify.")]
Prompt = Annotated[str | None, _template('Such as "{question}".')]
Completion = Annotated[str | None, _template('Such as "{answer}".')]
Text = Annotated[str | None, _template("Plain text, or the text to classify.")]
Label = Annotated[str | None, _template("The class of a text.")]
TextPair = Annotated[str | None, _template("The second text of a pair to classify.")]
Chosen = Annotated[str | None, _template("For dpo, the better answer.")]
Rejected = Annotated[str | None, _template("For dpo, the worse answer.")]
System = Annotated[str | None, _template("A system prompt for rows that have none.")]
Budget = Annotated[
    str | None, Option("--budget", help='"10x" epochs or given runs (the default), "30m", "50M tokens".')
]
Out = Annotated[str | None, Option("--out", metavar="DIR", help="The study's folder.")]
Workers = Annotated[int | None, Option("--workers", help="Segments that run at the same time.")]
Ray = Annotated[str | None, Option(metavar="ADDRESS", help='A Ray cluster to run on, or "local".')]

SOURCES = {"data": Data, "validation": Validation, "test": Test}
TEMPLATES = {"prompt": Prompt, "completion": Completion, "text": Text, "label": Label, "text_pair": TextPair}
TEMPLATES |= {"chosen": Chosen, "rejected": Rejected, "system": System}
STUDY = {"model": Models, **SOURCES, "task": Task, "budget": Budget, "out": Out, "workers": Workers}


def with_flags(**flags: Any) -> Callable[[Any], Any]:
    """Add these options, by name and annotation, to a command that takes them as `**flags`."""

    def add(command: Any) -> Any:
        *own, _ = signature(command).parameters.values()
        shared = [Parameter(n, own[0].kind, default=None, annotation=kind) for n, kind in flags.items()]
        command.__signature__ = Signature([own[0], *shared, *own[1:]])
        return command

    return add


def study_from(settings: list[str] | None, **flags: Any) -> "Study":
    """The study that a command line describes: the file, then the flags, then each key=value."""
    from tunestream.config.load import study_values
    from tunestream.config.overrides import apply_overrides, is_override, parse_override
    from tunestream.config.study import Study
    from tunestream.tasks import task_of

    files = [argument for argument in settings or [] if not is_override(argument)]
    if len(files) > 1:
        raise InputError(
            f'Expected one study file, but got "{redact(files[0])}" and "{redact(files[1])}".\n'
            "Give each source its own --data, and quote globs and values with spaces: 'train.length=2 epochs'"
        )
    if files and "://" in files[0]:
        raise InputError(
            f"{redact(files[0])} is a URL, and a study file must be local. Data goes after --data."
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
    task_of(study)
    return study
