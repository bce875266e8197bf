import sys
import textwrap

import pytest

import tunestream
from tunestream.cli import main

HEAD = """\
import json, os, sys, time
given = dict(zip(sys.argv[1::2], sys.argv[2::2]))
x = float(given.get("--x", 0))
def note(text):
    with open("notes", "a") as file:
        file.write(f"{text}\\n")
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    """Writes train.py into the working folder, and gives the command that starts it."""
    monkeypatch.chdir(tmp_path)

    def write(body):
        (tmp_path / "train.py").write_text(HEAD + textwrap.dedent(body))
        return [sys.executable, "-S", "train.py"]

    return write


@pytest.fixture
def sweep(script):
    def run(options, command, entries=("x={low: 0.0, high: 1.0}",), status=0):
        options = options.split() if isinstance(options, str) else options
        arguments = ["sweep", *entries, "--metric", "loss", "--out", "study", *options, "--", *command]
        assert main(arguments) == status
        return None if status else tunestream.load("study")

    return run
