"""The rows of a study of `tune()`: what each call trains on, and what it is scored on."""

from collections.abc import Mapping
from typing import Any

from tunestream.data.row_corpus import HeldOut, RowCorpus
from tunestream.errors import InputError
from tunestream.search.mixture import Mixture
from tunestream.search.space import Space
from tunestream.store.facts import Fact, Facts
from tunestream.store.folder import StudyFolder
from tunestream.workers.messages import Stage


class _RowFacts(Facts):
    splits = Fact[dict[str, Any] | None](None)


class StudyRows:
    """With folds, the search has a corpus for each, and the final training holds out only the test rows."""

    def __init__(self, data: Any, validation: Any, test: Any, folds: int | None, folder: StudyFolder) -> None:
        facts, self.folds = _RowFacts(folder.database), folds
        self._held_out: dict[tuple[int, str], HeldOut] = {}
        corpus = RowCorpus(data, validation, test, facts.splits, folder.path)
        self._corpora = [corpus]
        try:
            folder.agree({"content": corpus.fingerprints(), "folds": folds})
            corpus.check_unchanged()
            corpus.start_hashing()()
            facts.splits = plan = corpus.plan()
            corpus.report()
            self._outside_test = sum(corpus.epoch_examples().values())
            if folds:
                self._outside_test += len(corpus.held_out_rows("validation").groups)
                whole = plan | {"held_out": plan["held_out"] | {"validation": []}}
                self._corpora = [corpus.fold(number, folds) for number in range(folds)]
                self._corpora.append(RowCorpus(data, None, test, whole, folder.path))
                corpus.close()
            self.held_out("search")
        except BaseException:
            self.close()
            raise

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_held_out": {}}

    def with_mixture(self, space: Space) -> Space:
        """The sources' weights are its prior. The user's own `mixture` takes its place."""
        corpus = self._corpora[0]
        shares = {name: share for name, share in corpus.default_shares().items() if share}
        if (own := space.dimensions.get("mixture")) is not None:
            for given in own.always_tried if isinstance(own, Mixture) else own.values or [None]:
                if not (isinstance(given, Mapping) and given.keys() <= set(corpus.names)):
                    raise InputError(
                        f"mixture: got {given!r}, and that name is for the shares of the sources.\n"
                        f"Leave it out, or give choices such as [{shares}]."
                    )
        if own is not None or len(shares) < 2:
            return space
        sizes = {name: corpus.epoch_examples()[name] for name in shares}
        entry = {"mixture": list(shares), "prior": shares, "also": [sizes]}
        return Space(space.dimensions | Space.parse({"mixture": entry}).dimensions)

    def corpus(self, stage: Stage, fold: int = 0) -> RowCorpus:
        return self._corpora[fold if stage == "search" else -1]

    def held_out(self, stage: Stage, fold: int = 0) -> HeldOut:
        """The final training gets the first fold's, and its score is not used."""
        if (key := (fold, "test" if stage == "test" else "validation")) not in self._held_out:
            self._held_out[key] = self._corpora[fold].held_out_rows(key[1])
        return self._held_out[key]

    def count(self, stage: Stage, fold: int) -> int:
        """Of the training rows."""
        is_fold = self.folds and stage == "search"
        return self._outside_test - (len(self.held_out(stage, fold).groups) if is_fold else 0)

    def close(self) -> None:
        for corpus in self._corpora:
            corpus.close()
