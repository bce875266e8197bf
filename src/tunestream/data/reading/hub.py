"""Sources that `datasets` resolves: Hub ids, and anything with options that only `load_dataset` knows."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import datasets

from tunestream.config.source import Source
from tunestream.data.reading import fingerprints
from tunestream.data.reading.detection import open_file
from tunestream.data.reading.files import File, LocalFile
from tunestream.data.reading.folders import choose_split, suffix_of
from tunestream.data.reading.options import FINDING_KEYS, FORMAT_KEYS, Options
from tunestream.data.reading.origin import Origin, of_files
from tunestream.data.reading.records import Part, by_line
from tunestream.data.reading.remote import RemoteFile
from tunestream.data.reading.retries import retried
from tunestream.data.reading.tables import load_builder, tables_from
from tunestream.errors import InputError
from tunestream.urls import redact

_BUILDERS = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    ".parquet": "parquet",
    ".arrow": "arrow",
}
_REPOSITORY_KEYS = {"name", "revision", "cache_dir"}


def open_by_builder(path: str, source: Source, options: Options) -> Origin:
    """`datasets` picks the configuration's files. Those in a plain format are then read as any others."""
    own_options = source.load.keys() - FINDING_KEYS - FORMAT_KEYS - _REPOSITORY_KEYS
    builder = _builder(path, _passed_on(source, () if own_options else FORMAT_KEYS), path)
    splits = {str(split): files for split, files in (builder.config.data_files or {}).items()}
    wanted = [each.strip() for each in options.split.split("+")] if options.split else [None]
    chosen = [choose_split(splits, path, each) for each in wanted]
    addresses = [str(address) for split in chosen for address in splits[split]]
    if not addresses:
        raise InputError(f"{source.name}: load.data_files matches no files that can be read. Check it.")
    files = [RemoteFile(at, source.load) if "://" in at else LocalFile(at) for at in addresses]
    if own_options or builder.name not in (*_BUILDERS.values(), "text"):
        return _streamed_by(builder, chosen, files, source)
    field = options.field or getattr(builder.config, "field", None)
    names = options.names or tuple(getattr(builder.config, "column_names", None) or ())
    header = False if names and options.header is None else options.header
    options = replace(options, field=field, names=names, header=header, split=None)
    return replace(of_files(files, lambda file: open_file(file, options)), variant=repr((field, names)))


def open_with_options(files: Sequence[File], source: Source) -> Origin:
    addresses = [file.address for file in files]
    suffix = f".{source.load['format']}" if "format" in source.load else suffix_of(redact(addresses[0]))
    kind = _BUILDERS.get(suffix, "text")
    escaped = [at if "://" in at else re.sub(r"[\[*?]", r"[\g<0>]", at) for at in addresses]
    builder = _builder(kind, {**_passed_on(source), "data_files": escaped}, source.name)
    return _streamed_by(builder, ["train"], files, source)


def _passed_on(source: Source, without: Collection[str] = ()) -> dict[str, Any]:
    ours = {"split", "streaming", "format", *without}
    return {key: value for key, value in source.load.items() if key not in ours}


def _builder(path: str, load: dict[str, Any], name: str) -> Any:
    def request() -> Any:
        try:
            return load_builder(path, **load)
        except datasets.exceptions.DatasetNotFoundError as error:
            raise InputError(
                f"{path} is no file or folder here, and the Hub doesn't give it: {redact(str(error))}\n"
                "Check the name. For a private or gated dataset, run: hf auth login"
            ) from None
        except (FileNotFoundError, ValueError, TypeError) as error:
            if isinstance(error, FileNotFoundError) and error.__cause__:  # A server's answer lies behind it.
                raise
            raise InputError(
                f"{name}: datasets refused it: {redact(str(error))}\n"
                "Its options stand under the source, as in load: {name: CONFIGURATION, split: train}"
            ) from None

    return retried(name, request)


def _streamed_by(builder: Any, splits: list[str], files: Sequence[File], source: Source) -> Origin:
    streams = retried(source.name, lambda: [builder.as_streaming_dataset(split) for split in splits])
    shards = [partial(each.shard, each.num_shards, at) for each in streams for at in range(each.num_shards)]
    format, sizes = f"{builder.name}, read by datasets", [file.size for file in files]

    def part(number: int) -> Part:
        name = files[number].name if len(shards) == len(files) else f"{source.name}, shard {number + 1}"
        return Part(format, None, partial(tables_from, shards[number], name), by_line(name))

    size = None if None in sizes else sum(filter(None, sizes))
    variant = repr((builder.hash, builder.config.name, splits))
    digest = partial(fingerprints.of_content, files)
    return Origin(len(shards), part, format, size, files, variant=variant, digest=digest)
