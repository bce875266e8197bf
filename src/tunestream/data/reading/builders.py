"""Sources that `datasets` resolves: Hub ids, and anything with options that only `load_dataset` knows."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import datasets
from huggingface_hub import HfApi
from huggingface_hub.errors import HfHubHTTPError

from tunestream.config.source import Source, redact
from tunestream.data.reading.detection import suffix_of
from tunestream.data.reading.files import File, LocalFile
from tunestream.data.reading.fingerprints import Opened
from tunestream.data.reading.objects import open_object
from tunestream.data.reading.options import FINDING_KEYS, FORMAT_KEYS, Options
from tunestream.data.reading.remote import Address, RemoteFile
from tunestream.data.reading.retries import retried
from tunestream.data.reading.splits import choose_split
from tunestream.errors import InputError

_BUILDERS = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    ".parquet": "parquet",
    ".arrow": "arrow",
}
_REPOSITORY_KEYS = {"name", "revision", "cache_dir"}


def open_by_builder(
    path: str, source: Source, options: Options, open_files: Callable[[Sequence[File], Options], Opened]
) -> Opened:
    """`datasets` picks the configuration's files. Those in a plain format are then read as any others."""
    own_options = source.load.keys() - FINDING_KEYS - FORMAT_KEYS - _REPOSITORY_KEYS
    load = _passed_on(source) if own_options else _passed_on(source, FORMAT_KEYS)
    builder = _builder(path, load)
    splits = {str(split): files for split, files in (builder.config.data_files or {}).items()}
    wanted = [each.strip() for each in options.split.split("+")] if options.split else [None]
    chosen = [choose_split(splits, path, each) for each in wanted]
    if own_options or builder.name not in (*_BUILDERS.values(), "text"):
        return _stream(builder, chosen, source)
    addresses = [str(address) for split in chosen for address in splits[split]]
    files = [RemoteFile(Address(at, source.load)) if "://" in at else LocalFile(at) for at in addresses]
    field = options.field or getattr(builder.config, "field", None)
    names = options.names or tuple(getattr(builder.config, "column_names", None) or ())
    header = False if names and options.header is None else options.header
    return open_files(files, replace(options, field=field, names=names, header=header, split=None))


def stream_files(addresses: list[str], source: Source) -> Opened:
    kind = _BUILDERS.get(suffix_of(redact(addresses[0])), "text")
    escaped = [at if "://" in at else re.sub(r"[\[*?]", r"[\g<0>]", os.path.abspath(at)) for at in addresses]
    return _stream(
        _builder(kind, {**_passed_on(source), "data_files": escaped}, source.name), ["train"], source
    )


def _passed_on(source: Source, without: set[str] | None = None) -> dict[str, Any]:
    ours = {"split", "streaming", *(without or ())}
    return {key: value for key, value in source.load.items() if key not in ours}


def _builder(path: str, load: dict[str, Any], name: str = "") -> Any:
    # Or even a local file would be announced to a download counter.
    if "HF_UPDATE_DOWNLOAD_COUNTS" not in os.environ:
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False

    def request() -> Any:
        try:
            return datasets.load_dataset_builder(path, **load)
        except datasets.exceptions.DatasetNotFoundError as error:
            status = _status_of(path, load)
            raise InputError(
                f"{path} is no file or folder here, and the Hub answered {status}: {redact(str(error))}\n"
                "Check the name. For a private or gated dataset, run: hf auth login"
            ) from None
        except FileNotFoundError as error:
            if error.__cause__ is not None:
                raise
            raise InputError(f"{name or path}: {redact(str(error))}") from None
        except (ValueError, TypeError) as error:
            raise InputError(
                f"{name or path}: datasets refused its options: {redact(str(error))}\n"
                "They stand under the source, as in load: {name: CONFIGURATION, split: train}"
            ) from None

    return retried(name or path, request)


def _status_of(path: str, load: dict[str, Any]) -> int:
    """Asks again, since `datasets` drops the Hub's answer from its error."""
    hub = HfApi(endpoint=datasets.config.HF_ENDPOINT, token=load.get("token"))
    try:
        hub.dataset_info(path.removeprefix("hf://datasets/"), revision=load.get("revision"))
    except HfHubHTTPError as error:
        return error.response.status_code
    return 403  # A gated dataset shows its description, and withholds its files.


def _stream(builder: Any, splits: list[str], source: Source) -> Opened:
    streams = retried(source.name, lambda: [builder.as_streaming_dataset(split) for split in splits])
    dataset = streams[0] if len(streams) == 1 else datasets.concatenate_datasets(streams)
    part, fingerprint = open_object(dataset, source.name, None)
    return replace(part, format=f"{builder.name}, read by datasets"), fingerprint
