"""Which of the values in an output are the metric."""

import shlex
import sys
from pathlib import Path

import pytest

from tunestream.config.sweep import Sweep
from tunestream.credentials import hide
from tunestream.errors import InputError
from tunestream.sweep.direction import direction_of
from tunestream.sweep.output import Output

TRAIN, HELD_OUT = [0.91, 0.52, 0.13], [0.84, 0.65, 0.76]
X = ["--x", "{x}"]


def read(text, metric):
    """The reports, or the question that is asked."""
    output = Output(metric)
    output.feed(0, text)
    output.close()
    found = output.candidates[metric]
    return found.question("--metric", has_ended=True) or [report.value for report in found.reports]


def epochs(form):
    return "".join(
        form.format(n=n, t=t, v=v) + "\n" for n, t, v in zip((1, 2, 3), TRAIN, HELD_OUT, strict=True)
    )


@pytest.mark.parametrize(
    ("text", "choice"),
    [
        (epochs("epoch {n} train loss: {t} val loss: {v}"), "val loss"),
        (epochs("step {n}0 loss={t}\nepoch {n} | dev set | loss {v}"), "dev loss"),
        (epochs("Train: acc 0.5 loss {t} | Val: acc 0.5 loss {v}"), "Val loss"),
        (epochs("Training\nloss: {t}\nValidation:\nloss: {v}"), "Validation loss"),
        (epochs("{{'loss': {t}, 'epoch': {n}}}\n{{'eval_loss': {v}, 'epoch': {n}}}"), "eval_loss"),
        (epochs("loss: {t}\nValidation Loss: {v}"), "Validation Loss"),
        (epochs("\rTraining: 50% loss={t}\n\rValidating: 50% loss={v}"), "Validating loss"),
        (epochs("[{n}] training's loss: {t} valid_1's loss: {v}"), "valid_ loss"),
        (epochs("epoch {n}: loss={t} vloss={v}"), "vloss"),
        (epochs("epoch {n}: loss={t} val={v}"), "val"),
        (epochs("epoch {n}: loss={t} ValLoss={v}"), "ValLoss"),
        (epochs("books loss: {t}\nweb loss: {v}"), "web loss"),
        (epochs("top-1 loss: {t}\ntop-5 loss: {v}"), "top-5 loss"),
        ("epoch,split,loss\n" + epochs("{n},train,{t}\n{n},val,{v}"), "val loss"),
        ("epoch  train loss  val loss\n" + epochs("{n}  {t}  {v}"), "val loss"),
    ],
)
def test_several_series_are_listed_with_an_option_that_works(text, choice):
    assert f"--metric {shlex.quote(choice)}\n" in read(text, "loss")
    assert read(text, choice) == HELD_OUT


@pytest.mark.parametrize(
    "text",
    [
        epochs("loss: {t} (train)\nloss: {v} (val)"),
        epochs("| loss | {t} | {v} |"),
        epochs("loss: {t} ({v})"),
        epochs("epoch {n} loss: {t}") + "test loss: 0.44\n",
        "validation loss: 0.44\n" + epochs("step {n} loss: {t}"),
        "Namespace(loss=2.0)\nfinal loss 0.44\n",
    ],
)
def test_no_series_is_taken_by_chance(text):
    assert read(text, "loss").startswith("Several series fit loss")


def test_the_training_loss_must_be_asked_for_by_name():
    text = epochs("val acc: 0.5, train loss: {t}")
    assert "--metric 'train loss'" in read(text, "loss")
    assert (read(text, "train loss"), read(text, "val loss")) == (TRAIN, [])
    assert read("val acc: 0.5, test loss: 0.4", "val loss") == []


@pytest.mark.parametrize(
    "text",
    [
        "options: lr=0.1 val_loss=2.0\n" + epochs("epoch {n} val_loss {v}"),
        epochs("epoch {n} val_loss: {v}\nSaved a model with val_loss={v}1"),
        "Mon Dec 31 (2s) val_loss: 0.84\nMon Dec 31 (9ms) val_loss: 0.65\nTue Jan 1 (1s) val_loss: 0.76\n",
        "INFO val_loss: 0.84\n\r 50%|#| 1/2 [00:01<00:01, 1.0it/s]INFO val_loss: 0.65\nINFO val_loss: 0.76\n",
        "epoch loss val_loss\n" + epochs("{n} {t} {v}\nsaving the model"),
        "| epoch | val_loss | time |\n|---|---|---|\n" + epochs("| {n}/3 | {v} | 0:07 |"),
        "epoch\tloss\tval_loss\n" + epochs("{n}\t{t}\t{v}") + "class\tprecision\trecall\n1\t0.2\t0.3\n",
        "  epoch    cp    val_loss    dur\n      1     +        0.84    0.1\n"
        "      2     +        0.65    0.1\n      3              0.76    0.1\n",
    ],
)
def test_one_series_is_read_without_a_question(text):
    assert read(text, "val_loss") == pytest.approx(HELD_OUT, abs=0.002)


def test_a_closing_line_may_give_the_best_checkpoints_score():
    assert read(epochs("epoch {n} val_loss: {v}") + "Final val_loss: 0.65\n", "val_loss") == [*HELD_OUT, 0.65]


