import logging
import os
import shlex
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from tunestream.cli import arguments
from tunestream.errors import InputError
from tunestream.wording import counted


@arguments.with_flags(**arguments.SOURCES, **arguments.TEMPLATES)
def init(
    model: arguments.Model = None,
    task: Annotated[
        str | None, Option("--task", help="As for `run`. Default: what the data suggests.")
    ] = None,
    config: Annotated[
        Path | None,
        Option("--from", metavar="CONFIG", help="A TRL, Axolotl or torchtune configuration to carry over."),
    ] = None,
    to: Annotated[Path, Option("--to", metavar="PATH", help="The file to write.")] = Path("study.yaml"),
    force: Annotated[bool, Option("--force", help="Replace the file if it exists.")] = False,
    **flags: Any,
) -> None:
    """Write a commented study file from what the data holds, or from a trainer's configuration."""
    # An empty file holds nothing to lose, and is what `tunestream init > study.yaml` starts with.
    if not force and os.path.isfile(to) and os.path.getsize(to):
        raise InputError(f"{to} exists already. Name another file with --to, or replace it with --force.")
    if config and to.exists() and config.exists() and to.samefile(config):
        raise InputError(f"{to} is the configuration itself. Name another file with --to.")
    given = {key: value for key, value in (flags | {"model": model, "task": task}).items() if value}
    left = 0
    if config:
        from tunestream.config.converted import converted_study

        templates = {key: given.pop(key) for key in arguments.TEMPLATES if key in given}
        written, left = converted_study(config, to, given, templates)
    else:
        from tunestream.report.findings import Findings
        from tunestream.report.first_study import EXAMPLE_PATH, first_study

        study = arguments.study_from(None, **flags | {"model": "none", "data": [EXAMPLE_PATH]} | given)
        findings = Findings(study, has_model=bool(model), has_data="data" in given, has_task=bool(task))
        written = first_study(findings, to)
    try:
        to.parent.mkdir(parents=True, exist_ok=True)
        to.write_text(written, encoding="utf-8")
    except OSError as error:
        raise InputError(f"Cannot write {to}: {error.strerror}. Name another file with --to.") from None
    print(written, end="")
    logger = logging.getLogger("tunestream")
    if left:
        logger.warning(
            "%s of %s could not be carried over: see the list above.", counted(left, "key"), config
        )
    logger.info("Wrote %s. Check it with: tunestream inspect %s", to, shlex.quote(str(to)))
