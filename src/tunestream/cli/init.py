import logging
import os
from pathlib import Path
from typing import Annotated

from typer import Option

from tunestream.cli import arguments
from tunestream.errors import InputError


def init(
    model: arguments.Model = None,
    data: arguments.Data = None,
    validation: arguments.Validation = None,
    test: arguments.Test = None,
    task: Annotated[
        str | None, Option("--task", help="As for `run`. Default: what the data suggests.")
    ] = None,
    prompt: arguments.Prompt = None,
    completion: arguments.Completion = None,
    text: arguments.Text = None,
    label: arguments.Label = None,
    text_pair: arguments.TextPair = None,
    chosen: arguments.Chosen = None,
    rejected: arguments.Rejected = None,
    system: arguments.System = None,
    to: Annotated[Path, Option("--to", metavar="PATH", help="The file to write.")] = Path("study.yaml"),
    force: Annotated[bool, Option("--force", help="Replace the file if it exists.")] = False,
) -> None:
    """Write a commented study file from what the data holds, and print it."""
    # An empty file holds nothing to lose, and is what `tunestream init > study.yaml` starts with.
    if not force and os.path.isfile(to) and os.path.getsize(to):
        raise InputError(f"{to} exists already. Name another file with --to, or replace it with --force.")
    from tunestream.report.findings import Findings
    from tunestream.report.first_study import EXAMPLE_PATH, first_study

    study = arguments.study_from(
        None, model=model or "none", data=data or [EXAMPLE_PATH], validation=validation,
        test=test, task=task, prompt=prompt, completion=completion, text=text, label=label,
        text_pair=text_pair, chosen=chosen, rejected=rejected, system=system,
    )  # fmt: skip
    findings = Findings(study, has_model=bool(model), has_data=bool(data), has_task=bool(task))
    written = first_study(findings, to)
    try:
        to.parent.mkdir(parents=True, exist_ok=True)
        to.write_text(written, encoding="utf-8")
    except OSError as error:
        raise InputError(f"Cannot write {to}: {error.strerror}. Name another file with --to.") from None
    print(written, end="")
    logging.getLogger("tunestream").info("Wrote %s. Check it with: tunestream inspect %s", to, to)
