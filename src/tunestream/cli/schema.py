import json


def schema() -> None:
    """Print the study file's JSON Schema, for editors."""
    from tunestream.config.schema import study_schema

    print(json.dumps(study_schema(), indent=2))
