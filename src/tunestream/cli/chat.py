"""`tunestream chat`: the terminal's side of a session."""

import json
import logging
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any

from typer import Option

from tunestream import wording
from tunestream.cli.arguments import Folder, Json, Trust

logger = logging.getLogger("tunestream")


def chat(
    folder: Folder,
    system: Annotated[str | None, Option(help="The system prompt. Default: the study's.")] = None,
    history: Annotated[bool | None, Option(help="Whether earlier turns count.")] = None,
    as_json: Json = False,
    trust: Trust = False,
) -> None:
    """Talk to a study's model, or see a classifier's likeliest classes.

    Each line is a message, typed or from a pipe. With history, an empty line starts a new conversation.
    """
    from tunestream.inference.chat import open_session
    from tunestream.inference.stored_study import StoredStudy
    from tunestream.text.shapes.items import Unusable

    study, is_typed = StoredStudy(folder, trust_remote_code=trust), sys.stdin.isatty()
    session = open_session(study, system, history if is_typed else bool(history))
    for message in _typed(session.usage) if is_typed else _piped():
        if not message.strip():
            session.clear()
            continue
        reply: dict[str, Any] = {"answer": None}
        try:
            reply = session.reply(message, (lambda _: None) if as_json else _write)
        except Unusable as fault:
            logger.warning(f"The message is skipped: {fault}.")
        except KeyboardInterrupt:
            if not is_typed:
                raise
        if as_json:
            _write(json.dumps({"message": message} | reply))
        _write("\n\n" if is_typed else "\n")


def _typed(usage: str) -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401  It gives input() its editing keys and its history.
    logger.info(usage)
    while True:
        try:
            line = input("> ")
        except KeyboardInterrupt:  # One that was meant for an answer must not cost the conversation.
            logger.info("\nCtrl-D leaves.")
            continue
        except EOFError:
            print()
            return
        if line.strip() in ("/exit", "/quit", "/bye"):
            return
        yield line


def _piped() -> Iterator[str]:
    with suppress(AttributeError):
        sys.stdin.reconfigure(errors="replace")  # type: ignore[union-attr]
    return (line.removeprefix("\ufeff").rstrip("\r\n") for line in sys.stdin)


def _write(text: str) -> None:
    """A model's words must not steer the terminal."""
    if sys.stdout.isatty():
        text = re.sub(r"[^\n\t]+", lambda match: wording.printable(match[0]), text.replace("\r", ""))
    print(text, end="", flush=True)
