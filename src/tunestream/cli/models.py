"""The commands that score a study's model, and hand it over."""

import glob
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from tunestream.cli.arguments import SOURCES, TEMPLATES, Folder, Json, Trust, option, study_from, with_flags
from tunestream.errors import InputError, no_such_file

if TYPE_CHECKING:
    from tunestream.config.source import Source
    from tunestream.inference.stored_study import StoredStudy

_METRIC = "Such as chrf or module:function. Repeat for several. Default: the study's, and the loss."
_MORE = Argument(metavar="[data.KEY=VALUE]...", help="How to read the data, such as data.load.split=test.")
_scoring_flags = with_flags(
    more=Annotated[list[str] | None, _MORE],
    data=SOURCES["data"],
    metric=option(list[str], _METRIC, "NAME"),
    keep_trained=Annotated[bool, Option("--keep-trained", help="Also score rows that were trained on.")],
    task=option(str, "For a model that is no study's. Default: what fits."),
    trust=Trust,
    **TEMPLATES,
)


@_scoring_flags
def eval(
    folder: Annotated[str, Argument(metavar="DIR", help="A study's folder, a model's, or a Hub id.")],
    predictions: Annotated[
        Path | None, Option(metavar="FILE.jsonl", help="Write each example's answer and score.")
    ] = None,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Score a model on new data. A study's reads the data as it did its own, and stands beside its base."""
    if not (sources := _sources(flags)):
        raise InputError("Give the data to score on, as in --data test.jsonl")
    from tunestream.inference import views
    from tunestream.inference.any_model import opened
    from tunestream.inference.evaluation import Evaluation

    [study], file = (
        opened([folder], sources, flags["task"], bool(flags["trust"])),
        predictions and predictions.expanduser(),
    )
    if file:
        views.check_destination(file, study, sources, "--predictions", (".jsonl", ".json"))
    found = Evaluation([study], sources, flags["metric"] or [], flags["keep_trained"], predicts=bool(file))
    if file:
        views.write_predictions(found, file)
    views.print_evaluation(found, as_json)


@_scoring_flags
def compare(
    a: Annotated[str, Argument(metavar="A", help="A study's folder, a model's, or a Hub id.")],
    b: Annotated[str, Argument(metavar="B", help="Another. The gain is that of B over A.")],
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Say which of two studies or models is better, on --data or on the studies' test rows."""
    sources = _sources(flags)
    from tunestream.inference.any_model import opened
    from tunestream.inference.evaluation import Evaluation
    from tunestream.inference.views import print_comparison

    studies = opened([a, b], sources, flags["task"], bool(flags["trust"]))
    print_comparison(Evaluation(studies, sources, flags["metric"] or [], flags["keep_trained"]), as_json)


@with_flags(
    more=Annotated[list[str] | None, _MORE],
    data=SOURCES["data"],
    trust=Trust,
    **{key: TEMPLATES[key] for key in ("prompt", "text", "text_pair", "system")},
)
def predict(
    folder: Folder,
    to: Annotated[Path, Option(metavar="FILE", help="It ends in .jsonl, .csv or .parquet.")],
    max_new_tokens: Annotated[
        int | None, Option(min=1, help="The longest answer. Default: the study's.")
    ] = None,
    **flags: Any,
) -> None:
    """Write each row of --data with the study's prediction. Run it again to go on after a stop."""
    if not (sources := _sources(flags)):
        raise InputError("Give the rows to answer, as in --data new.jsonl")
    from tunestream.inference.prediction import Predictor
    from tunestream.inference.row_files import WRITERS
    from tunestream.inference.views import check_destination

    study, file = _stored(folder, flags["trust"]), to.expanduser()
    check_destination(file, study, sources, "--to", [*WRITERS])
    Predictor(study).write(sources, file, max_new_tokens)
    print(file)


def export(
    folder: Folder,
    merge: Annotated[bool, Option("--merge", help="Merge the adapter into a stand-alone model.")] = False,
    trial: Annotated[int | None, Option(metavar="N", help="This trial, in place of the winner.")] = None,
    format: Annotated[Literal["gguf", "onnx"] | None, Option(help="Convert the model.")] = None,
    quantize: Annotated[str | None, Option(metavar="TYPE", help="GGUF: such as q8_0. ONNX: int8.")] = None,
    check: Annotated[bool, Option(help="Score a merged or converted model on held-out rows.")] = True,
    to: Annotated[Path | None, Option(metavar="PATH", help="Default: a folder in DIR.")] = None,
    optuna: Annotated[str | None, Option(metavar="URL", help="A storage, like sqlite:///all.db.")] = None,
    name: Annotated[str | None, Option(help="The study's name in Optuna. Default: that of DIR.")] = None,
    trust: Trust = False,
) -> None:
    """Write the winning model, or another trial's, to a folder of its own, or the trials to Optuna."""
    from tunestream.store.result import load

    if trial is not None or merge or to or format or quantize:
        from tunestream.inference.exporting import export as write
        from tunestream.report.summary import aligned

        to, scores = write(
            _stored(folder, trust, trial), to, trial, format or "merged" * merge, quantize, check
        )
        for line in aligned(scores):
            print(line, file=sys.stderr)  # Scripts read the folder from stdout.
        print(to)
    elif not optuna:
        raise InputError("Say what to export, with --merge, --format, --to, --trial or --optuna. See --help.")
    if optuna:
        from tunestream.export.trials import export_trials

        print(export_trials(load(folder), optuna, name))


def _stored(folder: Path, trust: bool, trial: int | None = None) -> "StoredStudy":
    from tunestream.inference.stored_study import StoredStudy

    return StoredStudy(folder, trust_remote_code=trust, trial=trial)


def _sources(flags: dict[str, Any]) -> "list[Source]":
    """Further paths may follow one --data, as a shell's glob gives them."""
    from tunestream.config.overrides import is_override

    more, templates = flags["more"] or [], {key: flags.get(key) for key in TEMPLATES}
    settings, paths = list(filter(is_override, more)), [word for word in more if not is_override(word)]
    if others := [setting for setting in settings if not setting.startswith("data.")]:
        raise InputError(f'Got "{others[0]}", but only keys of the data can be set: data.load.split=test')
    if not flags["data"]:
        if more or any(templates.values()):
            raise InputError(f"Name the data with --data, as in --data {(paths or ['test.jsonl'])[0]}")
        return []
    sources = study_from(settings, model="none", data=[*flags["data"], *paths], **templates).data
    for path in (source.path or "" for source in sources):
        if os.path.isabs(path) and not (os.path.exists(path) or glob.has_magic(path) or "::" in path):
            raise no_such_file(path)
    return sources
