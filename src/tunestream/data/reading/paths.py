"""What a source's path means: a file, glob, folder, URL or Hub dataset."""

import glob
import json
import os
import re
from pathlib import Path
from typing import Any

from tunestream.config.source import Source
from tunestream.data.reading.detection import DATA_SUFFIXES, data_files_among, open_file
from tunestream.data.reading.files import File, LocalFile, spool
from tunestream.data.reading.hub import open_by_builder, open_with_options
from tunestream.data.reading.options import FINDING_KEYS, FORMAT_KEYS, Options
from tunestream.data.reading.origin import Origin, of_files
from tunestream.data.reading.remote import list_remote
from tunestream.data.reading.splits import choose_split, files_of_split
from tunestream.errors import InputError, no_such_file
from tunestream.urls import redact

_HUB_ID = re.compile(r"(hf://datasets/)?[\w][\w.-]*(/[\w.-]+)?")


def open_path(source: Source, options: Options) -> Origin:
    assert source.path is not None
    path = os.path.expanduser(source.path.removeprefix("file://"))
    has_own_options = bool(source.load.keys() - FINDING_KEYS - FORMAT_KEYS)
    picks_files = bool(source.load.keys() & {"data_files", "data_dir"})
    if _is_hub_id(path) or (os.path.isdir(path) and (picks_files or "name" in source.load)):
        return open_by_builder(path, source, options)
    addresses, files = zip(*_list(path, source, options), strict=True)
    if has_own_options:
        return open_with_options(addresses, files, source)
    return of_files(files, lambda file: open_file(file, options))


def _is_hub_id(path: str) -> bool:
    if not _HUB_ID.fullmatch(path) or path.lower().endswith(DATA_SUFFIXES):
        return False
    # "data/trian" is a mistyped path where there is a folder "data", and needs no wait for the Hub.
    return not os.path.lexists(path.partition("/")[0])


def _list(path: str, source: Source, options: Options) -> list[tuple[str, File]]:
    """Each file of a source, after its full address."""
    if "://" in path:
        found, is_folder = list_remote(path, source.load)
    else:
        found, is_folder = _list_local(path)
    name = redact(path)
    if is_folder:
        kept = _saved_files(found, name, options.split)
        if kept is None:
            visible = [inner for inner in found if not _is_hidden(inner)]
            kept = files_of_split(data_files_among(visible, name), name, options.split)
        found = {inner: found[inner] for inner in kept}
    if not found:
        what = "holds no data files" if is_folder else "matches no files"
        raise InputError(f"{name} {what}. Check the path.")
    return list(found.values())


def _list_local(path: str) -> tuple[dict[str, tuple[str, File]], bool]:
    if os.path.isdir(path):
        inner = _outside_studies("**", path)
        places = {each.replace(os.sep, "/"): os.path.join(path, each) for each in inner}
        return {each: (at, LocalFile(at)) for each, at in places.items() if os.path.isfile(at)}, True
    if os.path.isfile(path):  # Before globbing: "export [1].jsonl" is a name.
        return {path: (path, LocalFile(path))}, False
    if os.path.exists(path):
        copy = spool(LocalFile(path))  # A pipe can be read only once.
        return {path: (copy.path, copy)}, False
    if not re.search(r"[*?\[]", path):
        raise no_such_file(path)
    # The folders that exist are names too, whatever brackets they hold.
    base = next(parent for parent in Path(path).parents if parent.is_dir())
    inner = _outside_studies(str(Path(path).relative_to(base)), str(base))
    matches = list(filter(os.path.isfile, (str(base / each) for each in inner)))
    matches = data_files_among(matches, path) if path.endswith("*") else matches
    return {match: (match, LocalFile(match)) for match in matches}, False


def _outside_studies(pattern: str, root: str) -> list[str]:
    """The matches below `root`. A study's folder may lie among its data, and its results are no rows."""
    paths = glob.glob(pattern, root_dir=root, recursive=True)
    inner = map(Path, set(map(os.path.dirname, paths)))
    folders = {folder for each in inner for folder in (each, *each.parents) if folder.name}
    studies = {folder for folder in folders if os.path.exists(Path(root, folder, "study.db"))}
    return sorted(path for path in paths if not studies or studies.isdisjoint(Path(path).parents))


def _is_hidden(inner: str) -> bool:
    return any(part.startswith((".", "__")) or part == "_SUCCESS" for part in inner.split("/"))


def _saved_files(found: dict[str, tuple[str, File]], name: str, split: str | None) -> list[str] | None:
    """The Arrow files of a folder from `save_to_disk`, which may also hold the caches of later maps."""
    prefix = ""
    if "dataset_dict.json" in found:
        prefix = choose_split(_manifest(found, "dataset_dict.json", "splits", name), name, split) + "/"
    elif not {"state.json", "dataset_info.json"} <= found.keys():
        return None
    listed = [
        prefix + each["filename"] for each in _manifest(found, f"{prefix}state.json", "_data_files", name)
    ]
    if missing := [inner for inner in listed if inner not in found]:
        raise InputError(f"{name} is incomplete: {missing[0]} is missing. Save the dataset again.")
    return listed


def _manifest(found: dict[str, tuple[str, File]], inner: str, key: str, name: str) -> Any:
    try:
        return json.loads(b"".join(found[inner][1].chunks()))[key]
    except (KeyError, TypeError, ValueError):
        raise InputError(
            f"{name} is incomplete: {inner} is missing or damaged. Save the dataset again."
        ) from None
