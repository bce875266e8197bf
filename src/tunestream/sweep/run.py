"""One start of the command: its processes, its log, and what it has reported."""

import re
import signal
import time
from importlib.util import find_spec
from pathlib import Path

from tunestream.config.sweep import Sweep
from tunestream.credentials import Credentials
from tunestream.errors import TunestreamError
from tunestream.sweep.command import Invocation
from tunestream.sweep.events import Events
from tunestream.sweep.output import Output
from tunestream.sweep.process import ProcessTree
from tunestream.sweep.series import Candidates, Report, UnclearMetricError
from tunestream.wording import printable, short_path
from tunestream.workers.processes import describe_exit

LOG = "output.log"
_QUIET = 0.05
_SECONDS_BETWEEN_EVENT_READS = 0.25
_ERROR = re.compile(r"(?:\[\w+\]:\s*)?([\w.]*(?:Error|Exception|Interrupt)\b.*|.*\berror:.*)", re.IGNORECASE)
_LAUNCHER_ERRORS = ("ChildFailedError", "CalledProcessError", "error_file")
"""A launcher's own error follows that of the script, and says only that it failed."""


class CommandError(TunestreamError):
    def __init__(self, message: str, kind: str) -> None:
        super().__init__(message)
        self.kind = kind
        """Equal for failures that are alike."""


class Run:
    def __init__(
        self,
        invocation: Invocation,
        folder: Path,
        sweep: Sweep,
        events: Path | None,
        credentials: Credentials,
    ) -> None:
        """With `events`, the metric is read from that folder alone."""
        self._sweep, self._log, self._only_events = sweep, folder / LOG, events is not None
        self._invocation, self._credentials = invocation, credentials
        self._unlogged = ["", ""]
        """Each stream's unfinished line, which may end in half a token."""
        self._output = Output(sweep.metric, sweep.pattern, sweep.watched, credentials.hide)
        self._events = Events(events or folder, sweep.metric, sweep.watched)
        self._can_read_events, self._events_read_at = bool(find_spec("tensorboard")), time.monotonic()
        self._write(f"$ {invocation}\n")
        self.tree = ProcessTree(invocation, folder.parent)

    def candidates(self, name: str) -> Candidates:
        """From the output, or else from event files."""
        printed, logged = self._output.candidates[name], self._events.candidates[name]
        return logged if not printed.main or (self._only_events and name == self._sweep.metric) else printed

    @property
    def reports(self) -> list[Report]:
        return self.candidates(self._sweep.metric).reports

    @property
    def required(self) -> dict[str, float]:
        """The latest value of each name that is required, or an objective."""
        return {
            name: found[-1].value for name in self._sweep.watched if (found := self.candidates(name).reports)
        }

    @property
    def has_ended(self) -> bool:
        return self.tree.status is not None

    def end(self) -> None:
        self.tree.end()
        self._write(self._credentials.hide("\n".join(filter(None, self._unlogged))))
        if self._invocation.private:
            self._invocation.private.unlink(missing_ok=True)

    def _write(self, text: str) -> None:
        self._log.parent.mkdir(exist_ok=True)  # Some scripts begin by removing their output folder.
        with self._log.open("a", encoding="utf-8", errors="backslashreplace", newline="") as log:
            log.write(text)

    def read(self) -> bool:
        """Read new output, waiting a moment for it. Returns whether anything was printed."""
        pieces = list(self.tree.read(_QUIET))
        for stream, text in pieces:
            waiting = self._unlogged[stream] + text
            end = 1 + max(map(waiting.rfind, "\r\n"))
            self._unlogged[stream] = waiting[end:]
            self._write(self._credentials.hide(waiting[:end]))
            self._output.feed(stream, text)
        if self.has_ended:
            self._output.close()
        elif not pieces:
            self._output.read_bars()
        is_wanted = any(self.candidates(name) is found for name, found in self._events.candidates.items())
        is_due = time.monotonic() - self._events_read_at >= _SECONDS_BETWEEN_EVENT_READS
        if self._can_read_events and (self.has_ended or (is_wanted and is_due)):
            self._events.read()
            self._events_read_at = time.monotonic()
        if self.has_ended or not pieces:
            self._ask_if_unclear()
        return bool(pieces)

    def _ask_if_unclear(self) -> None:
        metric, is_whole = self._sweep.metric, self.tree.status == 0
        for name in self._output.candidates:
            option = "--direction" if name in self._sweep.direction else "--require"
            option, candidates = "--metric" if name == metric else option, self.candidates(name)
            is_given = self._sweep.pattern and name == metric  # Every match of a pattern counts.
            if not is_given and (question := candidates.question(option, has_ended=is_whole)):
                raise UnclearMetricError(question)
        printed, logged = self.reports, self._events.candidates[metric].reports
        is_alone = len(printed) == 1 < len(logged) and not any(map(printed[0].agrees, logged))
        if is_whole and is_alone and not self._sweep.pattern:
            raise UnclearMetricError(
                f"The command printed {metric} once, and wrote other values of it to event files.\n"
                "Choose those with --tensorboard '{trial.folder}', or the printed one with --pattern."
            )

    @property
    def example(self) -> str:
        """The first line that gave the metric."""
        return printable(main.line.strip()) if (main := self.candidates(self._sweep.metric).main) else ""

    def failure(self) -> CommandError:
        """The error for a command that exited with one. Warnings and the report quote its last line."""
        status, lines = self.tree.status or 0, self._output.last_lines
        how = describe_exit(128 - status if 128 < status < 128 + signal.NSIG else status)
        errors = [match[1] for line in lines if (match := _ERROR.fullmatch(line))]
        errors = [line for line in errors if not any(name in line for name in _LAUNCHER_ERRORS)]
        error = printable((errors or lines or [""])[-1].strip())
        headline = f"The command {how}{f': {error}' if errors or (error and status < 128) else '.'}"
        return CommandError(
            f"{self._tail()}\n{headline}", re.sub(r"\S*\d\S*", "#", f"{error}") + f" {status}"
        )

    @property
    def names(self) -> str:
        """A sentence that lists the names that the command did report."""
        seen = [printable(name) for name, _ in (self._output.seen + self._events.seen).most_common(30)]
        return f"It reported: {', '.join(seen) or 'no name with a number'}."

    def no_metric(self) -> str:
        """The message for a command that ended well, but without the metric."""
        install = " Event files need `pip install tensorboard`." * (not self._can_read_events)
        return (
            f"{self._tail()}\nThe command ended without reporting {self._sweep.metric}. {self.names} "
            f"Name it with --metric, or find it with --pattern or --tensorboard.{install}"
        )

    def _tail(self) -> str:
        lines = [f"    {printable(line.expandtabs())}" for line in list(self._output.last_lines)[-20:]]
        return "\n".join([f"The end of {short_path(self._log)}:", *(lines or ["    (no output)"])])
