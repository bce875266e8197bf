"""Warnings about a study's splits."""

from collections.abc import Iterator

from tunestream.data.holdout import MAX_EXAMPLES
from tunestream.data.sources import Sources


def of_samples(sources: Sources, holds_out: bool) -> Iterator[str]:
    """Where a sample falls short of its source."""
    for (role, name), sample in sources.surveys.items():
        if role != "data" and not sample.whole:
            where = "all over it" if sample.everywhere else "its start"
            used = sample.groups().total()
            yield f"{name} is too large to score whole, so {role} uses {used:,} examples from {where}."
        elif not sample.everywhere and holds_out:
            yield (
                f"{name} is streamed, so it is shuffled a stretch at a time and held out from its start. "
                "If it is sorted, store it as uncompressed JSON Lines."
            )


def of_overlap(sources: Sources, unit: str, outcome: str) -> Iterator[str]:
    """Where the training data shares prompts with a given set. `outcome` says what becomes of them."""
    for split in filter(sources.in_use, MAX_EXAMPLES):
        given = sources.overlap(split)
        for sample in sources.surveyed("data"):
            if count := len(sample.matching(given)):
                some = f"{'' if sample.whole else 'At least '}{count:,} of the examples of {sample.name}"
                yield f"{some} have a {unit} that is also in the {split} data. {outcome}"


def of_test_set(given: int, counted: int) -> Iterator[str]:
    if counted < given:
        fix = "" if counted else " For a verdict, give other rows as `test`, or none to have them held out."
        yield (
            f"{given - counted:,} of the {given:,} test examples are also used to choose or train the "
            f"model, so they don't count in the test.{fix}"
        )
