"""Rows that were saved with a chat template applied, read back into turns so that it is applied once."""

import re
from functools import cache

from tunestream.text import remarks
from tunestream.text.shapes.items import Turn, Unusable
from tunestream.text.tokenising.endings import Endings
from tunestream.text.tokenising.rendering import Renderer

_FOREIGN = (
    *("<|im_start|>", "<|start_header_id|>", "<|begin_of_text|>", "<start_of_turn>", "<|user|>"),
    *("<|system|>", "[INST]", "<s>[INST]", "<s> [INST]", "<bos><start_of_turn>"),
)
_FOREIGN_ANSWER = re.compile(
    r"<\|im_start\|>assistant|assistant<\|end_header_id\|>|<start_of_turn>model|<\|assistant\|>|\[/INST\]"
)
_DATE = re.compile(r"\d\d [A-Z][a-z]{2} \d{4}|\d{4}-\d\d-\d\d")
_SLOT, _THOUGHT = "\ufdd2", "<think>\n"
_MOST_EXCHANGES = 16
_UNWRAPPED = remarks.CHANGED + "the chat template's markup in a row is not written a second time"


class Markup:
    def __init__(self, render: Renderer, endings: Endings, bos: str | None, eos: str | None) -> None:
        self._render, self._markup_in, self._literals = render, endings.markup_in, cache(self._learn)
        self._ends = tuple(filter(None, (endings.of_answers, eos)))
        roles = {"Question": "user", "Answer": "assistant", "Further": "user", "Reply": "assistant"}
        text = render.attempt([Turn(role, words) for words, role in roles.items()])
        between = re.search("(?s)Question(.*)Answer(.*)Further", text)
        # Some tokenizers call the token that opens every turn their BOS.
        self._bos = "" if not bos or (between and bos in between[1]) else bos
        self.between_turns = self._markup_in(between[1] + between[2]) if between else set()
        headers = {}
        if between:
            headers = {"assistant": self._bare(between[1]), "user": self._bare(between[2])}
            if (system := re.sub("[Uu]ser", _as_system, headers["user"])) != headers["user"]:
                headers["system"] = system
        self._headers = headers if all(headers.values()) else {}
        pattern = "|".join(f"(?P<{role}>{_loosely(header)})" for role, header in self._headers.items())
        self._header = re.compile(pattern or r"\A(?!)")
        starts = (header.split()[0] for header in self._headers.values())
        openings = (text.lstrip()[:8] for text in self._literals("user")[:1] if text.strip())
        self._starts = (*starts, *openings, *filter(None, [self._bos]), *_FOREIGN)

    def _learn(self, *roles: str) -> list[str]:
        """What the template writes around a prompt of these turns."""
        literals = self._render.attempt([Turn(role, _SLOT) for role in roles], prompting=True).split(_SLOT)
        return literals if len(literals) == len(roles) + 1 else []

    def _bare(self, text: str) -> str:
        """Without the tokens that open a chat or end a turn."""
        text = text.strip().removeprefix(self._bos)
        while end := next(filter(text.lstrip().startswith, self._ends), None):
            text = text.lstrip().removeprefix(end)
        return text.strip()

    def is_whole_chat(self, text: str) -> bool:
        """Whether plain text is a chat that was saved with a template applied."""
        if not text.lstrip().startswith(self._starts):
            return False
        roles = {match.lastgroup for match in self._header.finditer(text) if self._markup_in(match[0])}
        return "assistant" in roles or bool(_FOREIGN_ANSWER.search(text))

    def unwrapped(self, turns: list[Turn], noted: list[str]) -> list[Turn]:
        for turn in turns:
            if turn.content.lstrip().startswith(self._starts) or turn.content.rstrip().endswith(self._ends):
                break
        else:
            return turns
        found: list[Turn] = []
        begun = ""
        for turn in turns:
            if turn.role == "assistant":
                found.append(self._answer(turn, begun))
                begun = ""
            elif turn.role == "user" and (
                inside := self._undone(turn.content) or self._turns_in(turn.content)
            ):
                begun = inside.pop().content if inside[-1].role == "assistant" else ""
                found += inside
            else:
                is_foreign = turn.content.lstrip().startswith(_FOREIGN) and _FOREIGN_ANSWER.search(
                    turn.content
                )
                if turn.role == "user" and is_foreign:
                    noted.append(remarks.CHANGED_IN_2 + "a prompt in another model's template is left out")
                    raise Unusable(
                        "its prompt was saved with another model's chat template. Store the bare messages, "
                        "or set chat_template to the template that wrote them"
                    )
                if self._without_end(turn.content) != turn.content:
                    noted.append(
                        remarks.CHANGED_IN_2 + "an end-of-turn token that ends a question stays text"
                    )
                found.append(turn)
        if found != turns:
            noted.append(_UNWRAPPED)
        return found

    def _undone(self, prompt: str) -> list[Turn]:
        """The turns of which the template makes just this prompt, on some day and apart from its BOS."""
        for earlier in range(_MOST_EXCHANGES):
            for system in ((), ("system",)):
                roles = (*system, *("user", "assistant") * earlier, "user")
                if not (literals := [text.strip() for text in self._literals(*roles)]):
                    continue
                date = _DATE.search(literals[0])
                text = _DATE.sub(date[0], prompt, count=1) if date else prompt
                opening, text = (each.strip().removeprefix(self._bos).strip() for each in (literals[0], text))
                contents, rest = [], text.removeprefix(opening)
                for literal in filter(None, literals[1:]):
                    content, found, rest = rest.partition(literal)
                    contents += [content.strip()] if found else []
                markup = self._markup_in("".join(literals)) - {"<think>", "</think>"}
                is_whole = text.startswith(opening) and len(contents) == len(roles) and not rest
                if markup and is_whole and not markup & self._markup_in("".join(contents)):
                    thought = [Turn("assistant", _THOUGHT)] if text.endswith(_THOUGHT.strip()) else []
                    return [*map(Turn, roles, contents), *thought]
        return []

    def _turns_in(self, prompt: str) -> list[Turn]:
        """By their headers, where it opens with one. A last answer is the start that the prompt gives it."""
        text = self._bare(prompt) + prompt[len(prompt.rstrip()) :]
        matches = list(self._header.finditer(text))
        if not matches or matches[0].start() or matches[0].lastgroup == "assistant":
            return []
        # A header of plain words, such as "User:", may as well open a transcript that the user asks about.
        if not matches[0][0].startswith(("<", "[")) and (
            matches[-1].lastgroup != "assistant" or text[matches[-1].end() :].strip()
        ):
            return []
        stops = [*(match.start() for match in matches[1:]), len(text)]
        contents = [text[match.end() : stop].lstrip() for match, stop in zip(matches, stops, strict=True)]
        turns = [
            Turn(str(match.lastgroup), self._without_end(content).rstrip().removesuffix(self._bos).rstrip())
            for match, content in zip(matches, contents, strict=True)
        ]
        if turns[-1].role == "assistant":
            turns[-1] = turns[-1]._replace(content=contents[-1])
        return turns if any(turn.role == "user" for turn in turns) else []

    def _answer(self, turn: Turn, begun: str) -> Turn:
        text, header = turn.content, self._header.match(turn.content.lstrip())
        if header and header.lastgroup == "assistant" and header[0].startswith(("<", "[")):
            text = text.lstrip()[header.end() :].lstrip()
        text = self._without_end(text)
        if begun.strip() == _THOUGHT.strip() and ("</think>" not in text or "<think>" in text):
            begun = ""
        parts = ((begun, False), *(turn.parts or [(text, True)])) if begun else turn.parts
        return turn._replace(content=begun + text, parts=parts)

    def _without_end(self, text: str) -> str:
        while end := next(filter(text.rstrip().endswith, self._ends), None):
            if not text.rstrip().removesuffix(end).strip():
                break
            text = text.rstrip().removesuffix(end)
        return text


def _as_system(match: re.Match[str]) -> str:
    return "system" if match[0].islower() else "System"


def _loosely(header: str) -> str:
    return r"\s*".join(map(re.escape, header.split()))
