import sys
from typing import Annotated, Any

from typer import Option

from tunestream.cli import arguments
from tunestream.errors import InputError

Rows = Annotated[
    str | None,
    Option(
        "--rows", metavar="N|all", help="Examples of each source. Default: 3, shortened; with --json, all."
    ),
]


@arguments.with_flags(**arguments.STUDY, **arguments.TEMPLATES)
def inspect(
    settings: arguments.Settings = None,
    rows: Rows = None,
    as_json: Annotated[bool, Option("--json", help="One JSON object a line for each example.")] = False,
    **flags: Any,
) -> None:
    """Show exactly what would be trained. No model weights are loaded."""
    limit = _limit(rows)
    study = arguments.study_from(settings, **flags)
    from tunestream.report.inspection import inspections
    from tunestream.report.inspection_view import show

    for index, inspection in enumerate(inspections(study)):
        with inspection:
            if as_json:
                sys.stdout.writelines(inspection.json_lines(limit))
            else:
                print(end="\n" * bool(index))
                show(inspection, 3 if rows is None else limit, shorten=rows is None)


def _limit(rows: str | None) -> int | None:
    if rows is None or rows.lower() == "all":
        return None
    if not rows.isdecimal() or len(rows) > 18:
        raise InputError(f'--rows: got "{rows}". Give a number of examples, or all.')
    return int(rows)
