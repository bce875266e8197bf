"""The entry points. A study's folder is opened, upgraded, watched and reported on here."""

import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunestream import migrations
from tunestream.code_digest import code_digest
from tunestream.config.units import Budget, parse_bytes, parse_timeout
from tunestream.errors import InputError
from tunestream.functions import check_row_options, search
from tunestream.report.observers import check_trackers, log_result, observers_for
from tunestream.search.ranking import Ranking
from tunestream.search.space import Space
from tunestream.store.folder import StudyFolder
from tunestream.store.result import Result, handed_over
from tunestream.tuning.settings import Settings
from tunestream.workers.interrupts import stopping_on_signals
from tunestream.workers.trial import Trial

if TYPE_CHECKING:
    from tunestream.config.load import StudyLike
    from tunestream.config.study import Study
    from tunestream.config.sweep import Sweep
    from tunestream.data.plain.stream import RowStream
    from tunestream.text.stream import TokenStream

_REPORT_SECONDS = 1.0


class _Default(str):
    """An argument's default, which `is` tells from the same word given by the caller."""


_ASSUMED = _Default("minimize")


def run(study: "StudyLike", *, progress: bool = True) -> Result:
    """Fine-tune a model, and search its settings. The same call resumes, and a larger budget extends.

    Args:
        study: A study file's path, or a dict with the same keys.
        progress: Show the search on stderr.
    """
    started = time.monotonic()
    from tunestream.config.load import load_study

    return run_study(load_study(study), started=started, progress=progress)


def run_study(study: "Study", *, started: float, progress: bool) -> Result:
    from tunestream import finetune

    study, trackers = finetune.checked(study), check_trackers(study.trackers)
    with stopping_on_signals(), _opened(study.out, plain=True, started=started) as folder:
        of_search, of_repeats = (partial(observers_for, own, folder.path, progress) for own in (trackers, ()))
        finetune.fine_tune(study, folder, migrations.context_class(folder.database), of_search, of_repeats)
        return _report(folder, trackers)


def run_sweep(sweep: "Sweep", *, started: float | None = None) -> tuple[Result, list[str]]:
    """The result, and the lines that hand the winner over."""
    from tunestream.sweep import CommandSearch

    search, trackers = CommandSearch(sweep), check_trackers(sweep.trackers)
    with _opened(search.out, started=started) as folder:
        lines = search.run(folder, partial(observers_for, trackers, folder.path, True))
        return _report(folder, trackers), lines


def tune(
    objective: Callable[[Trial], Any],
    space: Mapping[str, Any],
    *,
    steps: int,
    budget: str,
    seed: int = 0,
    direction: str | Mapping[str, str] = _ASSUMED,
    out: str | os.PathLike[str] | None = None,
    workers: int = 1,
    policy: Any = "auto",
    try_first: Sequence[Mapping[str, Any]] | Mapping[str, Any] = (),
    start_from: str | os.PathLike[str] | None = None,
    ray: str | None = None,
    files: Sequence[str | os.PathLike[str]] = (),
    checkpoint_limit: str | int | None = None,
    trackers: Sequence[str] = (),
    progress: bool | None = None,
    keep: str = "last",
    timeout: str | float | None = None,
    require: Mapping[str, str | Sequence[str]] | None = None,
    data: Any = None,
    validation: Any = None,
    test: Any = None,
    folds: int | None = None,
    confirm: int = 0,
) -> Result:
    """Search `space` for the parameters with which `objective` ends best.

    Args:
        objective: Called once for each segment of a trial. It trains inside `trial.steps(...)` and
            returns the metric.
        space: Each parameter's range or choices: `{"lr": {"low": 1e-5, "high": 1e-2, "log": True}}`.
        steps: The length of one full run; 1 for a function that runs in one piece.
        budget: Full runs ("10x") or a time ("30m").
        seed: Decides the search, and `trial.seed`.
        direction: "minimize" or "maximize". Without one it minimises, and refuses scores that rise.
            For several objectives, a dict of them by the names in the dict that the objective returns.
        out: The study's folder. The same call resumes it, and a larger budget extends it.
        workers: With more than one, segments run in other processes.
        policy: "auto", "random", "grid", "asha", or an Optuna sampler.
        try_first: Configurations to run first. Parameters that one leaves out take their priors.
        start_from: An earlier study's folder, to learn from.
        ray: The address of a Ray cluster, or "local".
        files: For Ray, the files and folders that the objective opens by relative paths.
        checkpoint_limit: The space for checkpoints, such as "20GB".
        trackers: Any of "tensorboard", "mlflow" and "wandb".
        progress: Show the search on stderr. Default: where that is a terminal.
        keep: "last", or "best" to let a trial win with its score and checkpoint at any pause.
        timeout: The longest that one segment may take, in seconds or as "10m". Its trial then fails.
        require: What the winner must keep to, over values that trials record: `{"latency_ms": "<= 20"}`.
        data: Sources, as `stream()` takes them, for `trial.data`. The mixture of several is searched.
        validation: Sources for `trial.held_out`. Default: a part of `data`.
        test: Sources on which the verdict compares the winner and the default. Default: a part of `data`.
        folds: Cross-validate each trial on so many folds of `data`, in place of `validation`.
        confirm: Train the winner and the default again with so many other seeds, beyond the budget.
    """
    if not callable(objective):
        raise InputError(
            f"The objective is a {type(objective).__name__}. Pass a function that takes a trial."
        )
    check_row_options(data, validation, test, folds, confirm)
    parsed, limit = Space.parse(space), Budget.parse(budget)
    settings = Settings(
        steps=steps,
        budget=limit,
        seed=seed,
        ranking=Ranking.of(direction, require or {}),
        direction_is_assumed=direction is _ASSUMED,
        code=None if out is None else code_digest(objective if data is None else (objective, data)),
        timeout=None if timeout is None else parse_timeout(timeout),
        workers=workers,
        ray=ray,
        files=_relative_paths(files),
        policy=policy,
        keep=keep,
        first=[try_first] if isinstance(try_first, Mapping) else try_first or (),
        start_from=start_from,
        reserve_seconds=0.0 if out is None and data is None else min(_REPORT_SECONDS, 0.1 * limit.amount),
        checkpoint_limit=None if checkpoint_limit is None else parse_bytes(checkpoint_limit),
    )
    trackers = check_trackers([trackers] if isinstance(trackers, str) else trackers)
    terminal = bool(sys.stderr and sys.stderr.isatty()) if progress is None else progress
    with _opened(out) as folder:
        watch = partial(observers_for, trackers, folder.path, terminal)
        parsed = search(objective, parsed, folder, settings, watch, (data, validation, test), folds, confirm)
        result = _report(folder, trackers)
        for number in () if folder.path else handed_over(result):  # The study's copies end with this call.
            if saved := folder.checkpoints.kept(number):
                result._checkpoints[number] = saved.in_memory()
    for trial in result.trials:  # Choices that JSON can't hold come back as themselves.
        trial.params.update(parsed.from_json(trial.params))
    return result


