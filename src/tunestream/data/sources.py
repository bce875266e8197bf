"""A study's sources by role, each opened and surveyed when first needed."""

from collections.abc import Iterator, Mapping, Sequence

from tunestream.config.source import Source
from tunestream.data.examples import ExampleKind
from tunestream.data.survey import Extent, Survey, survey
from tunestream.data.threads import map_in_threads
from tunestream.data.tokenised import TokenisedSource
from tunestream.data.tokenising import Encoder
from tunestream.errors import InputError

ROLES = ("data", "validation", "test")
Key = tuple[str, str]
"""A role and a source's name."""

_TRAINING_SURVEY, _LABEL_SURVEY, _GIVEN_SURVEY = Extent(6, 2), Extent(32, 16), Extent(32, 2)


class Sources:
    def __init__(
        self, roles: Mapping[str, Sequence[Source]], encoder: Encoder, modes: Mapping[str, str]
    ) -> None:
        self.sources = {(role, source.name): source for role, sources in roles.items() for source in sources}
        self._encoder, self._modes = encoder, modes
        self._opened: dict[Key, TokenisedSource] = {}
        self._surveys: dict[Key, Survey] = {}
        for role, sources in roles.items():
            if (sources or role == "data") and not self.in_use(role):
                raise InputError(f"No source under `{role}` has a weight above 0. Give at least one a share.")

    def in_use(self, *roles: str) -> list[Key]:
        return [key for key, source in self.sources.items() if key[0] in roles and source.weight != 0]

    def open(self, key: Key) -> TokenisedSource:
        if key not in self._opened:
            self._opened[key] = TokenisedSource(
                self.sources[key], self._encoder, mode=self._modes.get("/".join(key))
            )
        return self._opened[key]

    def opened(self) -> list[TokenisedSource]:
        return [self._opened[key] for key in self.sources if key in self._opened]

    def surveyed(self, *roles: str) -> list[Survey]:
        keys = self.in_use(*roles)
        new = [key for key in keys if key not in self._surveys]
        found = map_in_threads(lambda key: survey(self.open(key), self.extent(key[0])), new)
        self._surveys.update(zip(new, found, strict=True))
        return [self._surveys[key] for key in keys]

    def caveats(self, holds_out: bool) -> Iterator[str]:
        """Where a sample falls short of its source."""
        for (role, name), sample in self._surveys.items():
            if role != "data" and not sample.whole:
                where = "all over it" if sample.everywhere else "its start"
                used = sample.groups().total()
                yield f"{name} is too large to score whole, so {role} uses {used:,} examples from {where}."
            elif not sample.sized:
                yield (
                    f"The size of {name} is unknown, so only its first {sample.tokens:,} tokens count as an "
                    "epoch. To train on more of it, give train.length in tokens."
                )
            elif not sample.everywhere and holds_out:
                yield (
                    f"{name} is streamed, so it is shuffled a stretch at a time and held out from its start. "
                    "If it is sorted, store it as uncompressed JSON Lines."
                )

    def extent(self, role: str) -> Extent:
        if role != "data":
            return _GIVEN_SURVEY
        return _LABEL_SURVEY if self._encoder.kind == ExampleKind.LABELLED else _TRAINING_SURVEY
