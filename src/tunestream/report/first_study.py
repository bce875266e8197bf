"""The commented study file that `tunestream init` writes."""

import glob
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from tunestream.report.findings import ROLES, Findings, Found
from tunestream.tasks import all_tasks
from tunestream.text.shapes.detection import TEMPLATE_KEYS
from tunestream.urls import redact

EXAMPLE_PATH = "train.jsonl"
_COMMENT_COLUMN = 34


def first_study(findings: Findings, file: Path) -> str:
    folder = file.absolute().parent
    model = "A Hub id or a folder." if findings.has_model else "A small one to start with: choose your own."
    tasks = [task.name for task in all_tasks() if not task.variant_of]
    lines = [
        _comment(f"tunestream inspect {file.name}    shows what will be trained"),
        _comment(f"tunestream run {file.name}        tunes it"),
        "# Paths are relative to this file. Lines that start with # are optional.",
        "",
        _line(f"model: {_quoted(_relative(findings.model, folder))}", model),
        _line(f"task: {findings.task_key}", f"{', '.join(tasks[:-1])} or {tasks[-1]}."),
        *["reward:"] * bool(findings.rewards),
        *(f"  - {_quoted(_relative(str(reward.name), folder))}" for reward in findings.rewards),
    ]
    for role in ROLES:
        lines += ["", *_sources(findings, role, folder)]
    metrics = list(findings.task.metrics)
    lines += [
        "",
        _line("train:", "A value given here is fixed, not searched."),
        _line("  method: lora", "lora, qlora or full."),
        _line("  # length: 3 epochs", 'Or "500k tokens". Default: the study chooses.'),
        _line(f"  # max_length: {findings.max_length or 512}", "Tokens in the longest example."),
        "",
        _line("# search:", "Overrides the default space, key by key."),
        "#   learning_rate: {low: 1e-5, high: 3e-3, log: true}",
        "#   lora_rank: [8, 16, 64]",
        "",
        _line(f"metric: {metrics[0]}", f"Or {', '.join(metrics[1:])}." if metrics[1:] else ""),
        _line("budget: 10x", 'Ten epochs; or "30m", "2h", "50M tokens".'),
        "seed: 0",
        _line("# out: runs/first", "The study's folder. Default: named after the model and the data."),
    ]
    return "\n".join([*lines, ""])


def _sources(findings: Findings, role: str, folder: Path) -> Iterator[str]:
    if not findings.sources[role]:
        yield _line(f"# {role}: {role}.jsonl", "Sources like those above. Default: held out of the data.")
        return
    yield f"{role}:"
    for found in findings.sources[role]:
        yield from _source(found, folder, findings.has_data)
        if role == "data" and len(findings.sources[role]) > 1:
            yield _line("    # weight: 1", "Its share of tokens. With no weights, the mixture is searched.")


def _source(found: Found, folder: Path, is_real: bool) -> Iterator[str]:
    yield from (f"  {_comment(note)}" for note in found.notes)
    path = found.source.path or ""
    remark = "" if is_real else "Put your file, glob, folder, URL or Hub dataset id here."
    if redact(path) != path:
        remark = "The URL's credentials and query were left out: put them back."
    yield _line(f"  - path: {_quoted(_relative(redact(path), folder))}", remark)
    for key in (*TEMPLATE_KEYS, "conversation"):
        if (template := getattr(found.source, key)) is not None:
            yield f"    {key}: {_quoted(template)}"
        elif key in found.guesses:
            yield f"    # {key}: {_quoted(found.guesses[key])}"
    if not is_real:
        yield _line('    # prompt: "{question}"', "Templates, for columns with unusual names.")
        yield '    # completion: "{answer}"'


def _line(setting: str, comment: str) -> str:
    return f"{setting:<{_COMMENT_COLUMN}}  # {comment}" if comment else setting


def _comment(text: str) -> str:
    """On one line, whatever a column is called."""
    return "# " + "".join(character if character.isprintable() else " " for character in text)


def _quoted(text: str) -> str:
    """A name with no letter first, or with neither dot nor slash, might be read as a number or as null."""
    if re.fullmatch(r"(\.\./)*[A-Za-z/][\w./-]*", text) and re.search(r"[./]", text):
        return text
    return json.dumps(text, ensure_ascii=not text.isprintable())


def _relative(path: str, folder: Path) -> str:
    """A path inside the working folder becomes relative to the study file, so both can move together."""
    if glob.has_magic(path) and not os.path.exists(path):
        here = glob.escape(os.getcwd())
        path = os.getcwd() + path[len(here) :] if path.startswith(here + os.sep) else path
    inside = all(Path(place).is_relative_to(Path.cwd()) for place in (path, folder))
    return os.path.relpath(path, folder) if inside else path