def stream(
    sources: Any,
    *,
    tokenizer: Any = None,
    batch_size: int | None = None,
    max_length: int = 1024,
    seed: int = 0,
    epochs: int | None = None,
    pack: bool = False,
    rank: int | None = None,
    world_size: int | None = None,
) -> "TokenStream | RowStream":
    """Shuffled and interleaved rows, as an `IterableDataset`. This call reads nothing.

    `sources` is one source or a list: paths, dicts as in a study file, `datasets` objects or generator
    functions. The stream is endless, or with `epochs` gives each row that many times.

    An item is a row as a dict, or with `batch_size` a dict of tensors. With a `tokenizer` it is an example
    of up to `max_length` tokens: the 1-D tensors `input_ids`, `labels` and `position_ids`, and unless
    packed its `source`'s name.

    DataLoader workers and ranks each get their own part. `rank` and `world_size` default to those of
    `torch.distributed`; give `rank=0, world_size=1` where something else splits the batches.
    """
    order = {"seed": seed, "epochs": epochs, "rank": rank, "world_size": world_size}
    if tokenizer is None:
        from tunestream.data.plain.stream import RowStream

        if pack or max_length != 1024:
            raise InputError("`pack` and `max_length` count tokens. Give a tokenizer, or leave them out.")
        return RowStream(sources, batch_size, **order)
    from tunestream.migrations.stream import UpgradingStream

    if batch_size is not None:
        raise InputError("`batch_size` is for rows with no tokenizer. For tokens, give pack=True.")
    return UpgradingStream(sources, tokenizer, max_length, pack, **order)


@contextmanager
def _opened(path: str | os.PathLike[str] | None, **options: Any) -> Iterator[StudyFolder]:
    with StudyFolder(path, **options) as folder:
        migrations.upgrade(folder.database)
        yield folder


def _relative_paths(files: Any) -> list[Path]:
    paths = [Path(file) for file in ([files] if isinstance(files, str | os.PathLike) else files)]
    if absolute := [path for path in paths if path.is_absolute()]:
        raise InputError(
            f"files: a node's copy of {absolute[0]} can't have that path.\n"
            "Give it, and open it, by a path relative to the working folder."
        )
    return paths


def _report(folder: StudyFolder, trackers: Sequence[str]) -> Result:
    if folder.path:
        from tunestream.report.html import write_report

        write_report(folder.write_result())
    result = folder.write_result()  # Again, for the seconds that the report took.
    log_result(trackers, result)
    return result
