"""The user's command, and how a trial's values get into it."""

import logging
import os
import re
import shlex
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunestream.config.sweep import Sweep
from tunestream.credentials import Credentials, hide, hide_words
from tunestream.errors import InputError, suggest
from tunestream.search.space import Space
from tunestream.sweep.config_file import SUFFIXES, ConfigFile
from tunestream.sweep.files import CONFIGS, SCRIPTS, files_behind
from tunestream.sweep.placeholders import OWN, fill, names_in, spell
from tunestream.wording import flat

logger = logging.getLogger(__name__)

_OUTPUT_KEY = "output_dir"
"""Where TRL, Axolotl and torchtune save."""
_SAVES = re.compile(r"--?(out|save|dump|export|write)")
_FLAG = r"--?[A-Za-z][\w.-]*"


@dataclass(frozen=True)
class Invocation:
    arguments: list[str]
    variables: dict[str, str]
    cwd: str
    private: Path | None = None
    """A copy of the configuration that holds credentials, to be removed after the run."""

    def __str__(self) -> str:
        """The command as a line of shell, with a variable in place of each credential."""
        names: dict[str, str] = {}

        def variable(name: str, value: str) -> str:
            name = re.sub(r"\W", "_", name).lstrip("_0123456789").upper()
            names.setdefault(value, f"{name}_{len(names) + 1}" if name in names.values() else name)
            return f"\0{names[value]}\0"

        def quoted(word: str) -> str:
            parts = enumerate(word.split("\0"))
            return (
                "".join(f'"${{{part}:?}}"' if at % 2 else shlex.quote(part) for at, part in parts if part)
                or "''"
            )

        variables = [
            f"{name}={quoted(hide(value, name, variable))}" for name, value in self.variables.items()
        ]
        line = " ".join([*variables, *map(quoted, hide_words(self.arguments, variable))])
        return line if self.cwd == "." else f"(cd {shlex.quote(self.cwd)} && {line})"


