"""One file a task: the rows it reads, its loss, its metrics and its default space."""

from importlib import import_module

from tunestream.config.scoring import Metric
from tunestream.config.study import Study
from tunestream.errors import InputError, suggest
from tunestream.train.task import Task

TASKS = ("sft", "dpo", "classify")
"""Each is a file here, whose `TASK` is a subclass of `Task`."""


def task_named(name: str) -> type[Task]:
    if name not in TASKS:
        raise InputError(f'task: there is no task "{name}". {suggest(name, TASKS)}')
    task: type[Task] = import_module(f"{__name__}.{name}").TASK
    return task


def all_tasks() -> list[type[Task]]:
    return [task_named(name) for name in TASKS]


def task_of(study: Study) -> type[Task]:
    """It refuses a study whose other keys don't suit its task."""
    task, metric = task_named(study.task), study.metric
    if metric and not metric.is_custom:
        if metric.label not in task.metrics:
            advice = suggest(metric.label, task.metrics)
            raise InputError(f'metric: {task.name} has no metric "{metric.name}". {advice}')
        if metric.direction not in (None, own := task.metrics[metric.label]):
            raise InputError(f"metric: {metric.name} has its own direction, {own}. Drop direction.")
    if study.guard and task.classifies():
        raise InputError("guard: the base model has no classifier to compare with. Drop guard.")
    return task


def metric_of(study: Study) -> Metric:
    """The study's metric, with its direction filled in."""
    metrics = task_of(study).metrics
    metric = study.metric or Metric(name=next(iter(metrics)))
    direction = (metric.direction or "maximize") if metric.is_custom else metrics[metric.label]
    return metric.model_copy(update={"direction": direction})
