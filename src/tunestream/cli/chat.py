import json
import logging
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any

from typer import Option

from tunestream import wording
from tunestream.cli.eval import Folder, TrustRemoteCode

logger = logging.getLogger("tunestream")


def chat(
    folder: Folder,
    system: Annotated[str | None, Option(help="The system prompt. Default: the study's.")] = None,
    history: Annotated[
        bool | None,
        Option(
            help="Whether earlier turns count. Default: in a terminal, if the model has seen conversations."
        ),
    ] = None,
    as_json: Annotated[
        bool, Option("--json", help="Print a JSON object for each message, one a line.")
    ] = False,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Talk to a study's model, or see a classifier's likeliest classes.

    Each line is a message, typed or from a pipe. With history, an empty line starts a new conversation.
    """
    from tunestream.inference.stored_study import StoredStudy

    study, is_typed = StoredStudy(folder, trust_remote_code=trust_remote_code), sys.stdin.isatty()
    logger.info(f"Loading the model of {study.name}.")
    from tunestream.inference.chat import open_session
    from tunestream.text.shapes.items import Unusable

    session, notes = open_session(study, system, history if is_typed else bool(history))
    for note in [*notes, *[session.usage] * is_typed]:
        logger.info(wording.printable(note))
    for message in _typed() if is_typed else _piped():
        if not message.strip():
            session.clear()
            if is_typed and session.remembers:
                logger.info("A new conversation.")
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


def _typed() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401  It gives input() its editing keys and its history.
    with suppress(EOFError):
        while (line := _ask()).strip() not in ("/exit", "/quit", "/bye"):
            yield line
    print()


def _ask() -> str:
    """A Ctrl-C that was meant for an answer may come just after it, and must not cost the conversation."""
    while True:
        try:
            return input("> ")
        except KeyboardInterrupt:
            print()
            logger.info("Ctrl-D leaves.")


def _piped() -> Iterator[str]:
    with suppress(AttributeError):
        sys.stdin.reconfigure(errors="replace")  # type: ignore[union-attr]
    return (line.removeprefix("\ufeff").rstrip("\r\n") for line in sys.stdin)


def _write(text: str) -> None:
    """A model's words must not steer the terminal."""
    if sys.stdout.isatty():
        text = re.sub(r"[^\n\t]+", lambda match: wording.printable(match[0]), text.replace("\r", ""))
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
