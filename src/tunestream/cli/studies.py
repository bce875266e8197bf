"""The commands that write, check, run and show a study."""

import json
import logging
import os
import shlex
import sys
import time
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from tunestream.cli import arguments
from tunestream.cli.arguments import STUDY, TEMPLATES, Folder, Json, Settings, option, study_from, with_flags
from tunestream.errors import InputError


@with_flags(**STUDY, ray=arguments.Ray)
def run(
    settings: Settings = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only estimate time, memory and disk.")] = False,
    **flags: Any,
) -> None:
    """Tune a model. The same command resumes a study; a larger budget extends it."""
    started = time.monotonic()
    study = study_from(settings, **flags)
    try:
        from tunestream import api, finetune
        from tunestream.report.summary import print_summary

        if dry_run:
            print(finetune.dry_run(study, started=started))
        else:
            print_summary(api.run_study(study, started=started, progress=True))
    except KeyboardInterrupt:
        print("Interrupted. The same command goes on from here.", file=sys.stderr)
        raise


@with_flags(**STUDY, rows=option(str, "For each source. Default: 3, shortened; with --json, all.", "N|all"))
def inspect(settings: Settings = None, as_json: Json = False, **flags: Any) -> None:
    """Show exactly what would be trained. No model weights are loaded."""
    rows = flags.pop("rows")
    limit = int(rows) if rows and rows.isdecimal() and len(rows) < 19 else None
    if limit is None and rows is not None and rows.lower() != "all":
        raise InputError(f'--rows: got "{rows}". Give a number of examples, or all.')
    study = study_from(settings, **flags)
    from tunestream.report.inspection import inspections
    from tunestream.report.inspection_view import show

    for index, inspection in enumerate(inspections(study)):
        with inspection:
            if as_json:
                sys.stdout.writelines(inspection.json_lines(limit))
            else:
                print(end="\n" * bool(index))
                show(inspection, 3 if rows is None else limit, shorten=rows is None)


@with_flags(
    model=option(str, "A Hub id or a folder."),
    **arguments.SOURCES,
    task=option(str, "As for `run`. Default: what the data suggests."),
    reward=arguments.STUDY["reward"],
    **TEMPLATES,
)
def init(
    config: Annotated[
        Path | None, Option("--from", metavar="CONFIG", help="A TRL, Axolotl or torchtune configuration.")
    ] = None,
    to: Annotated[Path, Option(metavar="PATH", help="The file to write.")] = Path("study.yaml"),
    force: Annotated[bool, Option("--force", help="Replace the file if it exists.")] = False,
    **flags: Any,
) -> None:
    """Write a commented study file from what the data holds, or from a trainer's configuration."""
    # An empty file holds nothing to lose, and is what `tunestream init > study.yaml` starts with.
    if not force and os.path.isfile(to) and os.path.getsize(to):
        raise InputError(f"{to} exists already. Name another file with --to, or replace it with --force.")
    if config and to.exists() and config.exists() and to.samefile(config):
        raise InputError(f"{to} is the configuration itself. Name another file with --to.")
    given = {key: value for key, value in flags.items() if value}
    if config:
        from tunestream.config.converted import converted_study

        templates = {key: given.pop(key) for key in TEMPLATES if key in given}
        written = converted_study(config, to, given, templates)
    else:
        from tunestream.report.findings import Findings
        from tunestream.report.first_study import EXAMPLE_PATH, first_study

        study = study_from(None, **flags | {"model": "none", "data": [EXAMPLE_PATH]} | given)
        has = {f"has_{key}": key in given for key in ("model", "data")}
        written = first_study(Findings(study, **has), to)
    try:
        to.parent.mkdir(parents=True, exist_ok=True)
        to.write_text(written, encoding="utf-8")
    except OSError as error:
        raise InputError(f"Cannot write {to}: {error.strerror}. Name another file with --to.") from None
    print(written, end="")
    check = shlex.join(["tunestream", "inspect", str(to)])
    logging.getLogger("tunestream").info(f"Wrote {to}. Read its comments, and check it with: {check}")


def status(folder: Folder, as_json: Json = False) -> None:
    """Show where a study stands, also while it runs. Its JSON is result.json so far."""
    from tunestream.store.result import load

    print(load(folder).to_json() if as_json else load(folder))


def report(
    folder: Folder,
    to: Annotated[Path | None, Option(metavar="PATH", help="Default: DIR/report.html.")] = None,
) -> None:
    """Write a study's report, one HTML file that works offline. The study may be running."""
    from tunestream.report.html import write_report
    from tunestream.store.result import load

    to = to / "report.html" if to and to.is_dir() else to
    if to and to.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--to: {to} is no folder and no .html file. Give a name like report.html.")
    print(write_report(load(folder), to))


def schema() -> None:
    """Print the study file's JSON Schema, for editors."""
    from tunestream.config.schema import study_schema
    from tunestream.tasks import all_tasks

    print(json.dumps(study_schema({task.name: task.metrics for task in all_tasks()}), indent=2))
