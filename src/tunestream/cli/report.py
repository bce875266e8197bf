from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tunestream.errors import InputError


def report(
    folder: Annotated[Path, Argument(metavar="DIR", help="The study's folder.")],
    to: Annotated[
        Path | None, Option(metavar="PATH", help="The file to write. Default: DIR/report.html.")
    ] = None,
) -> None:
    """Write a study's report, one HTML file that works offline. The study may be running."""
    from tunestream.report.html import write_report
    from tunestream.store.result import load

    to = to / "report.html" if to and to.is_dir() else to
    if to and to.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--to: {to} is no folder and no .html file. Give a name like report.html.")
    print(write_report(load(folder), to))
