"""One file a task: the rows it reads, its model, its loss, its metrics and its predictions."""

from collections.abc import Callable
from importlib import import_module

from tunestream.config.rewards import BUILT_IN
from tunestream.config.scoring import Metric
from tunestream.config.study import Study
from tunestream.errors import InputError, suggest
from tunestream.tasks.task import Task

TASKS = (
    *("sft", "seq2seq", "dpo", "classify", "multilabel", "images", "regress", "tag"),
    *("embed", "similarity", "rerank", "relevance", "grpo"),
)
"""Each is a file here, whose `TASK` is a subclass of `Task`."""


def task_named(name: str) -> type[Task]:
    if name not in TASKS:
        raise InputError(f'task: there is no task "{name}". {suggest(name, TASKS)}')
    task: type[Task] = import_module(f"{__name__}.{name}").TASK
    return task


def all_tasks() -> list[type[Task]]:
    return [task_named(name) for name in TASKS]


def possible_tasks(study: Study) -> list[type[Task]]:
    """The one that it names with its variants, or all. The model and the rows then decide."""
    if "task" not in study.model_fields_set:
        return [task for task in all_tasks() if not task.takes_reward]
    return [task_named(study.task), *(task for task in all_tasks() if task.variant_of == study.task)]


def check_for_any_task(study: Study, check: Callable[[Study], object]) -> None:
    """Before its task is chosen, a study is refused only if `check` refuses it for each possible one."""
    errors = []
    for task in possible_tasks(study):
        try:
            check(study.model_copy(update={"task": task.name}))
            return
        except InputError as error:
            errors.append(error)
    raise errors[0]


def task_of(study: Study) -> type[Task]:
    """It refuses a study whose other keys don't suit its task."""
    task, metric = task_named(study.task), study.metric
    if study.reward and not task.takes_reward:
        raise InputError(f"reward: {task.title} takes none. Drop it, or use --task grpo.")
    if task.takes_reward and not study.reward:
        raise InputError(f"reward is missing. Give --reward module:function, or {' or '.join(BUILT_IN)}.")
    if metric and not metric.is_custom:
        if metric.label not in task.metrics:
            advice = suggest(metric.label, task.metrics)
            raise InputError(f'metric: {task.name} has no metric "{metric.name}". {advice}')
        if metric.direction not in (None, own := task.metrics[metric.label].direction):
            raise InputError(f"metric: {metric.name} has its own direction, {own}. Drop direction.")
    if study.guard and not task.takes_guard:
        raise InputError(f"guard: the base model has no head for {task.title} to compare with. Drop guard.")
    return task


def metric_of(study: Study) -> Metric:
    """The study's metric, with its direction filled in."""
    task = task_of(study)
    metric = study.metric or Metric(name=next(iter(task.metrics)))
    return metric.model_copy(update={"direction": task.formula(metric).direction})
