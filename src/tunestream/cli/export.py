from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tunestream.errors import InputError


def export(
    folder: Annotated[Path, Argument(metavar="DIR", help="The study's folder.")],
    merge: Annotated[bool, Option("--merge", help="Merge the adapter into a stand-alone model.")] = False,
    to: Annotated[
        Path | None, Option(metavar="PATH", help="The folder for the model. With --merge: DIR/merged.")
    ] = None,
    optuna: Annotated[
        str | None,
        Option(metavar="URL", help="Write the trials to an Optuna storage, like sqlite:///all.db."),
    ] = None,
    name: Annotated[str | None, Option(help="The study's name in Optuna. Default: that of DIR.")] = None,
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="To merge, run the code that comes with the base model.")
    ] = False,
) -> None:
    """Write the winning model to a folder of its own, or the trials to Optuna."""
    from tunestream.store.result import load

    result = load(folder)
    if not (merge or to or optuna):
        raise InputError(
            "Say what to export: --merge for a stand-alone model, --to PATH for a copy of best/, "
            "or --optuna URL for the trials."
        )
    if merge or to:
        from tunestream.export.model import export_model

        print(export_model(result, to, merge=merge, trust_remote_code=trust_remote_code))
    if optuna:
        from tunestream.export.trials import export_trials

        print(export_trials(result, optuna, name))