def test_a_running_mean_counts_and_not_the_batch_beside_it():
    assert read("[0/2] acc 90.0 ( 90.0)\n[1/2] acc 50.0 ( 70.0)\n", "acc") == [90, 70]
    assert read("acc: 50.5 (avg: 70.5)\n", "acc") == [70.5]


@pytest.mark.parametrize("workers", [1, 2])
def test_the_answer_to_the_question_goes_on_in_the_same_folder(script, sweep, capsys, workers):
    body = "for n in range(10): print(f'train loss: {1 - x + n}')\ntime.sleep(0.2)\nprint(f'val loss: {x}')"
    command, entries = [*script(body), *X], ["x=[0.25, 0.625]"]
    sweep(f"--steps 10 --workers {workers}", command, entries, status=2)
    assert "--metric 'val loss'" in capsys.readouterr().err
    assert sweep(["--metric", "val loss"], command, entries).best.value == 0.25


def test_one_early_line_is_not_the_score_of_many_steps(script, sweep, capsys):
    command = [*script("print('weights: loss=2')\nfor n in range(10): print('error:', n)"), *X]
    sweep("--steps 10", command, ["x=1"], status=2)
    assert "weights: loss=2" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "is_per_batch"),
    [
        ("epoch 1 batch {n} acc: 0.{n}", True),
        ("batch {n} val acc: 0.{n}", True),
        ("Test: [{n}0/50] acc 0.{n}", True),
        ("\rValidating: {n}0%|## | {n}/10 [00:01<00:01, acc=0.{n}]", True),
        ("batch {n}00 val acc: 0.{n}", False),
        ("Epoch [{n}/3] batch_size=8 acc: 0.{n}", False),
        ("batch {n} acc: 0.{n} (avg: 0.5{n})", False),
        ("batch {n} mean acc: 0.{n}", False),
    ],
)
def test_lines_that_count_batches_are_told_from_evaluations(line, is_per_batch):
    output = Output("acc")
    output.feed(0, epochs(line))
    assert output.candidates["acc"].main.is_per_batch == is_per_batch


@pytest.mark.parametrize(("counter", "steps"), [("batch", ""), ("part", "--steps 2")])
def test_the_last_batch_is_not_the_score(script, sweep, capsys, counter, steps):
    body = f"for n in range(8): print('{counter}', n % 4, 'loss:', [x, x, x, 1 - x][n % 4])"
    command, entries = [*script(body), *X], ["x=[0.25, 0.75]"]
    sweep(steps, command, entries, status=2)
    assert "--average N" in capsys.readouterr().err
    assert sweep("--average 4", command, entries).best.params == {"x": 0.25}


def test_a_required_name_that_fits_several_series_is_a_question(script, sweep, capsys):
    command = [*script("print('loss:', x)\nprint('gpu ms:', 30 / x)\nprint('cpu ms: 1.5')"), *X]
    sweep(["--require", "ms <= 20"], command, ["x=[1, 2]"], status=2)
    assert "--require 'gpu ms'" in capsys.readouterr().err
    assert sweep(["--require", "gpu ms <= 20"], command, ["x=[1, 2]"]).best.params == {"x": 2}


def test_one_tag_in_two_folders_of_events_is_a_question(script, sweep, capsys):
    script("""
    from tensorboard.summary import Writer
    for split, value in (("train", 1), ("validation", 2)):
        writer = Writer(f"{given['--out']}/{split}")
        writer.add_scalar("loss", value, 0)
        writer.close()
    """)
    command = [sys.executable, "train.py", *X, "--out", "{trial.folder}"]
    sweep("", command, ["x=1"], status=2)
    assert "--metric validation/loss" in capsys.readouterr().err
    assert sweep("--metric validation/loss", command, ["x=1"]).best.value == 2


def test_the_direction_follows_a_plain_name_and_is_otherwise_asked_for():
    def direction(metric, stored=None):
        return direction_of(Sweep(command=["a"], search={}, metric=metric), stored)

    assert {direction(name) for name in ("val_accuracy", "Acc@1", "eval/macro-F1", "valAcc")} == {"maximize"}
    assert {direction(name) for name in ("eval_loss", "val ppl", "top1_error", "RMSE")} == {"minimize"}
    for name in ("score", "neg_log_loss", "accuracy_drop", "reward_loss", "glossary"):
        with pytest.raises(InputError, match="--minimize or --maximize"):
            direction(name)
    assert direction("score", "minimize") == "minimize"


@pytest.mark.parametrize(("flag", "best"), [("", 2), ("--minimize", 1)])
def test_accuracy_is_minimised_only_on_request(script, sweep, flag, best):
    command = [*script("print('val_accuracy:', x)"), *X]
    assert sweep(f"--metric val_accuracy {flag}", command, ["x=[1, 2]"]).best.value == best
    assert Path("study/repeat.sh").read_text().endswith(f"--x {best}\n")


@pytest.mark.parametrize("form", ['{{"acc_token": {v}}}', "[epoch {n} acc_token={v}]", "acc_token: {v}%"])
def test_a_metric_of_tokens_is_no_credential(form):
    assert read(hide(epochs(form)), "acc_token") == HELD_OUT
