"""Run `tunestream` as a user does: a new process, with an empty token cache."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODEL = "EleutherAI/pythia-14m"


def read_rows(file):
    return [json.loads(line) for line in Path(file).read_text().splitlines()]


def write_rows(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def command(*arguments):
    model = [] if "--model" in arguments else ["--model", MODEL]
    with tempfile.TemporaryDirectory() as cache:
        done = subprocess.run(
            [sys.executable, "-m", "tunestream", *map(str, arguments), *model],
            env=os.environ | {"TUNESTREAM_CACHE": cache},
            capture_output=True,
            text=True,
        )
    if done.returncode:
        raise RuntimeError(done.stderr)
    return done.stdout


def study(*arguments):
    """The result, and the seconds from the start of the process to its end."""
    import tunestream

    with tempfile.TemporaryDirectory() as out:
        began = time.monotonic()
        command("run", *arguments, "--out", out)
        seconds = time.monotonic() - began
        return tunestream.load(out), seconds
