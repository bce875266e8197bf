"""Tokens and passwords in a command, its configuration and its output."""

import re
from collections.abc import Callable, Iterable, Sequence
from urllib.parse import quote, unquote

HIDDEN = "***"
Replacement = Callable[[str, str], str]
"""From a credential's name and value, the text that takes its place."""

_SURE = r"password|passwd|passphrase|secret|(?:api|access|secret|private)[_.-]?key|credentials?|authorization"
_LIKELY = r"key|pass|pwd|pat|auth|sig|signature"
_NAME = rf"[\w.-]{{0,80}}?(?i:{_SURE}|token|{_LIKELY})"
_VOCABULARY = "bos|eos|eot|pad|unk|sep|cls|mask|stop|start|end|special|image|per|next|first|last"
_NO_VALUE = re.compile(
    r"\$?\{.*\}|<.*>|\[.*\]|\*+|(?-i:\$[A-Z_]+)|[-+]?\d*\.\d+(e[-+]?\d+)?|true|false|null|none|", re.I
)
"""Such as {token}, ${HF_TOKEN} and <pad>."""
_ANY_SIGN = re.compile(rf"{_SURE}|{_LIKELY}|token|://|bearer|hf_|gh[opsu]_|wandb_|sk-")
"""In lower case. Most lines have none, and this is far quicker than the patterns."""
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
    """For a command, with `NAME=VALUE`, `--name=VALUE` and `--name VALUE`."""
    hidden = []
    for before, word in zip(["", *words], words, strict=False):
        flag = before if re.fullmatch(r"--?[\w.-]+", before) and not word.startswith("-") else ""
        if not is_credential(flag, word) and (pair := re.fullmatch(r"(\+*[\w.-]+)=(.*)", word, re.DOTALL)):
            hidden.append(f"{pair[1]}={hide(pair[2], pair[1], put)}")
        else:
            hidden.append(hide(word, flag, put))
    return hidden


class Credentials:
    """Those in a command's `words` and among `named` values. Output may repeat them with no name."""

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
