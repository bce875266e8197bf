"""What a study works out about its data once, and stores: splits, sizes and labels."""

from collections import Counter
from collections.abc import Mapping, Sequence, Set
from typing import NotRequired, TypedDict

from xxhash import xxh3_64_intdigest

from tunestream.data.content import Content
from tunestream.data.examples import Example
from tunestream.data.holdout import choose_holdout
from tunestream.data.survey import Overlap, Survey
from tunestream.errors import InputError


class Size(TypedDict):
    """Of a source's training split."""

    examples: int
    tokens: int
    """The cost of its examples."""
    known: bool
    """If not, it is the size of the part that was read."""


class SplitPlan(TypedDict):
    held_out: dict[str, list[int]]
    sizes: dict[str, Size]
    labels: list[str]
    modes: NotRequired[dict[str, str]]
    """By role and name, as in "data/support"."""
    content: NotRequired[dict[str, Content]]
    samples: NotRequired[dict[str, str]]
    """Of generators and of plain rows: a hash of the groups in their samples."""


def make_plan(
    surveys: Sequence[Survey],
    splits: Sequence[str],
    given: Overlap,
    labels: Set[str],
    most: Mapping[str, int],
    unit: str,
) -> SplitPlan:
    """`given` has the examples of the user's own validation and test sets."""
    labelled = sorted(pair for survey in surveys for pair in survey.labelled())
    counts = Counter(label for _, label in labelled)
    # A group with several labels stands for its rarest.
    classes = dict(sorted(labelled, key=lambda pair: -counts[pair[1]]))
    shared = {survey.name: survey.matching(given) for survey in surveys}
    groups = {s.name: s.groups() - Counter(example.group for example in shared[s.name]) for s in surveys}
    if emptied := [name for name, left in groups.items() if not left]:
        raise InputError(
            f"Every {unit} of {emptied[0]} is also in the validation or test data, so none is left to train "
            "on.\nLeave out `validation` and `test`, and they are held out for you. If equal "
            f"{unit}s are different examples, name a column that tells them apart as the source's `group`."
        )
    excluded = {example.group for found in shared.values() for example in found}
    cluster_of = _clusters(surveys)
    clusters = {name: Counter(cluster_of.get(g, g) for g in each.elements()) for name, each in groups.items()}
    held_out = choose_holdout(clusters, splits, excluded, classes, most)
    for split, chosen in held_out.items() if cluster_of else ():
        wanted, left = set(chosen), set().union(*groups.values()) - excluded
        held_out[split] = sorted(group for group in left if cluster_of.get(group, group) in wanted)
    held = {group for groups in held_out.values() for group in groups}
    return {
        "held_out": held_out,
        "sizes": {survey.name: _training_size(survey, held, shared[survey.name]) for survey in surveys},
        "labels": sorted(labels),
    }


def _clusters(surveys: Sequence[Survey]) -> dict[int, int]:
    """A hash for each set of linked groups. There are none where links join most groups into one."""
    if not (edges := [edge for survey in surveys for edge in survey.links()]):
        return {}
    from scipy.cluster.hierarchy import DisjointSet

    groups, first = DisjointSet(group for group, _ in edges), dict[int, int]()
    for group, link in edges:
        groups.merge(group, first.setdefault(link, group))
    if 2 * max(map(len, clusters := groups.subsets())) > len(groups):
        return {}
    return {g: name for each in clusters for name in [xxh3_64_intdigest(b"%d" % min(each))] for g in each}


def _training_size(survey: Survey, held: set[int], shared: list[Example]) -> Size:
    lengths = [len(example) for example in survey.sampled(held)]
    return {
        "examples": survey.examples - len(lengths) - round(survey.scale * len(shared)),
        "tokens": survey.cost - sum(lengths) - round(survey.scale * sum(map(len, shared))),
        "known": survey.sized,
    }
