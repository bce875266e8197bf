import pytest

import tunestream
from tunestream.cli import main

TRAIN = """
print("size:", x) if given["--at"] == "start" else None
for epoch in range(1, 11):
    print("val_loss:", 1 - x + 1 / epoch + float(given["--y"]))
print("size:", x) if given["--at"] == "end" else None
"""
SEARCH = ["x={low: 0.0, high: 1.0}", "y={low: 0.0, high: 0.3}"]
BOTH = ["--direction", "val_loss=minimize", "--direction", "size=minimize"]


@pytest.mark.parametrize("at", ["start", "end"])
def test_a_sweep_of_two_objectives_ends_trials_early_and_prints_its_front(script, capsys, at):
    command = [*script(TRAIN), "--x", "{x}", "--y", "{y}", "--at", at]
    assert not run(*BOTH, "--steps=10", "--budget=8x", "--out=study", "--", *command)
    result = tunestream.load("study")
    assert len(result.front) >= 3 and any(trial.state == "paused" for trial in result.trials)
    for entry in result.front:
        x, y = entry.params["x"], entry.params["y"]
        assert entry.values == pytest.approx({"val_loss": 1.1 - x + y, "size": x})
    assert "on the front" in capsys.readouterr().out


@pytest.mark.parametrize(
    "flags", [["--direction=minimize"], [*BOTH, "--maximize"], [*BOTH, "--metric=other"]]
)
def test_a_direction_that_is_unclear_is_refused(script, capsys, flags):
    assert run(*flags, "--", *script(""), "{x}", "{y}") == 2 and "direction" in capsys.readouterr().err


def run(*arguments):
    try:
        return main(["sweep", *SEARCH, *arguments])
    except SystemExit as ended:
        return ended.code
