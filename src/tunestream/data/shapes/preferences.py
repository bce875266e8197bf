"""A prompt with a better and a worse answer. The prompt stands apart, inside both, or in both places."""

import re
from typing import Any

from tunestream.data.shapes.cells import as_text, common_length
from tunestream.data.shapes.items import Turn, Unusable, untrained
from tunestream.data.shapes.messages import messages_in, read_turns

_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")


def read_answer(cell: Any) -> list[Turn]:
    match cell:
        case {"choices": [{"message": {"role": "assistant"} as message}, *_]}:  # A logged API response.
            return read_turns([message])
    if not isinstance(cell, str) and (messages := messages_in(cell)):
        return read_turns(messages)
    if isinstance(cell, dict) and cell.keys() == {"text", "answer_start"}:  # SQuAD and its relatives.
        cell = next(iter(cell["text"]), "") if isinstance(cell["text"], list) else cell["text"]
    return [Turn("assistant", as_text(cell), True)]


def read_pair(prompt: list[Turn], chosen: Any, rejected: Any) -> tuple[list[Turn], list[Turn], list[Turn]]:
    """The prompt, and the turns that follow it on either side."""
    better, worse = _read_side(chosen), _read_side(rejected)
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
    return untrained(prompt + better[:shared]), better[shared:], worse[shared:]


def _read_side(cell: Any) -> list[Turn]:
    if messages := messages_in(cell):
        return read_turns(messages)
    return (isinstance(cell, str) and read_transcript(cell)) or read_answer(cell)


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


def _split_at_common_prefix(chosen: str, rejected: str) -> tuple[list[Turn], list[Turn], list[Turn]]:
    """Two whole texts: the words that both start with are the prompt."""
    shared = chosen[: common_length(chosen, rejected)]
    cut = max(shared.rfind(" "), shared.rfind("\n"))
    if cut <= 0 or shared[:cut].isspace():
        raise Unusable("it has no prompt, and chosen and rejected don't start alike")
    better, worse = ([Turn("assistant", text[cut + 1 :], True)] for text in (chosen, rejected))
    return [Turn("user", shared[:cut])], better, worse
