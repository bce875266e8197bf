"""A prompt with a better and a worse answer. The prompt stands apart, inside both, or in both places."""

import re
from typing import Any

from tunestream.text import remarks
from tunestream.text.shapes.calls import PARTS_READ
from tunestream.text.shapes.cells import as_text, common_length, structure
from tunestream.text.shapes.items import Turn, Unusable, untrained
from tunestream.text.shapes.messages import messages_in, read_turns

_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")
# Thai, Lao, Tibetan, Burmese, Khmer, Japanese and Chinese put no spaces between words.
_UNSPACED = "[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]"
_SENTENCES = re.compile(f"(?s:.*)(?:[。？！：]|{_UNSPACED}[.?!:])")
_LETTERS = re.compile(f"(?s:.*){_UNSPACED}")


def read_answer(cell: Any, noted: list[str]) -> list[Turn]:
    match cell:
        case {"choices": [{"message": {"role": "assistant"} as message}, *_]}:  # A logged API response.
            return read_turns([message], noted)
        case {"candidates": [{"content": {"role": "model"} as message}, *_]} | {
            "output": {"message": {"role": "assistant"} as message}
        }:
            noted.append(PARTS_READ)
            return read_turns([message], noted)
    if not isinstance(cell, str) and (messages := messages_in(cell)):
        return read_turns(messages, noted)
    if isinstance(cell, dict) and cell.keys() == {"text", "answer_start"}:  # SQuAD and its relatives.
        cell = next(iter(cell["text"]), "") if isinstance(cell["text"], list) else cell["text"]
    elif (span := _first_span(cell)) is not None:
        noted.append(remarks.CHANGED + "an answer span is trained as its text")
        cell = span
    return [Turn("assistant", as_text(cell), True)]


def _first_span(cell: Any) -> Any:
    """Spans as SQuAD's own files list them, with further keys, or as text in a table's cell."""
    if isinstance(cell, str) and "answer_start" not in cell:
        return None
    match structure(cell):
        case {"text": text, "answer_start": _} | [{"text": text, "answer_start": _}, *_]:
            return next(iter(text), "") if isinstance(text, list) else text
    return None


def read_pair(
    prompt: list[Turn], chosen: Any, rejected: Any, noted: list[str]
) -> tuple[list[Turn], list[Turn], list[Turn]]:
    """The prompt, and the turns that follow it on either side."""
    better, worse = _read_side(chosen, noted), _read_side(rejected, noted)
    asked = [index for index, turn in enumerate(better) if turn.role == "user"]
    if asked and worse and all(turn.role in ("assistant", "tool") for turn in worse):
        noted.append(remarks.CHANGED + "a rejected answer beside a whole chat is read")
        worse = better[: asked[-1] + 1] + worse
    if not prompt and len(better) == len(worse) == 1 and better != worse:
        return _split_at_common_prefix(better[0].content, worse[0].content, noted)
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
    return untrained(prompt + better[:shared]), better[shared:], worse[shared:]


def _read_side(cell: Any, noted: list[str]) -> list[Turn]:
    if messages := messages_in(cell):
        return read_turns(messages, noted)
    return (isinstance(cell, str) and read_transcript(cell)) or read_answer(cell, noted)


def read_transcript(text: str) -> list[Turn]:
    """The turns of "Human: ...", "Assistant: ..." text, or none if it is other text."""
    if not text.lstrip().startswith("Human:") or "\n\nAssistant:" not in text:
        return []
    _, *parts = _SPEAKER.split(text)
    turns = [
        Turn("user", content) if speaker == "Human" else Turn("assistant", content, True)
        for speaker, content in zip(parts[::2], parts[1::2], strict=True)
    ]
    return turns


def _split_at_common_prefix(
    chosen: str, rejected: str, noted: list[str]
) -> tuple[list[Turn], list[Turn], list[Turn]]:
    """Two whole texts: the words that both start with are the prompt."""
    shared = chosen[: common_length(chosen, rejected)]
    cut = max(shared.rfind(" "), shared.rfind("\n"))
    start = cut + 1
    if unspaced := _SENTENCES.match(shared, start) or (_LETTERS.match(shared) if cut <= 0 else None):
        noted.append(remarks.CHANGED + "whole texts in a script without spaces are split after the prompt")
        cut = start = unspaced.end()
    if cut <= 0 or shared[:cut].isspace():
        raise Unusable("it has no prompt, and chosen and rejected don't start alike")
    better, worse = ([Turn("assistant", text[start:], True)] for text in (chosen, rejected))
    return [Turn("user", shared[:cut])], better, worse
