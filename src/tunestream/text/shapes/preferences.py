"""A prompt with a better and a worse answer. The prompt stands apart, inside both, or in both places."""

import re
from typing import Any

from tunestream.text.shapes.cells import common_length
from tunestream.text.shapes.items import Preference, Turn, Unusable, untrained
from tunestream.text.shapes.messages import messages_in, read_answer, read_turns

_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")
# Thai, Lao, Tibetan, Burmese, Khmer, Japanese and Chinese put no spaces between words.
_UNSPACED = "[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]"
_SENTENCES = re.compile(f"(?s:.*)(?:[。？！：]|{_UNSPACED}[.?!:])")
_LETTERS = re.compile(f"(?s:.*){_UNSPACED}")


def read_pair(prompt: list[Turn], chosen: Any, rejected: Any, noted: list[str]) -> Preference:
    if len(prompt) == 1 and (transcript := _read_transcript(prompt[0].content)):
        prompt = transcript[:-1] if transcript[-1].is_empty else transcript
    better, worse = _read_side(chosen, noted), _read_side(rejected, noted)
    asked = [index for index, turn in enumerate(better) if turn.role == "user"]
    if asked and worse and all(turn.role in ("assistant", "tool") for turn in worse):
        worse = better[: asked[-1] + 1] + worse  # Only the chosen side is a whole chat.
    if not prompt and len(better) == len(worse) == 1 and better != worse:
        return _split_at_common_prefix(better[0].content, worse[0].content)
    shared = 0
    while shared < min(len(better), len(worse)) - 1 and better[shared] == worse[shared]:
        shared += 1
    if any(turn.role == "user" for turn in better[:shared]):
        # The sides repeat the prompt. Only a system turn may be missing from them.
        system = [turn for turn in prompt[:1] if turn.role == "system" and better[0].role != "system"]
        continues = bool(prompt) and better[0].role == "assistant" and prompt[0].role != "assistant"
        prompt = prompt if continues else system
    elif "user" in (better[0].role, worse[0].role):
        raise Unusable("chosen and rejected answer different prompts")
    return Preference(untrained(prompt + better[:shared]), better[shared:], worse[shared:])


def _read_side(cell: Any, noted: list[str]) -> list[Turn]:
    if messages := messages_in(cell):
        return read_turns(messages, noted)
    return (isinstance(cell, str) and _read_transcript(cell)) or read_answer(cell, noted)


def _read_transcript(text: str) -> list[Turn]:
    """The turns of "Human: ...", "Assistant: ..." text, or none if it is other text."""
    if not text.lstrip().startswith("Human:") or "\n\nAssistant:" not in text:
        return []
    _, *parts = _SPEAKER.split(text)
    return [
        Turn("user", content) if speaker == "Human" else Turn("assistant", content, True)
        for speaker, content in zip(parts[::2], parts[1::2], strict=True)
    ]


def _split_at_common_prefix(chosen: str, rejected: str) -> Preference:
    """Two whole texts: the words that both start with are the prompt."""
    shared = chosen[: common_length(chosen, rejected)]
    cut = max(shared.rfind(" "), shared.rfind("\n"))
    start = cut + 1
    if unspaced := _SENTENCES.match(shared, start) or (_LETTERS.match(shared) if cut <= 0 else None):
        cut = start = unspaced.end()
    if cut <= 0 or shared[:cut].isspace():
        raise Unusable("it has no prompt, and chosen and rejected don't start alike")
    better, worse = ([Turn("assistant", text[start:], True)] for text in (chosen, rejected))
    return Preference([Turn("user", shared[:cut])], better, worse)
