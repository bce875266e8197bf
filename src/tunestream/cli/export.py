from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tunestream.cli.eval import TrustRemoteCode
from tunestream.errors import InputError


def export(
    folder: Annotated[Path, Argument(metavar="DIR", help="The study's folder.")],
    merge: Annotated[bool, Option("--merge", help="Merge the adapter into a stand-alone model.")] = False,
    trial: Annotated[
        int | None, Option(metavar="N", help="This trial's kept checkpoint, in place of the winner.")
    ] = None,
    to: Annotated[
        Path | None,
        Option(metavar="PATH", help="The folder for the model. Default: DIR/merged or DIR/trial-N."),
    ] = None,
    optuna: Annotated[
        str | None,
        Option(metavar="URL", help="Write the trials to an Optuna storage, like sqlite:///all.db."),
    ] = None,
    name: Annotated[str | None, Option(help="The study's name in Optuna. Default: that of DIR.")] = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Write the winning model, or another trial's, to a folder of its own, or the trials to Optuna."""
    from tunestream.store.result import load

    result = load(folder)
    if not (merge or to or optuna) and trial is None:
        raise InputError(
            "Say what to export: --merge for a stand-alone model, --to PATH for a copy of best/, "
            "--trial N for another trial's model, or --optuna URL for the trials."
        )
    if trial is not None:
        from tunestream.inference.stored_study import StoredStudy
        from tunestream.inference.trial import export_trial

        study = StoredStudy(folder, trust_remote_code=trust_remote_code, trial=trial)
        print(export_trial(study, trial, to, merge=merge))
    elif merge or to:
        from tunestream.export.model import export_model

        print(export_model(result, to, merge=merge, trust_remote_code=trust_remote_code))
    if optuna:
        from tunestream.export.trials import export_trials

        print(export_trials(result, optuna, name))
