"""Finds tokens and passwords in commands, configurations and output, and hides them."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any
from urllib.parse import quote, unquote

from tunestream.urls import redact

HIDDEN = "***"
Replacement = Callable[[str, str], str]
"""From a credential's name and value, the text that takes its place."""

_SURE = r"password|passwd|passphrase|secret|(?:api|access|secret|private)[_.-]?key|credentials?|authorization"
_LIKELY = r"key|pass|pwd|pat|auth|sig|signature"
_NAME = rf"[\w.-]{{0,80}}?(?i:{_SURE}|token|{_LIKELY})"
_VOCABULARY = "bos|eos|eot|pad|unk|sep|cls|mask|stop|start|end|special|image|per|next|first|last"
_NO_VALUE = re.compile(
    r"\$?\{.*\}|<.*>|\[.*\]|\*+|(?-i:\$[A-Z_]+)|[-+]?\d*\.\d+(e[-+]?\d+)?\W*|true|false|null|none|", re.I
)
"""Values that are no credentials, such as {token}, ${HF_TOKEN} and <pad>."""
_ANY_SIGN = re.compile(rf"{_SURE}|{_LIKELY}|token|://|bearer|hf_|gh[opsu]_|wandb_|sk-")
"""A quick test on lower-case text, which spares most lines the patterns below."""
_IN_TEXT = [
    re.compile(pattern)
    for pattern in (
        r"""://[^\s/:@"']*:(?!\d+[/?])(?P<URL_PASSWORD>[^\s"]{1,500})@""",
        r"://(?P<URL_TOKEN>[\w-]{20,})@",
        r"\b(?:Bearer|Authorization: \w+) (?P<TOKEN>[\w.~+/=-]{8,})",
        rf"""(?<![\w.-])(?P<name>{_NAME})(?:["']? *[:=] *| +(?="))(["'])(?P<value>[^"'\n]+)\2""",
        rf"""(?<![\w.-])(?<!\$\{{)(?P<name>{_NAME})["']? *[:=] *(?P<value>[^\s"'&,;)\0]+)""",
        rf"""(?<![\w.-])(?P<name>--{_NAME}) +["']?(?P<value>[^\s"'\0-][^\s"']*)""",
        r"\b(?P<TOKEN>(?:hf|gh[opsu]|github_pat|wandb_v1)_\w{30,}|(?:sk|glpat)-[\w-]{20,})",
    )
]


def may_name_a_credential(text: str) -> bool:
    """A broad test of a key, a file name or an argument, for where hiding too much does no harm."""
    names = rf"{_SURE}|token(?!s|i)|auth(?!or)|storage_options|download_config|\.(env|key|pem)$"
    return bool(re.search(names, text, re.IGNORECASE))


def is_credential(name: str, value: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[.-]", "_", name).lower()
    if _NO_VALUE.fullmatch(value) or name in ("PWD", "OLDPWD"):
        return False
    if words.endswith("token"):
        return not re.search(rf"(^|_)({_VOCABULARY})_?token$", words) and not re.fullmatch(r"\d{,5}", value)
    # --label-key names a column, and WANDB_KEY doesn't.
    looks_random = len(value) >= 8 and (name.isupper() or bool(re.search(r"\d.*\d", value)))
    return bool(
        re.search(rf"({_SURE})$", words) or (looks_random and re.search(rf"(^|_)({_LIKELY})$", words))
    )


def hide(text: str, name: str = "", put: Replacement = lambda name, value: HIDDEN) -> str:
    """`text` without its credentials. `name` is the variable, flag or key whose value it is."""
    if name and is_credential(name, text):
        return put(name, text)

    def replaced(match: re.Match[str]) -> str:
        group = str(match.lastgroup)
        label, value = match.groupdict().get("name", group), match[group]
        if "\0" in value or not is_credential(label, value):
            return match[0]
        return (
            match[0][: match.start(group) - match.start()]
            + put(label, value)
            + text[match.end(group) : match.end()]
        )

    for pattern in _IN_TEXT if _ANY_SIGN.search(text.lower()) else ():
        text = pattern.sub(replaced, text)
    return text


def hide_words(words: Sequence[str], put: Replacement = lambda name, value: HIDDEN) -> list[str]:
    """A command without its credentials, in `NAME=VALUE`, `--name=VALUE` or `--name VALUE`."""
    hidden = []
    for before, word in zip(["", *words], words, strict=False):
        flag = before if re.fullmatch(r"--?[\w.-]+", before) and not word.startswith("-") else ""
        if not is_credential(flag, word) and (pair := re.fullmatch(r"(\+*[\w.-]+)=(.*)", word, re.DOTALL)):
            hidden.append(f"{pair[1]}={hide(pair[2], pair[1], put)}")
        else:
            hidden.append(hide(word, flag, put))
    return hidden


def hide_in(data: Any, name: str = "") -> Any:
    """JSON data with its credentials hidden. A list is read as a command."""
    if isinstance(data, dict):
        return {key: hide_in(value, key) for key, value in data.items()}
    if isinstance(data, list):
        return hide_words(data)
    return data if (text := hide(str(data), name)) == str(data) else text


def drop_from(data: Any) -> Any:
    """JSON data without the keys and the parts of URLs that hold credentials, so that it is still usable."""
    if isinstance(data, dict):
        return {key: drop_from(value) for key, value in data.items() if not may_name_a_credential(str(key))}
    if isinstance(data, list):
        return list(map(drop_from, data))
    return redact(data) if isinstance(data, str) else data


class Credentials:
    """The credentials in a command and among `named` values, to be hidden even where no name marks them."""

    def __init__(self, words: Sequence[str], named: Iterable[tuple[str, str]]) -> None:
        values: set[str] = set()

        def keep(name: str, value: str) -> str:
            values.update(*(text.splitlines() for text in (value, unquote(value), quote(value, safe=""))))
            return HIDDEN

        hide_words(words, keep)
        for name, value in named:
            hide(value, name, keep)
        # A short one may be part of any word or number.
        patterns = [
            re.escape(value) if len(value) >= 12 else rf"(?<![\w.]){re.escape(value)}(?!\w|\.\d)"
            for value in sorted(values, key=len, reverse=True)
            if len(value) >= 4
        ]
        self._known = re.compile("|".join(patterns) or r"\Z.")

    def hide(self, text: str) -> str:
        return hide(self._known.sub(HIDDEN, text))
