"""`validation`, `test` and `guard` are read through the templates of the training source most like them."""

from collections.abc import Iterable, Mapping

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
    if any(parent.transform for parent in parents):
        given = {role: getattr(study, role) for role in ("validation", "test")}
        study = study.model_copy(
            update={role: [_transformed(each, parents) for each in sets] for role, sets in given.items()}
        )
    if not any(getattr(parent, key) for parent in parents for key in _KEYS):
        return study

    roles = [study.validation, study.test, study.guard.data if study.guard else []]
    parent_columns = [columns_of(first_rows(parent)[0]) for parent in parents] if any(roles) else []

    def inheriting(source: Source) -> Source:
        if source.weight == 0:
            return source
        columns = columns_of(first_rows(source)[0])
        pairs = list(zip(parents, parent_columns, strict=True))
        likeness = [(parent.path == source.path, _likeness(columns, theirs)) for parent, theirs in pairs]
        ways = {
            parent.name: _fitting(parent, theirs, source, columns)
            for (parent, theirs), value in zip(pairs, likeness, strict=True)
            if value == max(likeness)
        }
        return source.model_copy(update=_agreed(source, ways, is_related=max(likeness)[1] > 0))

    validation, test, guarded = ([inheriting(source) for source in sources] for sources in roles)
    guard = study.guard and study.guard.model_copy(update={"data": guarded})
    return study.model_copy(update={"validation": validation, "test": test, "guard": guard})


def _transformed(source: Source, parents: list[Source]) -> Source:
    """With the transform of the training source whose stored columns it has, unless it has a template."""
    if source.weight == 0 or any(getattr(source, key) is not None for key in ("transform", *TEMPLATE_KEYS)):
        return source
    own, *stored = map(_stored_columns, (source, *parents))
    likeness = {
        parent.name: (parent.path == source.path, len(theirs))
        for parent, theirs in zip(parents, stored, strict=True)
        if theirs <= own
    }
    ways = {
        p.name: p.transform for p in parents if likeness.get(p.name) == max(likeness.values(), default=())
    }
    transform = next(iter(ways.values()), None)
    if any(other != transform for other in ways.values()):
        raise _unclear(source, ways, ["transform"])
    return source.model_copy(update={"transform": transform})


def _stored_columns(source: Source) -> set[str]:
    bare = source.model_copy(update=dict.fromkeys(("filter", "transform", "conversation")))
    return set(columns_of(first_rows(bare)[0]).names)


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


def _likeness(first: ColumnNames, second: ColumnNames) -> float:
    return len({*first.names} & {*second.names}) / max(1, len({*first.names, *second.names}))


def _agreed(source: Source, ways: Mapping[str, dict[str, str]], *, is_related: bool) -> dict[str, str]:
    """`ways` has what each of the most similar training sources would pass on."""
    first = next(iter(ways.values()))
    differing = [key for key in _KEYS if any(way.get(key) != first.get(key) for way in ways.values())]
    if is_related and differing not in ([], ["group"]):
        raise _unclear(source, ways, differing)
    return {key: text for key, text in first.items() if key not in differing}


def _unclear(source: Source, parents: Iterable[str], keys: list[str]) -> InputError:
    return InputError(
        f"{source.name} resembles {wording.listed(list(parents))} alike, which differ in their "
        f'{wording.listed(keys)}.\nGive it its own in the study file. For no system or transform, give "".'
    )
