"""The arguments that describe a study, which several commands share."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from tunestream.errors import InputError
from tunestream.urls import redact

if TYPE_CHECKING:
    from tunestream.config.study import Study

_TEMPLATE_FLAGS = ("prompt", "completion", "text", "label", "text_pair", "chosen", "rejected", "system")
_TEMPLATES = "Templates, for every source"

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
Prompt = Annotated[str | None, Option("--prompt", help='Such as "{question}".', rich_help_panel=_TEMPLATES)]
Completion = Annotated[
    str | None, Option("--completion", help='Such as "{answer}".', rich_help_panel=_TEMPLATES)
]
Text = Annotated[
    str | None, Option("--text", help="Plain text, or the text to classify.", rich_help_panel=_TEMPLATES)
]
Label = Annotated[str | None, Option("--label", help="The class of a text.", rich_help_panel=_TEMPLATES)]
TextPair = Annotated[
    str | None,
    Option("--text-pair", help="The second text of a pair to classify.", rich_help_panel=_TEMPLATES),
]
Chosen = Annotated[
    str | None, Option("--chosen", help="For dpo, the better answer.", rich_help_panel=_TEMPLATES)
]
Rejected = Annotated[
    str | None, Option("--rejected", help="For dpo, the worse answer.", rich_help_panel=_TEMPLATES)
]
System = Annotated[
    str | None,
    Option("--system", help="A system prompt for rows that have none.", rich_help_panel=_TEMPLATES),
]
Budget = Annotated[
    str | None, Option("--budget", help='"10x" epochs or given runs (the default), "30m", "50M tokens".')
]
Out = Annotated[str | None, Option("--out", metavar="DIR", help="The study's folder.")]
Workers = Annotated[int | None, Option("--workers", help="Segments that run at the same time.")]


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
    templates = {key: flags.pop(key) for key in _TEMPLATE_FLAGS if key in flags}
    on_command_line: list[str] = [key for key in ("data", "validation", "test") if key in flags]
    for key in on_command_line:
        flags[key] = [{"path": path, **templates} for path in flags[key]]
    overrides = dict(parse_override(argument) for argument in settings or [] if is_override(argument))
    values = study_values(files[0] if files else None, flags | overrides)
    if not on_command_line:  # The templates are then for the study file's sources.
        roles = [role for role in ("data", "validation", "test") if values.get(role)]
        values = apply_overrides(values, {f"{role}.{k}": v for role in roles for k, v in templates.items()})
    for key, example in (("model", "HuggingFaceTB/SmolLM2-135M-Instruct"), ("data", "train.jsonl")):
        if not values.get(key):
            raise InputError(f"No {key} was given. Add it to the study file, or pass --{key} {example}")
    study = Study.parse(values)
    task_of(study)
    return study
