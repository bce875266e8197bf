"""Which of a folder's or archive's files hold the rows, and which split a source means."""

import logging
import re
from collections.abc import Collection
from posixpath import basename, splitext

from datasets.data_files import NON_WORDS_CHARS, SPLIT_KEYWORDS

from tunestream.errors import InputError, suggest

log = logging.getLogger("tunestream")

TEXT_FORMATS = {
    ".json": "json",
    **dict.fromkeys((".jsonl", ".ndjson", ".jsonlines"), "jsonl"),
    **dict.fromkeys((".csv", ".psv"), "csv"),
    **dict.fromkeys((".tsv", ".tab"), "tsv"),
    **dict.fromkeys((".conll", ".iob", ".iob2", ".bio"), "conll"),
    ".md": "text",
}
BINARY_SUFFIXES = (".parquet", ".pq", ".arrow", ".feather", ".xlsx", ".xlsm", ".xls", ".ods", ".zip")
_TEXT = (".txt", ".text", ".md", ".rst")
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zstd")
DATA_SUFFIXES = (*TEXT_FORMATS, *BINARY_SUFFIXES, *_TEXT, *_COMPRESSED)
MEDIA_SUFFIXES = {
    "image": (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif", ".pgm", ".ppm"),
    "audio": (".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a", ".aiff"),
}
_HIDDEN = re.compile(r"(^|/)(\.(?!/)|__|_SUCCESS(/|$))")
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|notice|copying|changelog)(\.\w+)?|(config|dataset_infos?|dataset_dict)\.json|~\$.*",
    re.IGNORECASE,
)


def files_to_read(paths: Collection[str], name: str, split: str | None) -> list[str]:
    visible = [path for path in paths if not _HIDDEN.search(path)]
    return _files_of_split(data_files_among(visible, name), name, split)


def media_to_read(paths: Collection[str], name: str, split: str | None) -> list[str]:
    """The images or the recordings, where they are most of the files, and none is a file of rows."""
    visible = [path for path in paths if not _HIDDEN.search(path) and not _NOT_DATA.fullmatch(basename(path))]
    for suffixes in MEDIA_SUFFIXES.values():
        media = [path for path in visible if path.lower().endswith(suffixes)]
        data = (path for path in visible if path.lower().endswith(DATA_SUFFIXES))
        if 2 * len(media) > len(visible) and all(suffix_of(path) in _TEXT for path in data):
            return _files_of_split(media, name, split)
    return []


def suffix_of(name: str) -> str:
    """The suffix that names the format: .jsonl for rows.JSONL.gz."""
    stem, suffix = splitext(name.lower())
    return splitext(stem)[1] if suffix in _COMPRESSED else suffix


def data_files_among(paths: list[str], name: str) -> list[str]:
    """Of a folder's or archive's files, those that hold data."""
    named = [path for path in paths if not _NOT_DATA.fullmatch(basename(path))]
    data = [path for path in named if path.lower().endswith(DATA_SUFFIXES)]
    texts = [path for path in data if suffix_of(path) in _TEXT]
    if not 0 < len(texts) < len(data):
        return data or named
    # Rows and running text can't be one source. Notes beside rows are the usual case.
    log.warning(f"{name}: left out text files, such as {texts[0]}. To train on them, give them as a source.")
    return [path for path in data if suffix_of(path) not in _TEXT]


def choose_split(splits: Collection[str], name: str, wanted: str | None) -> str:
    if wanted is None and len(splits) == 1:
        return next(iter(splits))
    if (split := wanted or "train") not in splits:
        raise InputError(
            f'{name} has no split "{split}". {suggest(split, splits)} Name it with load: {{split: NAME}}'
        )
    return split


def _files_of_split(paths: list[str], name: str, wanted: str | None) -> list[str]:
    """All of them, unless their names divide them into splits by the conventions of `datasets`."""
    if len(paths) < 2:
        return paths
    splits = {}
    for split, words in SPLIT_KEYWORDS.items():
        pattern = re.compile(rf"(^|[{NON_WORDS_CHARS}/])({'|'.join(words)})[{NON_WORDS_CHARS}/]")
        if found := [path for path in paths if pattern.search(path)]:
            splits[str(split)] = found
    if wanted not in (None, "train"):
        return splits[choose_split(splits, name, wanted)]
    if not (train := set(splits.pop("train", ()))):
        return paths
    held_out = {path for found in splits.values() for path in found} - train
    if held_out and wanted is None:
        log.warning(
            f"{name}: left out other splits than train, such as {min(held_out)}. Name one in load.split."
        )
    return [path for path in paths if path not in held_out]
