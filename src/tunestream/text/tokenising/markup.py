"""Rows that were saved with a chat template applied, read back into turns so that it is applied once.

A header is what the template writes between two turns' contents, or before the first. A saved prompt is split
at the headers.
"""

import re

from tunestream.text.shapes.items import Turn, Unusable
from tunestream.text.tokenising.answers import AnswerFinder
from tunestream.text.tokenising.rendering import Renderer

_FOREIGN = re.compile(
    r"(?s)\s*(?:<\|(?:begin_of_text|im_start|start_header_id|user|system)\|>|(?:<s> ?)?\[INST\]"
    r"|(?:<bos>)?<start_of_turn>).*?(?:<\|im_start\|>assistant|assistant<\|end_header_id\|>"
    r"|<start_of_turn>model|<\|assistant\|>|\[/INST\])"
)
_DATE = r"(?:\d\d [A-Z][a-z]{2} \d{4}|\d{4}-\d\d-\d\d)"
_SLOT, _THINK = "\ufdd2", "<think>"


class Markup:
    def __init__(self, render: Renderer, finder: AnswerFinder, bos: str | None, eos: str | None) -> None:
        def around(*roles: str, prompting: bool = True) -> list[str]:
            """What the template writes around these turns. All is empty where it refuses or drops one."""
            parts = render.attempt([Turn(role, _SLOT) for role in roles], prompting=prompting).split(_SLOT)
            return parts if len(parts) == len(roles) + 1 else [""] * (len(roles) + 1)

        _, to_answer, to_user, *_ = around("user", "assistant", "user", "assistant", prompting=False)
        (opening, end), (to_system, after_system, other_end) = around("user"), around("system", "user")
        self._markup_in, self._ends = finder.markup.findall, tuple(filter(None, (finder.ending, eos)))
        self.between_turns = set(self._markup_in(to_answer + to_user))
        # Some tokenizers call the token that opens every turn their BOS.
        self._bos = "" if not bos or bos in to_answer else bos
        user = self._bare(to_user) or to_user.strip()
        headers = [("assistant", text.rstrip().removesuffix(_THINK)) for text in (to_answer, end, other_end)]
        # The first turn's header may hold a default system prompt.
        headers = [pair for pair in (*headers, ("user", to_user), ("user", opening)) if pair[1].strip()]
        if "user" in user or "User" in user:
            headers.append(("system", user.replace("user", "system").replace("User", "System")))
        if after_system.rstrip().endswith(user):  # A system prompt inside the user's turn stays there.
            headers += [("user", after_system), ("system", to_system)]
        # A saved prompt may lack a BOS or an ending. A system prompt may have no header but the BOS.
        headers += [(role, bare) for role, text in headers if (bare := self._bare(text)) or role == "system"]
        headers.sort(key=lambda pair: -len(pair[1].strip()))
        self._headers = headers if to_answer.strip() and to_user.strip() else []
        self._header = re.compile("|".join(f"({_loosely(text)})" for _, text in self._headers) or r"\A(?!)")
        self._starts = (*(text.split()[0][:8] for _, text in self._headers if text.strip()), self._bos or "<")

    def is_whole_chat(self, text: str) -> bool:
        """Whether plain text is a chat that was saved with a template applied."""
        headers = self._header.finditer(text) if text.lstrip().startswith(self._starts) else ()
        is_own = any(self._role(header) == "assistant" and self._markup_in(header[0]) for header in headers)
        return is_own or bool(_FOREIGN.match(text))

    def unwrapped(self, turns: list[Turn]) -> list[Turn]:
        found: list[Turn] = []
        begun = ""
        for turn in turns:
            if turn.role == "assistant":
                found.append(self._answer(turn, begun))
                begun = ""
            elif turn.role == "user" and (inside := self._turns_in(turn.content)):
                begun = inside.pop().content if inside[-1].role == "assistant" else ""
                found += inside
            elif turn.role == "user" and _FOREIGN.match(turn.content):
                raise Unusable(
                    "its prompt was saved with another model's chat template. Store the bare messages, "
                    "or set chat_template to the template that wrote them"
                )
            else:
                found.append(turn)
        return found

    def _turns_in(self, prompt: str) -> list[Turn]:
        """By their headers, where it opens with one. A last answer is the start that the prompt gives it."""
        if not prompt.lstrip().startswith(self._starts):
            return []
        text = self._bare(prompt) + prompt[len(prompt.rstrip()) :]
        headers = list(self._header.finditer(text))
        roles = list(map(self._role, headers))
        if "user" not in roles or headers[0].start() or roles[0] == "assistant":
            return []
        stops = [*(header.start() for header in headers[1:]), len(text)]
        contents = [text[header.end() : stop].lstrip() for header, stop in zip(headers, stops, strict=True)]
        begun = contents[-1] if roles[-1] == "assistant" else None
        # A header of plain words, such as "User:", may as well open a transcript that the user asks about.
        if not headers[0][0].startswith(("<", "[")) and (begun is None or begun.strip() not in ("", _THINK)):
            return []
        contents = [self._without_end(each).rstrip().removesuffix(self._bos).rstrip() for each in contents]
        return list(map(Turn, roles, contents if begun is None else [*contents[:-1], begun]))

    def _answer(self, turn: Turn, begun: str) -> Turn:
        text, header = turn.content, self._header.match(turn.content.lstrip())
        if header and self._role(header) == "assistant" and header[0].startswith(("<", "[")):
            text = text.lstrip()[header.end() :].lstrip()
        text = self._without_end(text)
        if begun.strip() == _THINK:
            begun = f"{_THINK}\n" if "</think>" in text and _THINK not in text else ""
        parts = ((begun, False), *(turn.parts or [(text, True)])) if begun else turn.parts
        return turn._replace(content=begun + text, parts=parts)

    def _role(self, header: re.Match[str]) -> str:
        return self._headers[(header.lastindex or 0) - 1][0]

    def _bare(self, text: str) -> str:
        """Without the tokens that open a chat or end a turn."""
        text = text.strip().removeprefix(self._bos)
        while end := next(filter(text.lstrip().startswith, self._ends), None):
            text = text.lstrip().removeprefix(end)
        return text.strip()

    def _without_end(self, text: str) -> str:
        while (end := next(filter(text.rstrip().endswith, self._ends), None)) and text.strip() != end:
            text = text.rstrip().removesuffix(end)
        return text


def _loosely(header: str) -> str:
    """A pattern for it with any spacing and on any day. An empty header can only open the text."""
    words = re.findall(rf"{_DATE}|(?:(?!{_DATE})\S)+", header)
    return r"\s*".join(_DATE if re.fullmatch(_DATE, word) else re.escape(word) for word in words) or r"\A"
