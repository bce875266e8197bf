import glob
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import orjson
from typer import Argument, Option

from tunestream.cli import arguments
from tunestream.errors import InputError, no_such_file

if TYPE_CHECKING:
    from tunestream.config.source import Source

Folder = Annotated[Path, Argument(metavar="DIR", help="The study's folder.")]
More = Annotated[
    list[str] | None,
    Argument(metavar="[data.KEY=VALUE]...", help="How to read the data, such as data.load.split=test."),
]
Json = Annotated[bool, Option("--json", help="Print the figures as one JSON object.")]
TrustRemoteCode = Annotated[
    bool,
    Option("--trust-remote-code", help="Run the code that the study names, or that its base model brings."),
]
KeepTrained = Annotated[bool, Option("--keep-trained", help="Also score rows that were trained on.")]


def eval(
    folder: Folder,
    more: More = None,
    data: arguments.Data = None,
    metric: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="Such as exact_match, chrf, bleu, rouge_l, valid_json or module:function. Repeat for "
            "several. Default: the study's. The loss is always given.",
        ),
    ] = None,
    predictions: Annotated[
        Path | None,
        Option(metavar="FILE.jsonl", help="Write each example's prompt, reference, answer and score."),
    ] = None,
    as_json: Json = False,
    prompt: arguments.Prompt = None,
    completion: arguments.Completion = None,
    text: arguments.Text = None,
    label: arguments.Label = None,
    text_pair: arguments.TextPair = None,
    chosen: arguments.Chosen = None,
    rejected: arguments.Rejected = None,
    system: arguments.System = None,
    keep_trained: KeepTrained = False,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Score a study's model on new data, beside its base model. The data is read as the study's was."""
    sources = new_sources(
        data, more, prompt=prompt, completion=completion, text=text, label=label, text_pair=text_pair,
        chosen=chosen, rejected=rejected, system=system,
    )  # fmt: skip
    if not sources:
        raise InputError("Give the data to score on, as in --data test.jsonl")
    from tunestream.inference.evaluation import evaluate
    from tunestream.inference.stored_study import StoredStudy
    from tunestream.inference.views import print_evaluation

    study = StoredStudy(folder, trust_remote_code=trust_remote_code)
    found = evaluate(
        study, sources, metric or [], predictions and predictions.expanduser(), keep_trained=keep_trained
    )
    if as_json:
        print_json(found.as_json())
    else:
        print_evaluation(found)


def new_sources(data: list[str] | None, more: list[str] | None, **templates: str | None) -> "list[Source]":
    """Further paths may follow one --data, as a shell's glob gives them."""
    from tunestream.config.overrides import is_override

    settings = [argument for argument in more or [] if is_override(argument)]
    paths = [argument for argument in more or [] if not is_override(argument)]
    if other := next((setting for setting in settings if not setting.startswith("data.")), None):
        raise InputError(
            f'Got "{other}", but only how the data is read can be set, as in data.load.split=test.'
        )
    if not data:
        if paths or settings or any(templates.values()):
            raise InputError(f"Name the data with --data, as in --data {(paths or ['test.jsonl'])[0]}")
        return []
    sources = arguments.study_from(settings, model="none", data=[*data, *paths], **templates).data
    for path in (source.path or "" for source in sources):
        if os.path.isabs(path) and not (os.path.exists(path) or glob.has_magic(path) or "::" in path):
            raise no_such_file(path)
    return sources


def print_json(values: dict[str, Any]) -> None:
    """In ASCII, which every terminal takes, and with null for a score that is not finite."""
    print(json.dumps(orjson.loads(orjson.dumps(values, option=orjson.OPT_SERIALIZE_NUMPY)), indent=2))
