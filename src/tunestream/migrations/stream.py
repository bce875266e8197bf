"""A stream that also goes on from the states of older releases."""

import logging
from collections.abc import Mapping
from typing import Any

from tunestream.data.cache.folder import key_of
from tunestream.data.encoded_source import EncodedSource
from tunestream.data.mix import STATE_FORMAT
from tunestream.data.shards.reader import Mode
from tunestream.data.shuffle import Rank
from tunestream.data.stream import Progress, identity_of, release
from tunestream.errors import InputError
from tunestream.migrations.hashes import format_1_digest
from tunestream.migrations.positions import STREAM_WARMUP, converted
from tunestream.text.stream import TokenStream

logger = logging.getLogger("tunestream")


class UpgradingStream(TokenStream):
    def _progress_of(self, state: Mapping[str, Any]) -> Progress | None:
        if isinstance(state, Mapping) and state.get("format") == 1:
            progress = super()._progress_of({**state, "format": STATE_FORMAT})
            return progress and self._from_format_1(progress)
        progress = super()._progress_of(state)
        if progress and any("functions" in saved for saved in progress["sources"]):
            self._renew_hashes(progress)
        return progress

    def _renew_hashes(self, progress: Progress) -> None:
        """Of a state that has a hash of each source's functions, where now their output counts."""
        for source, saved in zip(self._sources, progress["sources"], strict=False):
            if saved.pop("functions"):
                logger.warning(f"The state is too old to check the functions of {source.name} against.")
            if saved["mode"] == Mode.PREPARED:
                opened = EncodedSource(source, self._encoder(), mode=Mode.PREPARED)
                if saved["data"] == key_of(opened.data_identity, format_1_digest(opened.reader)):
                    saved["data"] = identity_of(opened)["data"]
                opened.close()

    def _from_format_1(self, progress: Progress) -> Progress:
        """Its hashes of the data rest on a reader that is gone."""
        if len(progress["sources"]) != len(self._sources):
            raise InputError(f"The state is of a stream with {len(progress['sources'])} sources.")
        sources = self._open(progress | {"sources": []}, self._rank())
        logger.warning("The state is of release 0.1.0, so it can't be checked against the data.")
        try:
            position, packed = progress["position"], self._settings["pack"]
            shuffles = self._shuffles(sources, Rank(*progress["shard"]))
            mark = converted(position["mark"] if packed else position, shuffles, STREAM_WARMUP)
            position = position | {"mark": mark} if packed else mark
            return progress | {"sources": list(map(identity_of, sources)), "position": position}
        finally:
            release(sources)
