"""The command line. A command parses, calls and prints, and imports what it needs only when it runs."""

import atexit
import gc
import io
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

import tunestream
from tunestream.cli import cache, chat, models, studies, sweep
from tunestream.errors import InputError, TunestreamError
from tunestream.urls import redact_words


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except Exception as error:
            if hasattr(error, "format_message"):  # A usage error quotes its argument.
                vars(error)["message"] = redact_words(vars(error)["message"])
            raise


app = typer.Typer(
    cls=_Commands,
    name="tunestream",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(studies.run)
app.command(cls=sweep.Command)(sweep.sweep)
for _command in (
    *(studies.inspect, studies.init, studies.status, studies.report),
    *(models.predict, models.eval, models.compare, chat.chat, models.export, cache.cache, studies.schema),
):
    app.command()(_command)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"tunestream {tunestream.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Search hyperparameters and the data mixture together, and get the trained model back."""


class _ToStderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time: the live view swaps sys.stderr to keep lines above itself.
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        with suppress(OSError):  # A closed terminal is no reason to stop a study.
            print(prefix + record.getMessage(), file=sys.stderr)


@contextmanager
def _messages_on_stderr() -> Iterator[None]:
    logger, handler = logging.getLogger("tunestream"), _ToStderr()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def main(arguments: Sequence[str] | None = None) -> int:
    """Exit status: 0 done, 2 the input is at fault, 1 anything else, 130 interrupted."""
    if arguments is None:  # The process is ours.
        # Importing torch and transformers makes a million objects, none of them garbage.
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):  # Names from the data may not fit the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with _messages_on_stderr():
            app(arguments, prog_name="tunestream")
    except SystemExit as stop:
        return stop.code if isinstance(stop.code, int) else int(stop.code is not None)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except TunestreamError as error:
        with suppress(OSError):
            print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    return 0
