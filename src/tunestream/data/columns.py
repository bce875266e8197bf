"""The roles of columns, by their usual names. Within each list, the earlier name wins."""

import re
from collections.abc import Iterable
from functools import lru_cache

MESSAGES = ("messages", "conversations", "conversation", "chat", "dialogue", "dialog", "turns")
PROMPT = (
    *("instruction", "prompt", "question", "query", "problem", "input", "inputs", "input_text"),
    *("instructions", "prompts", "questions", "user_message", "user_input", "user_prompt", "request"),
    *("user", "human"),
)
COMPLETION = (
    *("completion", "response", "output", "solution", "answer", "outputs", "output_text", "reply"),
    *("assistant_message", "assistant_response", "assistant", "gpt", "bot", "target", "targets"),
    *("target_text", "canonical_solution", "completions", "responses", "answers", "code"),
)
SPEAKER = ("user",)
"""In a log this column names the speaker, and one of `SAID` holds the message."""
SAID = ("message", "text", "content", "utterance", "comment")
CONTEXT = ("input", "context", "passage")
QUESTION = ("question", "query")
"""Beside an instruction, these are what it is to be applied to."""
# These mean a prompt and its answer only side by side: alone, "source" tells where a row came from.
PAIRS = (
    *(("source", "target"), ("source_text", "target_text"), ("src", "tgt"), ("mr", "ref"), ("q", "a")),
    *(("article", "highlights"), ("context", "response")),
    *((text, "summary") for text in ("text", "article", "document", "dialogue")),
    *(("text", answer) for answer in ("completion", "response", "output", "answer", "target", "code")),
)
NAMELESS = ("column1", "column2")
"""The columns of a table with no header. With more than two, position doesn't tell their roles."""
CHOSEN: tuple[str, ...] = (
    *("chosen", "preferred_output", "chosen_response", "response_chosen", "chosen_answer"),
    *("preferred", "accepted", "response_j"),
)
REJECTED: tuple[str, ...] = (
    *("rejected", "non_preferred_output", "rejected_response", "response_rejected", "rejected_answer"),
    *("non_preferred", "dispreferred", "response_k"),
)
TEXT = ("text", "content", "document", "body", "sentence", "passage", "article", "story")
LABELLED_TEXT = (*TEXT, "utterance", "review", "message", "comment", "tweet", *PROMPT)
LABEL = ("label", "category", "class", "intent", "labels", "sentiment")
# For classify a label must be there, so vaguer names will do.
ANY_LABEL = ("label_text", "label_name", *LABEL, "target", "topic", "tag", *COMPLETION)
SYSTEM = ("system", "system_prompt", "system_message", "system_instruction")
TOOLS: tuple[str, ...] = ("tools", "functions")
HISTORY = ("history",)

ROLE = ("role", "from", "speaker", "author", "sender")
CONTENT = ("content", "value", "text", "message", "utterance", "parts")
TURN = ("turn", "turn_index", "turn_number", "turn_id", "message_index", "position", "order", "seq")
CONVERSATION = ("conversation", "conversation_id", "chat_id", "thread_id", "dialogue_id", "session_id")

_KNOWN = {
    *(*MESSAGES, *PROMPT, *COMPLETION, *CONTEXT, *CHOSEN, *REJECTED, *LABELLED_TEXT, *ANY_LABEL),
    *(*SYSTEM, *TOOLS, *HISTORY, *ROLE, *CONTENT, *CONVERSATION, "contents"),
    *(name for pair in PAIRS for name in pair),
}
"""By these a table's header is told from its values. More names would move the rows of stored studies."""

