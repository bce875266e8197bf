import json


def schema() -> None:
    """Print the study file's JSON Schema, for editors."""
    from tunestream.config.schema import study_schema
    from tunestream.tasks import all_tasks

    print(json.dumps(study_schema({task.name: task.metrics for task in all_tasks()}), indent=2))
