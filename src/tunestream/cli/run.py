from typing import Annotated

from typer import Option

from tunestream.cli import arguments


def run(
    settings: arguments.Settings = None,
    model: arguments.Model = None,
    data: arguments.Data = None,
    validation: arguments.Validation = None,
    test: arguments.Test = None,
    task: arguments.Task = None,
    prompt: arguments.Prompt = None,
    completion: arguments.Completion = None,
    text: arguments.Text = None,
    label: arguments.Label = None,
    budget: arguments.Budget = None,
    out: arguments.Out = None,
    workers: arguments.Workers = None,
) -> None:
    """Tune a model. The same command resumes a study; a larger budget extends it."""
    arguments.study_from(
        settings, model=model, data=data, validation=validation, test=test, task=task, prompt=prompt,
        completion=completion, text=text, label=label, budget=budget, out=out, workers=workers,
    )  # fmt: skip
