"""The study file's JSON Schema: the typed study, with the short forms that it also accepts."""

from collections.abc import Iterable, Mapping
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from tunestream.config.hyperparameters import TUNABLES
from tunestream.config.study import Study


class _ForFiles(GenerateJsonSchema):
    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def default_schema(self, schema: Any) -> JsonSchemaValue:
        described = super().default_schema(schema)
        if isinstance(described.get("default"), dict):
            del described["default"]
        return described


def study_schema(metrics: Mapping[str, Iterable[str]]) -> dict[str, Any]:
    """`metrics` has those of each task."""
    schema = Study.model_json_schema(schema_generator=_ForFiles)
    keys, sections = schema["properties"], schema["$defs"]
    source = {"anyOf": [{"type": "string"}, {"$ref": "#/$defs/Source"}]}
    sources = {"anyOf": [source, {"type": "array", "items": source}]}
    names = sorted({name for names in metrics.values() for name in names})
    by_tunable = {"type": "object", "propertyNames": {"enum": [*TUNABLES, "model", "method"]}}

    def accept(properties: dict[str, Any], key: str, *forms: dict[str, Any]) -> None:
        properties[key] = {"description": properties[key]["description"], "anyOf": list(forms)}

    for key in ("data", "validation", "test"):
        accept(keys, key, sources)
    accept(sections["Guard"]["properties"], "data", sources)
    accept(keys, "metric", {"enum": names}, {"type": "string", "pattern": ":"}, {"$ref": "#/$defs/Metric"})
    reward = {"anyOf": [{"type": "string"}, {"$ref": "#/$defs/Reward"}]}
    accept(keys, "reward", reward, {"type": "array", "items": reward})
    del sections["Metric"]["required"]  # A reward implies the name.
    accept(
        keys,
        "search",
        by_tunable | {"propertyNames": {"enum": [*TUNABLES, "length", "method"]}},
        {"type": "null"},
    )
    accept(keys, "train", {"$ref": "#/$defs/Training"}, {"type": "null"})
    accept(keys, "try", by_tunable, {"type": "array", "items": by_tunable})
    accept(keys, "trackers", keys["trackers"]["items"], {"type": "array", "items": keys["trackers"]["items"]})
    accept(sections["Training"]["properties"], "lora_targets", {"type": ["string", "array"]})
    keys["task"]["enum"] = list(metrics)
    tunables = sections["Training"]["properties"]
    for key in TUNABLES:  # One that is not given has no fixed value.
        kind = {name: rule for name, rule in tunables[key].items() if name not in ("default", "description")}
        accept(tunables, key, kind, {"type": "null"})
    sections["Source"]["properties"].pop("dataset", None)
    return {"$schema": _ForFiles.schema_dialect, **schema, "title": "tunestream study"}
