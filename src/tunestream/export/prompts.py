"""The `system` and `prompt` that a study trained with: what can be added to a bare message, and what not."""

from collections.abc import Sequence
from typing import Any

from tunestream.data.columns import ColumnNames
from tunestream.store.records import Description
from tunestream.store.result import Result, conclusion_of
from tunestream.tasks import task_named
from tunestream.text.remarks import SYSTEM_MOVED, TOOLS_WRITTEN_OUT
from tunestream.text.shapes.fields import Template
from tunestream.train.served_template import Prompts

_MESSAGE = "\ue000"


def prompts_of(result: Result, described: Description) -> tuple[Prompts, dict[str, list[str]]]:
    """And by key, the templates that a message alone can't fill: they differ, or need other columns."""
    task = task_named(described.variant)
    names = {use.name for use in described.sources if use.role == "data" and not use.is_plain_text}
    sources = [s for s in described.study["data"] if s["name"] in names and s.get("weight") != 0]
    key = task.input_key
    templates = [source.get(key) or source.get("prompt") or "" for source in sources]
    systems = [source.get("system") or "" for source in sources if "system" in task.saved_keys]
    shown = [sample["prompt"] or "" for sample in conclusion_of(result).samples]
    system, pieces = (
        _shared([_constant(text, shown) for text in systems]),
        _shared(list(map(_pieces, templates))),
    )
    noted = {kind for use in described.sources if use.role == "data" for kind in use.remarks}
    rewrites = bool(noted & {TOOLS_WRITTEN_OUT, SYSTEM_MOVED})
    left = {"system": systems if system is None else [], key: templates if pieces is None else []}
    return (
        Prompts(system or "", pieces or ("", ""), rewrites),
        {name: list(dict.fromkeys(filter(None, texts))) for name, texts in left.items() if any(texts)},
    )


def left_to_the_caller(result: Result, described: Description) -> dict[str, list[str]]:
    """What a saved model doesn't add by itself."""
    (prompts, left), task = prompts_of(result, described), task_named(described.variant)
    if task.input_key not in task.saved_keys and any(prompts.pieces):
        return {task.input_key: [f"{{{task.input_key}}}".join(prompts.pieces)]}
    return left


def _shared(values: Sequence[Any]) -> Any:
    return values[0] if len(set(values)) == 1 else None


def _constant(system: str, shown: Sequence[str]) -> str | None:
    """A name in braces is filled in only if it is a column's. The prompts in the report show which it was."""
    has_names = Template(system, ColumnNames([])).paths
    return None if has_names and not any(system.strip() in prompt for prompt in shown) else system


def _pieces(text: str) -> tuple[str, ...] | None:
    """Without braces, it is a column's name."""
    template = Template(text, ColumnNames([]))
    if len(paths := set(template.paths)) > 1:
        return None
    return tuple(template(dict.fromkeys(paths, _MESSAGE)).split(_MESSAGE)) if paths else ("", "")
