"""A study of release 0.1.0 can't go on with rows that now give other tokens or masks.

It stored no hash of its examples, so the counts that it stored stand in for one.
"""

import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from tunestream.data.corpus import Corpus
from tunestream.data.sources import Sources
from tunestream.errors import InputError
from tunestream.store.database import Database

_METRICS_OF_TOKENS = ("loss", "perplexity", "token_accuracy")


def refuse_changed_rows(corpus: Corpus, sources: Sources, folder: Path) -> None:
    with closing(Database(folder / "study.db")) as database:
        # In a study of several models, each one's facts have its name in front.
        prefixes = [*(f"{model}\n" for model in database.get("models") or ()), ""]
        sizes = corpus.plan()["sizes"]
        own = next(p for p in prefixes if not p or (database.get(f"{p}plan") or {}).get("sizes") == sizes)
        described, untrained = database.get(f"{own}published"), database.get(f"{own}untrained")
    if not described:
        return
    changes = list(_changed_sizes(corpus, sources, described["sources"]))
    if not changes and untrained and described["metric"] in _METRICS_OF_TOKENS and not corpus.labels():
        changes = list(_changed_masks(corpus, untrained["counts"]))
    if changes:
        raise changed_since_release("its rows are now read in another way", changes, folder)


def _changed_sizes(corpus: Corpus, sources: Sources, stored: list[dict[str, Any]]) -> Iterator[str]:
    """The size of a source that was sampled is an estimate. Only its held-out examples were counted."""
    summaries = {(summary.role, summary.name): summary for summary in corpus.summaries()}
    for before in stored:
        if (now := summaries.get(key := (before["role"], before["name"]))) is None:
            continue
        if before["exact"]:
            examples, tokens = now.examples, now.tokens
            if not now.exact:
                costs = [cost for shard in sources.open(key).in_order() for cost in shard.costs.tolist()]
                examples, tokens = len(costs), sum(costs)
            if (examples, tokens) != (before["examples"], before["tokens"]):
                yield (
                    f"{now.name} gives {examples:,} examples of {tokens:,} tokens, where it gave "
                    f"{before['examples']:,} of {before['tokens']:,}"
                )
        if now.role == "data":
            for split, count in before["splits"].items():
                if split != "train" and now.splits[split] < count:
                    yield f"{now.name} gives {now.splits[split]:,} of its {count:,} {split} examples"


def _changed_masks(corpus: Corpus, counts: Mapping[str, list[list[float]]]) -> Iterator[str]:
    """A validation example's last count is its number of trained tokens. Not all need have been scored."""
    held = corpus.held_out("validation")
    for name, rows in counts.items():
        trained = Counter(int(example.tokens.trained.sum()) for example in held.get(name, ()))
        if Counter(round(row[-1]) for row in rows) - trained:
            yield f"other tokens are trained in the validation examples of {name}"


def changed_since_release(what: str, changes: Iterable[str], folder: Path | None) -> InputError:
    old = str(folder or "OLD")
    return InputError(
        f"This study began with release 0.1.0, and {what}:\n  "
        + "\n  ".join(sorted(changes))
        + "\nNew scores would not compare with its own. Its results and its model stay as they are.\n"
        f"To go on from what it found, add: {shlex.join(['--out', f'{old}-2', f'start_from={old}'])}"
    )