TOOLS += ("tool_config",)
CHOSEN += ("chosen_messages", "chosen_conversations")
REJECTED += ("rejected_messages", "rejected_conversations")
MATERIAL = (
    *(*TEXT, "paragraph", "review", "contexts", "documents", "passages", "background", "evidence"),
    *("schema", "table", "code", "premise"),
)
"""Beside a prompt and an answer, what the prompt is about."""
TEXT_PAIRS = (
    *(("text", "text_pair"), ("premise", "hypothesis"), ("claim", "evidence")),
    *((f"{name}{a}", f"{name}{b}") for name in ("sentence", "question", "text") for a, b in ("12", "ab")),
    *(
        (first, second)
        for first in ("question", "query", "prompt")
        for second in (*MATERIAL, "context", "answer", "response", "completion")
    ),
)
CHOICES = ("choices", "options", "answer_choices", "endings", "candidates")
CHOICE_PREFIXES = ("", "option", "choice", "answer", "op", "ending", "sol")
"""Of columns that hold one choice each, such as A, option_b or ending3."""
RIGHT_CHOICE = (
    *("answer_key", "correct_answer", "correct_option", "correct", "answer_index", "answer_idx"),
    *("gold", "cop", "label"),
)
RIGHT_ANSWER = ("correct_answer", "best_answer")
STEM = ("ctx", "goal", "question_stem", "stem", "sentence", "premise", "context", "text")
"""What choices are about, where no column is named as a prompt."""
WEIGHT = ("weight", "loss_weight", "sample_weight", "loss_scale")
RATING = (
    *("label", "kto_tag", "rating", "feedback", "thumbs_up", "thumbs", "liked", "desirable", "is_good"),
    *("is_correct", "correct", "train", "trainable", *WEIGHT),
)
"""These may say whether the answer is one to learn."""
SEGMENTS = ("segments",)
MEDIA = tuple(
    f"{medium}{ending}"
    for medium in ("image", "video", "audio")
    for ending in ("", "s", "_url", "_path", "_file")
)
_BOOKKEEPING = re.compile(
    r"(?i:(?:^|[\s_.-])(?:ids?|idx|index|[ug]uid|hash|url|timestamp|at|split))$"
    r"|(?i:^(?:date|version|model|temperature|max_tokens|tool_choice|parallel_tool_calls)$)"
    r"|(?i:^(?:schema_?version|(?:generation|inference|tool)_?config|safety_?settings|thought_?signature)$)"
    r"|[a-z](?:Id|ID|At)$|^(?:Unnamed: |__|\s*$)"
)


@lru_cache(maxsize=4096)
def plain_name(name: object) -> str:
    """ "System Prompt", "systemPrompt" and "SYSTEM_PROMPT" are one name."""
    return re.sub(r"[\s_\-\ufeff]", "", str(name)).casefold()


_KNOWN_PLAIN = frozenset(map(plain_name, _KNOWN))


def is_known_column(name: str) -> bool:
    return len(name) < 64 and plain_name(name) in _KNOWN_PLAIN


def is_bookkeeping(name: object) -> bool:
    """Whether it tells rows apart or says where they came from, and so holds nothing to learn."""
    return _BOOKKEEPING.search(str(name)) is not None


class ColumnNames:
    """A row's column names, to be looked up by their usual names."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = list(names)
        self._by_plain_name = {plain_name(name): name for name in reversed(self.names)}

    def find(self, usual: Iterable[str], but: Iterable[str | None] = ()) -> str | None:
        found = (self._by_plain_name.get(plain_name(name)) for name in usual)
        return next((name for name in found if name is not None and name not in but), None)

    def each(self, usual: Iterable[str]) -> list[str]:
        return list(dict.fromkeys(name for one in usual if (name := self.find([one])) is not None))

    def hold_one_message(self) -> bool:
        """Whether a row is a single message of some chat."""
        role = self.find(("role",)) or (self.find(CONVERSATION) and self.find(ROLE))
        return bool(role and self.find(CONTENT))


def turn_column(names: Iterable[str]) -> str | None:
    """The column that numbers a conversation's messages."""
    return ColumnNames(names).find(TURN)


def conversation_column(names: Iterable[str]) -> str | None:
    """The column that joins rows, where each row is one message."""
    columns = ColumnNames(names)
    return columns.find(CONVERSATION) if columns.hold_one_message() else None
