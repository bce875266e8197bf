import sys
import time
from typing import Annotated, Any

from typer import Option

from tunestream.cli import arguments


@arguments.with_flags(**arguments.STUDY, **arguments.TEMPLATES, ray=arguments.Ray)
def run(
    settings: arguments.Settings = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Print the expected time, memory and disk, then stop.")
    ] = False,
    **flags: Any,
) -> None:
    """Tune a model. The same command resumes a study; a larger budget extends it."""
    started = time.monotonic()
    study = arguments.study_from(settings, **flags)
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
