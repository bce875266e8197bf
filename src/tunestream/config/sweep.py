"""The typed sweep: every key of a sweep file."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, PrivateAttr, field_validator
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from tunestream.config.load import read_yaml
from tunestream.config.section import Section, Whole
from tunestream.config.study import ONE_OR_MORE, Configurations, Seconds, Text, Trackers, WrittenBudget
from tunestream.config.trainers import trainer_of
from tunestream.config.units import Budget
from tunestream.errors import InputError

_EXAMPLE = (
    "tunestream sweep 'lr={low: 1e-5, high: 1e-2, log: true}' --metric val_loss -- python train.py --lr {lr}"
)


class Sweep(Section):
    command: list[str]
    """The program and its arguments, with placeholders."""
    search: dict[str, Any]
    """Each parameter's range or choices."""
    metric: Text
    """The name under which the command reports its score."""
    maximize: bool | None = None
    """Default: as the metric's name makes plain."""
    direction: dict[str, str] = Field(default_factory=dict)
    """For several objectives, "minimize" or "maximize" by name, in place of `metric` and `maximize`."""
    pattern: str | None = None
    """A regular expression whose group is the score, for output that doesn't name it."""
    tensorboard: Text | None = None
    """A folder of event files, to read in place of the output."""
    steps: Whole | None = Field(default=None, ge=1)
    """How many times a full run reports the metric. Without it, every trial runs to its end."""
    average: Whole = Field(default=1, ge=1)
    """The score is the mean of so many latest reports."""
    require: dict[str, Any] = Field(default_factory=dict)
    config: Text | None = None
    """The YAML or JSON file of which each trial gets a copy."""
    env: dict[str, Any] = Field(default_factory=dict)
    cwd: Text = "."
    """Where the command runs."""
    budget: WrittenBudget = Budget(10, "runs")
    out: Text | None = None
    workers: Whole = Field(default=1, ge=1)
    gpus_per_trial: Whole | None = Field(default=None, ge=1)
    timeout: Seconds | None = None
    policy: str = "auto"
    try_first: Configurations = Field(default_factory=list, alias="try")
    start_from: Text | None = None
    seed: Whole = Field(default=0, ge=0, lt=2**32)
    ray: str | None = None
    files: Annotated[list[Text], ONE_OR_MORE] = Field(default_factory=list)
    """For Ray's nodes, besides the files that the command names."""
    trackers: Trackers = Field(default_factory=list)

    _booleans: dict[str, list[str]] = PrivateAttr(default_factory=dict)

    @property
    def booleans(self) -> dict[str, list[str]]:
        """The words for false and true, of each parameter that was written with True or TRUE."""
        return self._booleans

    @property
    def watched(self) -> list[str]:
        """The names that are looked for besides the metric's."""
        return list(self.require | self.direction)

    @field_validator("command", mode="before")
    @classmethod
    def _split(cls, value: Any) -> Any:
        if isinstance(value, str):
            return shlex.split(value)
        return [_as_typed(word) for word in value] if isinstance(value, list) else value

    @field_validator("env", mode="before")
    @classmethod
    def _keep_placeholders(cls, value: Any) -> Any:
        return {name: _as_typed(item) for name, item in value.items()} if isinstance(value, dict) else value

    @field_validator("search", mode="before")
    @classmethod
    def _keep_trial_placeholders(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        typed = {name: _as_typed(entry) for name, entry in value.items()}
        return value | {name: text for name, text in typed.items() if text.startswith("{trial.")}

    @field_validator("require", mode="before")
    @classmethod
    def _by_name(cls, value: Any) -> Any:
        if not isinstance(value, str | list):
            return value
        conditions: dict[str, list[str]] = {}
        for text in [value] if isinstance(value, str) else value:
            if not (parts := re.fullmatch(r"\s*([^<>]*[^<>\s])\s*([<>].*)", str(text))):
                raise ValueError(f"got {text!r}. Give a name and a bound, in quotes: 'latency_ms <= 20'.")
            conditions.setdefault(parts[1], []).append(parts[2])
        return conditions

    @field_validator("pattern")
    @classmethod
    def _has_a_group(cls, pattern: str | None) -> str | None:
        try:
            if pattern is None or re.compile(pattern).groups:
                return pattern
        except re.error as error:
            raise ValueError(f"{pattern!r} is no regular expression: {error}.") from None
        raise ValueError(f"{pattern!r} has no group. Put the number in brackets: 'error of (\\S+)'.")


def _as_typed(value: Any) -> str:
    """YAML reads an unquoted {lr} as a mapping."""
    if isinstance(value, dict) and list(value.values()) in ([None], [""]):
        return f"{{{next(iter(value))}}}"
    return str(value)


def parse_entry(argument: str) -> tuple[str, Any]:
    """NAME=ENTRY on the command line."""
    name, _, text = argument.partition("=")
    if "{trial." in text:
        return name, text
    try:
        entry = YAML(typ="safe", pure=True).load(text)
    except (YAMLError, ValueError):
        entry = None
    is_collection = text.lstrip().startswith(("[", "{"))
    # A shell splits an unquoted {low:1,high:9} into two arguments.
    if not name or re.match(r"(low|high):", text) or (not isinstance(entry, list | dict) and is_collection):
        raise InputError(
            f"Cannot read {argument!r}. Write choices as 'size=[8, 16]' and a range as "
            "'lr={low: 1e-5, high: 1e-2, log: true}', with the quotes."
        )
    if not is_collection and "," in text:
        raise InputError(f"{argument} would be one fixed text. Write choices as '{name}=[{text}]'.")
    return name, entry if is_collection or text == "null" or isinstance(entry, int | float | str) else text


def _booleans(entry: Any, written: Any) -> list[str]:
    """The words for false and true, unless they are in lower case. `written` is the entry, unparsed."""
    if isinstance(entry, bool):
        return next((words for words in (["False", "True"], ["FALSE", "TRUE"]) if written in words), [])
    if isinstance(entry, dict) and isinstance(written, dict):
        return _booleans(entry.get("choices"), written.get("choices"))
    pairs = zip(entry, written, strict=True) if isinstance(entry, list) and isinstance(written, list) else ()
    return next(filter(None, (_booleans(*pair) for pair in pairs)), [])


def load_sweep(file: Path | None, entries: Sequence[str], flags: Mapping[str, Any]) -> Sweep:
    """A file's paths are relative to it, and its command runs beside it."""
    values = {} if file is None else read_yaml(file, "sweep file", "The command goes after --.")
    if not isinstance(values, dict):
        raise InputError(f"{file} holds no sweep. It needs keys such as `command:` and `search:`.")
    if trainer := trainer_of(values):
        raise InputError(
            f"{file} is a configuration of {trainer}, not a sweep file. Name it in the command, after --."
        )
    as_text = YAML(typ="base", pure=True)
    written: dict[Any, Any] = {}
    if file:
        texts = read_yaml(file, "sweep file", yaml=as_text) or {}
        written = texts["search"] if isinstance(texts.get("search"), dict) else {}
        if isinstance(values.get("command"), list):
            values["command"] = texts.get("command", values["command"])
        if isinstance(env := values.get("env"), dict):
            values["env"] = {name: texts.get("env", {}).get(name, value) for name, value in env.items()}
        values = ({} if "command" in flags else {"cwd": "."}) | values
        for key in values.keys() & {"cwd", "config", "out", "start_from", "files"}:
            values[key] = _beside(file, values[key])
    values |= dict(flags)
    search: dict[str, Any] = {}
    for argument in entries:
        name, entry = parse_entry(argument)
        if name in search:
            raise InputError(f"{name} is given twice. Give it once, with all its choices: '{name}=[8, 16]'")
        search[name] = entry
        written[name] = entry if isinstance(entry, str) else as_text.load(argument.partition("=")[2])
    if isinstance(given := values.get("search") or {}, dict):
        values["search"] = given | search
    if direction := values.get("direction"):
        values |= _objectives(direction, values)
    for key, problem in (
        ("command", "No command was given. Put it last, after --"),
        ("search", "No parameter was given. Write each as NAME=ENTRY, in quotes"),
        ("metric", "No metric was given. Name the value that the command reports"),
    ):
        if not values.get(key):
            raise InputError(f"{problem}:\n  {_EXAMPLE}")
    sweep = Sweep.parse(values)
    spelled = {name: _booleans(entry, written.get(name)) for name, entry in sweep.search.items()}
    sweep.booleans.update({name: words for name, words in spelled.items() if words})
    return sweep


def _objectives(direction: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    """Flags give each as NAME=WAY. The first is the metric."""
    if isinstance(direction, list) and all("=" in str(text) for text in direction):
        direction = dict(str(text).rsplit("=", 1) for text in direction)
    if not isinstance(direction, dict):
        raise InputError(
            "direction is for several objectives: --direction loss=minimize --direction speed=maximize, "
            "or in a file {loss: minimize, speed: maximize}.\n"
            "For one, give --metric, and --minimize or --maximize."
        )
    metric = values.get("metric", next(iter(direction)))
    if metric not in list(direction) or "maximize" in values:
        raise InputError(
            "direction names every objective and its way. Leave out metric, minimize and maximize."
        )
    return {"metric": metric, "direction": {metric: direction[metric]} | direction}


def _beside(file: Path, path: Any) -> Any:
    if isinstance(path, list):
        return [_beside(file, item) for item in path]
    return os.path.relpath(file.parent / os.path.expanduser(path)) if isinstance(path, str) else path
