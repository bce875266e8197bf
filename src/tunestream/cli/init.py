import logging
import os
import shlex
from pathlib import Path
from typing import Annotated

from typer import Option

from tunestream.cli import arguments
from tunestream.errors import InputError
from tunestream.wording import counted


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
    config: Annotated[
        Path | None,
        Option("--from", metavar="CONFIG", help="A TRL, Axolotl or torchtune configuration to carry over."),
    ] = None,
    to: Annotated[Path, Option("--to", metavar="PATH", help="The file to write.")] = Path("study.yaml"),
    force: Annotated[bool, Option("--force", help="Replace the file if it exists.")] = False,
) -> None:
    """Write a commented study file from what the data holds, or from a trainer's configuration."""
    # An empty file holds nothing to lose, and is what `tunestream init > study.yaml` starts with.
    if not force and os.path.isfile(to) and os.path.getsize(to):
        raise InputError(f"{to} exists already. Name another file with --to, or replace it with --force.")
    if config and to.exists() and config.exists() and to.samefile(config):
        raise InputError(f"{to} is the configuration itself. Name another file with --to.")
    left = 0
    if config:
        from tunestream.config.converted import converted_study

        flags = {"model": model, "data": data, "validation": validation, "test": test, "task": task}
        templates = {"prompt": prompt, "completion": completion, "text": text, "label": label}
        templates |= {"text_pair": text_pair, "chosen": chosen, "rejected": rejected, "system": system}
        written, left = converted_study(
            config, to, {k: v for k, v in flags.items() if v}, {k: v for k, v in templates.items() if v}
        )
    else:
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
    logger = logging.getLogger("tunestream")
    if left:
        logger.warning(
            "%s of %s could not be carried over: see the list above.", counted(left, "key"), config
        )
    logger.info("Wrote %s. Check it with: tunestream inspect %s", to, shlex.quote(str(to)))
