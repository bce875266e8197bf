"""`tunestream sweep`: search the hyperparameters of an outside command."""

import logging
import os
import shlex
import shutil
from contextlib import closing
from pathlib import Path

from tunestream.config.sweep import Sweep
from tunestream.errors import InputError, import_extra
from tunestream.report.html import write_report
from tunestream.report.observers import check_trackers, log_result, observers_for
from tunestream.search.ranking import Ranking, parse_requirements
from tunestream.search.space import Space
from tunestream.store.folder import StudyFolder
from tunestream.store.result import Result
from tunestream.sweep.command import CommandTemplate
from tunestream.tuning.driver import drive
from tunestream.tuning.settings import Settings
from tunestream.wording import printable, short_path

logger = logging.getLogger(__name__)

_REPORT_SECONDS = 1.0


def run_sweep(sweep: Sweep, *, started: float | None = None) -> tuple[Result, list[str]]:
    """The result, and the lines that hand the winner over."""
    if os.name != "posix":
        raise InputError("tunestream sweep needs Linux or macOS. On Windows, run it in WSL.")
    from tunestream.sweep.objective import CommandObjective
    from tunestream.sweep.process import wait_for_all

    space = Space.parse(sweep.search)
    template, settings = _prepare(sweep, space)
    with StudyFolder(sweep.out or Path("runs", f"sweep-{template.name}"), started=started) as folder:
        assert folder.path
        trials = folder.path / "trials"
        _agree(folder, sweep, template)
        wait_for_all(trials)
        if folder.database.is_empty():  # The logs of a start that achieved nothing.
            shutil.rmtree(trials, ignore_errors=True)
        if template.config:
            logger.info("Each trial gets a copy of %s.", template.config.path)
        logger.info("Each trial's folder and log are in %s.", short_path(trials))
        has_reported = any(segment.value is not None for segment in folder.database.segments())
        observers = observers_for(sweep.trackers, folder.path, terminal=True, metric=sweep.metric)
        try:
            with closing(CommandObjective(sweep, template, trials, has_reported=has_reported)) as objective:
                drive(objective, space, folder, settings, observers)
        finally:
            wait_for_all(trials)
        lines = _hand_over(folder, template, space, settings)
        result = folder.write_result()
        write_report(result)
        log_result(sweep.trackers, result)
    return result, lines


def _prepare(sweep: Sweep, space: Space) -> tuple[CommandTemplate, Settings]:
    template = CommandTemplate(sweep, space)
    check_trackers(sweep.trackers)
    if template.resumes and sweep.steps is None:
        raise InputError("{trial.stop} counts in reports of the metric. Give those of a full run as --steps.")
    if sweep.budget.unit == "tokens":
        raise InputError('budget: a sweep cannot count tokens. Give full runs ("10x") or a time ("30m").')
    if sweep.tensorboard:
        import_extra("tensorboard", "tensorboard", "Reading event files")
        if (sweep.workers > 1 or sweep.ray) and "{trial." not in sweep.tensorboard:
            raise InputError(
                f"Trials that run at once would all write their events to {sweep.tensorboard}.\n"
                "Have the command write them to {trial.folder}, and give that as --tensorboard."
            )
    direction = "maximize" if sweep.maximize else "minimize"
    return template, Settings(
        steps=sweep.steps or 1,
        budget=sweep.budget,
        reserve_seconds=min(_REPORT_SECONDS, 0.1 * sweep.budget.amount),
        seed=sweep.seed,
        ranking=Ranking(direction, require=parse_requirements(sweep.require)),
        workers=sweep.workers,
        gpus_per_trial=sweep.gpus_per_trial,
        timeout=sweep.timeout,
        ray=sweep.ray,
        files=[Path(file) for file in sweep.files],
        policy=sweep.policy,
        first=sweep.try_first,
        start_from=sweep.start_from,
        restarts=not template.resumes,
    )


def _agree(folder: StudyFolder, sweep: Sweep, template: CommandTemplate) -> None:
    if folder.facts.identity and "command" not in folder.facts.identity:
        raise InputError(f"{folder.path} holds a study made by tune(). Choose another folder with --out.")
    identity = sweep.model_dump(include={"command", "env", "pattern", "tensorboard", "average"})
    folder.agree(
        identity | {"metric": {"name": sweep.metric}, "config": template.config and template.config.leaves}
    )


def _hand_over(folder: StudyFolder, template: CommandTemplate, space: Space, settings: Settings) -> list[str]:
    if not (folder.path and (best := folder.result().best)):
        return []
    # In a folder of its own, or the command would overwrite the winner, or resume it.
    home, fresh = (folder.path / name / str(best.trial) for name in ("trials", "repeats"))
    if template.config or template.uses_folder:
        fresh.mkdir(parents=True, exist_ok=True)
    own = {"folder": str(fresh), "number": best.trial, "seed": settings.seed, "start": 0}
    own |= {"stop": settings.steps, "total_steps": settings.steps}
    command = str(template.prepare(template.values(space.from_json(best.params), own)))
    (folder.path / "repeat.sh").write_bytes(os.fsencode(f"cd {shlex.quote(os.getcwd())} && {command}\n"))
    lines = ["", f"The winner's folder: {printable(short_path(home))}"]
    if not template.uses_folder:
        lines += ["It holds no model unless the command saves to {trial.folder}."]
    return [*lines, "To repeat the winner:", f"    {command}"]