class CommandTemplate:
    def __init__(self, sweep: Sweep, space: Space) -> None:
        self._arguments, self._variables, self._cwd = list(sweep.command), dict(sweep.env), sweep.cwd
        while len(self._arguments) > 1 and re.match(r"[A-Za-z_]\w*=", self._arguments[0]):
            name, _, value = self._arguments.pop(0).partition("=")
            self._variables[name] = value
        if not os.path.isdir(self._cwd):
            raise InputError(f"cwd: {self._cwd} is no folder. Name the one in which the command runs.")
        self._parameters = space.names
        self.booleans: Mapping[str, Sequence[str]] | None = sweep.booleans
        """The words for false and true, by parameter. None in a study that passes every value as JSON."""
        for name, entry in sweep.search.items():
            if any(hide(text, name) != text for text in _texts(entry)):
                raise InputError(
                    f"{name} holds a token or a password, and a study stores its parameters.\n"
                    "Write the credential in the command, or set it in the environment."
                )
        self._switches = {f"{{{name}}}" for name, entry in sweep.search.items() if _is_switch(entry)}
        self._words = [*self._arguments, *self._variables.values()]
        example = space.complete({})
        self._named = self._names_in([*self._words, sweep.tensorboard or ""])
        unplaced = [name for name in space.names if name not in self._named]
        parents = {other for dimension in space.dimensions.values() for other in dimension.when}
        self.config = self._find_config(sweep.config, unplaced, [n for n in unplaced if n not in parents])
        self._keys: list[str] = []
        if config := self.config:
            self._named |= self._names_in([text for text in config.leaves.values() if isinstance(text, str)])
            self._keys = [n for n in unplaced if config.has(n) or n not in self._named | parents]
            for key in (key for key in self._keys if not config.has(key)):
                logger.warning("%s has no key %s, so each trial's copy adds it.", config.path, key)
            config.copy(dict.fromkeys(self._keys), {})
        self._named |= self._names_in([value for value in example.values() if isinstance(value, str)])
        self._moves_output = bool(
            self.config
            and self.config.has(_OUTPUT_KEY)
            and not self._named & {"trial.folder", "trial.number"}
            and _OUTPUT_KEY not in space.names
        )
        for name in sorted(self._named - {*OWN, *space.names}):
            if name.startswith("trial."):
                raise InputError(f"There is no placeholder {{{name}}}. {suggest(name, OWN)}")
        if not sweep.ray:
            self._check_program()
        self._search = sweep.search

    @property
    def resumes(self) -> bool:
        """Whether the command stops where it is told to, and later goes on from there."""
        return "trial.stop" in self._named

    @property
    def uses_folder(self) -> bool:
        return "trial.folder" in self._named or self._moves_output

    @property
    def name(self) -> str:
        scripts = [word for word in self._arguments if re.search(r"\w\.(py|sh|ya?ml|R|jl)$", word)]
        return re.sub(r"[^\w.]+", "-", Path((scripts or self._arguments)[-1 if scripts else 0]).stem)

    def files(self) -> list[Path]:
        """The files that the command names by a relative path."""
        words = [word for word in self._words if not os.path.isabs(_path_in(word))]
        return [Path(path) for word in words if os.path.isfile(path := self._locate(word))]

    def inputs(self) -> list[str]:
        """The files that the command may read, except the configuration that trials get a copy of."""
        program, *words = self._words
        words = [
            word
            for before, word in zip(self._words, words, strict=False)
            if not (word.endswith(SCRIPTS) and _SAVES.match(word if "=" in word else before))
        ]
        words += [program] * (program.endswith(SCRIPTS) or (os.sep in program and not os.path.isabs(program)))
        for name, entry in self._search.items():
            words += [fill(w, {name: text}) for w in words if name in names_in(w) for text in _texts(entry)]
        words += [part for word in words if " " in word for part in word.split()]  # As for sh -c.
        files = files_behind(map(_path_in, words), self._cwd)
        return [file for file in files if not (self.config and os.path.samefile(file, self.config.path))]

    def credentials(self, files: Iterable[str]) -> Credentials:
        """The credentials in the command, in its environment and in the configurations among `files`."""
        leaves = self.config.leaves if self.config else {}
        named = [*self._variables.items(), *os.environ.items(), *((k, spell(v)) for k, v in leaves.items())]
        for file in (file for file in files if file.endswith((*CONFIGS, ".json", ".env"))):
            with suppress(OSError), open(file, encoding="utf-8", errors="replace") as opened:
                named.append(("", opened.read(2**16)))
        return Credentials(self._arguments, named)

    def _names_in(self, texts: list[str]) -> set[str]:
        """The placeholders in `texts`. {mixture.web} also counts as "mixture"."""
        names = {name for text in texts for name in names_in(text)}
        return names | {name.rpartition(".")[0] for name in names if name not in self._parameters}

    def _locate(self, word: str) -> str:
        return os.path.normpath(os.path.join(self._cwd, _path_in(word)))

    def _find_config(self, given: str | None, unplaced: list[str], needed: list[str]) -> ConfigFile | None:
        paths = [self._locate(word) for word in self._words]
        if given:
            config = ConfigFile(Path(given))
            if os.path.realpath(given) not in map(os.path.realpath, paths):
                raise InputError(
                    f"The command doesn't name {given}, so it would never read a trial's copy.\n"
                    "Pass that path in the command, where the copy's then takes its place."
                )
            return config
        found = []
        for path in dict.fromkeys(paths) if unplaced else ():
            if path.endswith(SUFFIXES) and os.path.isfile(path) and os.path.getsize(path) < 2**20:
                with suppress(InputError):
                    config = ConfigFile(Path(path))
                    inside = self._names_in(list(map(str, config.leaves.values())))
                    if any(config.has(name) or name in inside for name in unplaced):
                        found.append(config)
        if len(found) > 1:
            raise InputError(
                f"Both {found[0].path} and {found[1].path} have keys to set. Choose one with --config."
            )
        if needed and not found:
            raise InputError(
                f"The command has no place for {needed[0]}.\n"
                f"Write exactly {{{needed[0]}}} where its value goes. To add it as a key to a configuration "
                "that the command reads, name that file with --config."
            )
        return found[0] if found else None

    def _check_program(self) -> None:
        program, path = self._arguments[0], self._variables.get("PATH")
        place = os.path.join(self._cwd, program) if os.sep in program else program
        if not names_in(program) and not shutil.which(place, path=path):
            raise InputError(
                f"Cannot run {program}: there is no such program. Check that its environment is active.\n"
                "No shell is involved, so put no quotes around the command, and start a script with python."
            )

    def values(self, params: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
        """The value of each placeholder. `own` has those of {trial.NAME}."""
        values = {f"trial.{name}": value for name, value in own.items()}
        filled = {name: fill(v, values) if isinstance(v, str) else v for name, v in params.items()}
        return values | flat(filled) | filled

    def prepare(self, values: Mapping[str, Any], *, to_run: bool = True) -> Invocation:
        """Writes the copy of the configuration. A null or absent parameter takes its flag with it."""
        absent = {name for name in self._parameters if name not in values}
        copy, private = self._write_config(values, to_run)
        booleans = {name: (self.booleans or {}).get(name, ("false", "true")) for name in values}
        texts = {name: spell(value, booleans[name]) for name, value in values.items()}
        typed = {} if self.booleans is None else {f"{{{name}}}": value for name, value in values.items()}

        def filled(word: str) -> str:
            if self.config and os.path.realpath(self._locate(word)) == os.path.realpath(self.config.path):
                return word.removesuffix(_path_in(word)) + str(private or copy)
            return fill(word, texts)

        def is_left_out(word: str, takes_no_null: object) -> bool:
            return bool(absent & self._names_in([word]) or (takes_no_null and typed.get(word, "") is None))

        arguments: list[str] = []
        for before, word in zip(["", *self._arguments], self._arguments, strict=False):
            follows_flag, value = re.fullmatch(_FLAG, before), re.sub(f"^{_FLAG}=", "", word)
            if word in self._switches and not values.get(word[1:-1]):
                continue
            if is_left_out(value, follows_flag or value != word):
                if word.startswith("{") and follows_flag:
                    arguments.pop()
            elif isinstance(items := typed.get(word), list):
                arguments += [spell(item, booleans[word[1:-1]]) for item in items]
            else:
                arguments.append(filled(word))
        variables = {name: filled(v) for name, v in self._variables.items() if not is_left_out(v, True)}
        return Invocation(arguments, variables, self._cwd, private)

    def _write_config(self, values: Mapping[str, Any], to_run: bool) -> tuple[Path | None, Path | None]:
        """Write the trial's copy without credentials, and a private copy with them if there are any."""
        if not self.config:
            return None, None
        settings = {key: values[key] for key in self._keys if key in values}
        if self._moves_output:
            settings[_OUTPUT_KEY] = values["trial.folder"]
        # Trainers save a config.json of their own there.
        copy = Path(values["trial.folder"], f"trial{self.config.path.suffix}")
        hidden = {key: fill(text, values) for key, text in self.config.hidden.items()}
        text, public = self.config.copy(settings, values), self.config.copy(hidden | settings, values)
        public = re.sub(r"(?m)(?:^| )#.*", lambda comment: hide(comment[0]), public)
        copy.write_text(public, encoding="utf-8")
        if public == text or not to_run:
            return copy, None
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=copy.suffix, delete=False) as file:
            file.write(text)
        return copy, Path(file.name)


def _texts(entry: Any) -> Iterator[str]:
    """The strings among a parameter's values."""
    if isinstance(entry, str):
        yield entry
    for item in entry.values() if isinstance(entry, dict) else entry if isinstance(entry, list) else ():
        yield from _texts(item)


def _is_switch(entry: Any) -> bool:
    """Whether its choices are flags, such as --amp, and perhaps none."""
    choices = entry.get("choices") if isinstance(entry, dict) else entry
    given = [choice for choice in choices if choice not in ("", None)] if isinstance(choices, list) else []
    return bool(given) and all(re.match(r"--?[A-Za-z]", str(choice)) for choice in given)


def _path_in(word: str) -> str:
    """The word itself, or the PATH of --config=PATH."""
    return re.sub(r"^[\w.-]+=", "", word)
