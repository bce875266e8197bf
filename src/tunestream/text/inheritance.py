"""`validation`, `test` and `guard` are read through the templates of the training source most like them."""

from collections.abc import Sequence
from typing import Any

from tunestream import wording
from tunestream.config.source import Source
from tunestream.config.study import Study
from tunestream.data.columns import ColumnNames
from tunestream.data.first_rows import first_rows
from tunestream.errors import InputError
from tunestream.text.shapes.detection import TEMPLATE_KEYS
from tunestream.text.shapes.fields import Template, column_of, columns_of

_INPUTS = ("prompt", "text")
_KEYS = (*TEMPLATE_KEYS, "system", "conversation", "group")


def with_inherited_templates(study: Study) -> Study:
    parents = [source for source in study.data if source.weight != 0]

    def inheriting(sources: list[Source], *, transform: bool = True) -> list[Source]:
        if transform and any(parent.transform for parent in parents):
            sources = [_with_transform(each, parents) if each.weight != 0 else each for each in sources]
        if any(getattr(parent, key) for parent in parents for key in _KEYS):
            sources = [_with_templates(each, parents) if each.weight != 0 else each for each in sources]
        return sources

    guard = study.guard and study.guard.model_copy(
        update={"data": inheriting(study.guard.data, transform=False)}
    )
    given = {"validation": inheriting(study.validation), "test": inheriting(study.test), "guard": guard}
    return study.model_copy(update=given)


def _with_transform(source: Source, parents: list[Source]) -> Source:
    """That of the training source whose stored columns it has, unless it has a template."""
    if any(getattr(source, key) is not None for key in ("transform", *TEMPLATE_KEYS)):
        return source
    steps = dict.fromkeys(("filter", "transform", "conversation"))
    own, *stored = ({*_columns(each.model_copy(update=steps)).names} for each in (source, *parents))
    pairs = zip(parents, stored, strict=True)
    return _inherit(
        source, [(p, len(theirs), {"transform": p.transform}) for p, theirs in pairs if theirs <= own]
    )


def _with_templates(source: Source, parents: list[Source]) -> Source:
    own, offers = _columns(source), []
    for parent in parents:
        theirs = _columns(parent)
        likeness = len({*own.names} & {*theirs.names}) / max(1, len({*own.names, *theirs.names}))
        offers.append((parent, likeness, _fitting(parent, theirs, source, own)))
    return _inherit(source, offers)


def _inherit(source: Source, offers: Sequence[tuple[Source, float, dict[str, Any]]]) -> Source:
    """Each offer is a training source, its likeness and its keys. The most alike must agree on those."""
    best = max(((parent.path == source.path, likeness) for parent, likeness, _ in offers), default=(False, 0))
    ways = {p.name: keys for p, likeness, keys in offers if (p.path == source.path, likeness) == best}
    first = next(iter(ways.values()), {})
    differing = [k for k in ("transform", *_KEYS) if any(way.get(k) != first.get(k) for way in ways.values())]
    if best[1] and differing not in ([], ["group"]):
        raise InputError(
            f"{source.name} resembles {wording.listed(list(ways))} alike, which differ in their "
            f"{wording.listed(differing)}.\nGive it its own in the study file. "
            'For no system or transform, give "".'
        )
    return source.model_copy(update={key: value for key, value in first.items() if key not in differing})


def _fitting(parent: Source, theirs: ColumnNames, source: Source, columns: ColumnNames) -> dict[str, str]:
    """The parent's keys that the source leaves open, and whose columns it has."""
    given = {key: text for key in _KEYS if (text := getattr(parent, key)) and getattr(source, key) is None}

    def fits(key: str) -> bool:
        is_column = key == "conversation" or (key == "group" and "{" not in given[key])
        paths = [given[key]] if is_column else Template(given[key], theirs, lenient=key == "system").paths
        return all(column_of(path, columns) for path in paths)

    # An answer's template means nothing without that of its prompt.
    is_alike = all(
        fits(key) if key in given else getattr(parent, key) or not getattr(source, key) for key in _INPUTS
    )
    return {key: text for key, text in given.items() if fits(key) and (is_alike or key not in TEMPLATE_KEYS)}


def _columns(source: Source) -> ColumnNames:
    return columns_of(first_rows(source)[0])
