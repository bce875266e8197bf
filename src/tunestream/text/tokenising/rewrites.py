"""Rewrites of a chat into simpler forms, for a template that would drop or refuse a part of it."""

from collections.abc import Sequence

from tunestream.data.scalars import as_json
from tunestream.text.shapes.items import Call, Tools, Turn


def with_tools_listed(turns: list[Turn], tools: Tools) -> list[Turn]:
    listed = "\n".join(["<tools>", *(as_json(tool["function"]) for tool in tools), "</tools>"])
    if turns[0].role == "system":
        return [turns[0]._replace(content=_joined(turns[0].content, listed)), *turns[1:]]
    return [Turn("system", listed), *turns]


def with_calls_written(turns: Sequence[Turn]) -> list[Turn]:
    return [
        turn._replace(content=_joined(turn.content, "\n".join(map(_written, turn.calls))), calls=())
        if turn.calls
        else turn
        for turn in turns
    ]


def _written(call: Call) -> str:
    return f'<tool_call>\n{{"name": {as_json(call.name)}, "arguments": {call.arguments}}}\n</tool_call>'


def with_results_from_user(turns: Sequence[Turn]) -> list[Turn]:
    results = [
        Turn("user", f"<tool_response>\n{turn.content}\n</tool_response>") if turn.role == "tool" else turn
        for turn in turns
    ]
    return _join_runs(results, ("user",))


def with_system_from_user(turns: Sequence[Turn]) -> list[Turn]:
    spoken = [turn._replace(role="user") if turn.role == "system" else turn for turn in turns]
    return _join_runs(spoken, ("user",))


def alternating(turns: Sequence[Turn]) -> list[Turn]:
    """At most one system turn, then the user and the assistant by turns."""
    turns = _join_runs(turns, ("system",))
    system = turns[:1] if turns[0].role == "system" else []
    rest = _join_runs(with_system_from_user(turns[len(system) :]), ("assistant",))
    return [*system, *([] if rest[0].role == "user" else [Turn("user", "")]), *rest]


def _join_runs(turns: Sequence[Turn], roles: tuple[str, ...]) -> list[Turn]:
    joined: list[Turn] = []
    for turn in turns:
        if not joined or turn.role != joined[-1].role or turn.role not in roles:
            joined.append(turn)
        elif turn.trained == joined[-1].trained:
            last = joined[-1]
            parts = tuple(part for each in (last, turn) for part in each.parts or [(each.content, True)])
            joined[-1] = last._replace(
                content=_joined(last.content, turn.content),
                calls=last.calls + turn.calls,
                parts=parts if last.parts or turn.parts else (),
            )
        else:  # Joined, an answer of weight 0 would be trained.
            joined += [Turn("user", ""), turn]
    return joined


def _joined(first: str, second: str) -> str:
    return f"{first}\n\n{second}" if first.strip() and second.strip() else first.strip() or second
