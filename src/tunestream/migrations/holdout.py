"""The examples that a study of release 0.1.0 scores: those of its stored hashes, in its sample of blocks.

A prompt that also occurs outside that sample is not scored there, and stored scores go by position.
"""

import random
from collections.abc import Iterator, Sequence, Set
from dataclasses import replace

import numpy as np
import pyarrow as pa

from tunestream.data.encoded import Encoded
from tunestream.data.encoded_source import EncodedSource
from tunestream.data.reading.conversations import KEY
from tunestream.data.rows import FILE_STRIDE
from tunestream.data.shards.seekable import Ranges
from tunestream.data.survey import Extent, Survey
from tunestream.migrations.blocks import block_edges, span_of

_BLOCKS = {Extent(6, 2): (384, 128), Extent(32, 16): (2048, 1024), Extent(32, 2): (2048, 128)}
"""For each of today's surveys: up to how many blocks were read whole, and else how many were sampled."""
_SEARCHED_IN_STREAM = 1024


def released_samples(
    sources: Sequence[tuple[EncodedSource, Survey]], extent: Extent, groups: Set[int] | None
) -> list[Survey]:
    """`groups` are the stored hashes, where examples were held out of these sources."""
    samples = [_sample(source, survey, *_BLOCKS[extent]) for source, survey in sources]
    if not (missing := set(groups or ()).difference(*(sample.groups() for sample in samples))):
        return samples
    # The blocks lay elsewhere, as in an archive of several files. Then every occurrence is taken.
    assert groups
    return [
        survey if survey.whole else replace(survey, shards=list(_search(source, groups, missing)))
        for source, survey in sources
    ]


def _sample(source: EncodedSource, survey: Survey, whole: int, sampled: int) -> Survey:
    span = span_of(source.reader)
    most = None if span is None else max(whole, span) + 2
    edges = block_edges(source.reader, most)
    count = len(edges) if most is None else min(len(edges), most - 1)
    if count <= whole and survey.whole:
        return survey
    bounds = np.append(edges, np.iinfo(np.int64).max)
    chosen = _stratified(count, count if count <= whole else sampled)
    spans = np.stack([bounds[chosen], bounds[chosen + 1]], 1)
    by_schema: dict[pa.Schema, list[pa.Table]] = {}
    for table in _records_in(source, spans):
        by_schema.setdefault(table.schema, []).append(table)
    shards = [
        source.cached(
            f"released {whole} {sampled} {number} {source.reader.digest()}", pa.concat_tables(tables).slice
        )
        for number, tables in enumerate(by_schema.values())
    ]
    return replace(survey, shards=shards or survey.shards)


def _records_in(source: EncodedSource, spans: np.ndarray) -> Iterator[pa.Table]:
    if isinstance(windows := source.reader.windows, Ranges):
        yield from (windows.between(low, min(high, low + FILE_STRIDE)) for low, high in spans.tolist())
        return
    for table in source.reader.in_order(4096):
        places = table["place"].to_numpy()
        if places[0] >= spans[-1, 1]:
            return
        if KEY in table.column_names:  # A conversation was in the block of its first message.
            first: dict[object, int] = {}
            keys = table[KEY].to_pylist()
            places = np.array([first.setdefault(key or at, at) for key, at in zip(keys, places, strict=True)])
        yield table.filter(np.searchsorted(spans.ravel(), places, "right") % 2 == 1)


def _stratified(count: int, wanted: int) -> np.ndarray:
    rng, edges = random.Random(0), [stratum * count // wanted for stratum in range(wanted + 1)]
    return np.array([edges[i] + int(rng.random() * (edges[i + 1] - edges[i])) for i in range(wanted)])


def _search(source: EncodedSource, groups: Set[int], missing: set[int]) -> Iterator[Encoded]:
    """Through the whole source, or in a stream, until every hash is found."""
    for number, records in enumerate(source.reader.in_order(256)):
        encoded = source.encode(records, only=groups)
        missing -= set(encoded.groups.tolist())
        if len(encoded) or not number:
            yield encoded
        if not source.window(0).last and (not missing or number >= _SEARCHED_IN_STREAM):
            return
