import sys
import time
from typing import Annotated

from typer import Option

from tunestream.cli import arguments


def run(
    settings: arguments.Settings = None,
    model: arguments.Models = None,
    data: arguments.Data = None,
    validation: arguments.Validation = None,
    test: arguments.Test = None,
    task: arguments.Task = None,
    prompt: arguments.Prompt = None,
    completion: arguments.Completion = None,
    text: arguments.Text = None,
    label: arguments.Label = None,
    text_pair: arguments.TextPair = None,
    chosen: arguments.Chosen = None,
    rejected: arguments.Rejected = None,
    system: arguments.System = None,
    budget: arguments.Budget = None,
    out: arguments.Out = None,
    workers: arguments.Workers = None,
    ray: Annotated[str | None, Option(metavar="ADDRESS", help='A Ray cluster to run on, or "local".')] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Print the expected time, memory and disk, then stop.")
    ] = False,
) -> None:
    """Tune a model. The same command resumes a study; a larger budget extends it."""
    started = time.monotonic()
    study = arguments.study_from(
        settings, model=model, data=data, validation=validation, test=test, task=task, prompt=prompt,
        completion=completion, text=text, label=label, budget=budget, out=out, workers=workers, ray=ray,
        text_pair=text_pair, chosen=chosen, rejected=rejected, system=system,
    )  # fmt: skip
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
