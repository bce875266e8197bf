from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def report(
    folder: Annotated[Path, Argument(metavar="DIR", help="The study's folder.")],
    to: Annotated[
        Path | None, Option(metavar="PATH", help="The file to write. Default: DIR/report.html.")
    ] = None,
) -> None:
    """Write a study's report, one HTML file that works offline. The study may be running."""
    from tunestream.report.html import write_report
    from tunestream.store.result import load

    print(write_report(load(folder), to / "report.html" if to and to.is_dir() else to))
