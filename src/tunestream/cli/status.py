from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def status(
    folder: Annotated[Path, Argument(metavar="DIR", help="The study's folder.")],
    as_json: Annotated[
        bool, Option("--json", help="Print result.json so far, with null where unknown.")
    ] = False,
) -> None:
    """Show where a study stands, also while it runs."""
    from tunestream.store.result import load

    result = load(folder)
    print(result.to_json() if as_json else result)
