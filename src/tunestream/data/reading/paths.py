"""What a source's path means: a file, glob, folder, URL or Hub dataset."""

import glob
import json
import os
import re
from pathlib import Path
from typing import Any

from tunestream.config.source import Source
from tunestream.data.reading.detection import open_file
from tunestream.data.reading.faults import damaged, decoding
from tunestream.data.reading.files import File, LocalFile, copy_of
from tunestream.data.reading.folders import DATA_SUFFIXES, choose_split, data_files_among, files_to_read
from tunestream.data.reading.hub import open_by_builder, open_with_options
from tunestream.data.reading.media import open_media
from tunestream.data.reading.options import FINDING_KEYS, FORMAT_KEYS, Options
from tunestream.data.reading.origin import Origin, of_files
from tunestream.data.reading.remote import list_remote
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
    found, is_folder = list_remote(path, source.load) if "://" in path else _list_local(path)
    if not has_own_options and (media := open_media(found, redact(path), options.split)):
        return media
    files = _chosen(found, is_folder, redact(path), options)
    if has_own_options:
        return open_with_options(files, source)
    return of_files(files, lambda file: open_file(file, options))


def _is_hub_id(path: str) -> bool:
    if not _HUB_ID.fullmatch(path) or path.lower().endswith(DATA_SUFFIXES):
        return False
    # "data/trian" is a mistyped path where there is a folder "data", and needs no wait for the Hub.
    return not os.path.lexists(path.partition("/")[0])


def _chosen(found: dict[str, File], is_folder: bool, name: str, options: Options) -> list[File]:
    kept = list(found)
    if is_folder and ("dataset_dict.json" in found or {"state.json", "dataset_info.json"} <= found.keys()):
        kept = _saved_files(found, name, options.split)
    elif is_folder:
        kept = files_to_read(found, name, options.split)
    if not kept:
        what = "holds no data files" if is_folder else "matches no files"
        raise InputError(f"{name} {what}. Check the path.")
    return [found[inner] for inner in kept]


def _list_local(path: str) -> tuple[dict[str, File], bool]:
    if os.path.isdir(path):
        places = {
            each.replace(os.sep, "/"): os.path.join(path, each) for each in _outside_studies("**", path)
        }
        return {each: LocalFile(at) for each, at in places.items() if os.path.isfile(at)}, True
    if os.path.exists(path):  # Before globbing: "export [1].jsonl" is a name. A pipe can be read only once.
        return {path: LocalFile(path) if os.path.isfile(path) else copy_of(LocalFile(path))}, False
    if not re.search(r"[*?\[]", path):
        raise no_such_file(path)
    # The folders that exist are names too, whatever brackets they hold.
    base = next(parent for parent in Path(path).parents if parent.is_dir())
    inner = _outside_studies(str(Path(path).relative_to(base)), str(base))
    matches = list(filter(os.path.isfile, (str(base / each) for each in inner)))
    matches = data_files_among(matches, path) if path.endswith("*") else matches
    return {match: LocalFile(match) for match in matches}, False


def _outside_studies(pattern: str, root: str) -> list[str]:
    """The matches below `root`. A study's folder may lie among its data, and its results are no rows."""
    paths = glob.glob(pattern, root_dir=root, recursive=True)
    inner = map(Path, set(map(os.path.dirname, paths)))
    folders = {folder for each in inner for folder in (each, *each.parents) if folder.name}
    studies = {folder for folder in folders if os.path.exists(Path(root, folder, "study.db"))}
    return sorted(path for path in paths if not studies or studies.isdisjoint(Path(path).parents))


def _saved_files(found: dict[str, File], name: str, split: str | None) -> list[str]:
    """The Arrow files of a folder from `save_to_disk`, which may also hold the caches of later maps."""

    def manifest(inner: str) -> Any:
        return json.loads(b"".join(found[inner].chunks()))

    with decoding(name):
        prefix = ""
        if "dataset_dict.json" in found:
            prefix = choose_split(manifest("dataset_dict.json")["splits"], name, split) + "/"
        listed = [prefix + each["filename"] for each in manifest(f"{prefix}state.json")["_data_files"]]
    if missing := [inner for inner in listed if inner not in found]:
        raise damaged(name, f"{missing[0]} is missing")
    return listed
