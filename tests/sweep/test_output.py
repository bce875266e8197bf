import io
import math

import pytest
from tqdm import tqdm

from tunestream.sweep.events import Events
from tunestream.sweep.output import Output


def values_of(source, name):
    return [report.value for report in source.candidates[name].reports]


def reports(text, metric="val_loss", pattern=None):
    """The same, however the text is cut into reads."""
    whole, piecemeal = Output(metric, pattern), Output(metric, pattern)
    whole.feed(0, text)
    for character in text:
        piecemeal.feed(0, character)
    whole.close(), piecemeal.close()
    values = values_of(whole, metric)
    assert str(values) == str(values_of(piecemeal, metric))
    return values


@pytest.mark.parametrize(
    "line",
    [
        "val_loss: 0.25",
        "epoch=3, loss=9, val_loss=.25, acc=1",
        "val_loss = 2.5e-1.",
        '{"step": 3, "val_loss": 0.25}',
        "{'val_loss': '0.25', 'epoch': '1'}",
        "{'val_loss': np.float64(0.25)}",
        "val_loss: tensor(0.2500, device='cuda:0')",
        "INFO:root:\x1b[1mval_loss\x1b[0m: \x1b[32m0.25\x1b[0m",
        "best_val_loss: 7 ema/val_loss: 8 val_loss_std: 9 val_loss: 0.25",
        "best val_loss: 7, val_loss: 0.25",
        "step 10 | val_loss 0.25",
        "val_loss:0.25\r",
        "val_loss\t0.25",
        "|    val_loss    | 0.25     |",
        "│ val_loss │ 0.25 │",
        "val_loss: [0.25]",
        "val_loss: tensor([[ 0.25]])",
        "min val_loss: 7, val_loss: 0.25",
        "val_loss 0.25\nBEST  val_loss: 7",
        "val_loss: 0.25\nSaved val_loss=0.2.ckpt",
    ],
)
def test_a_report_is_found(line):
    assert reports(f"--val_loss_weight=3\nval_loss: unknown\n{line}\nval_loss: null") == [0.25]


def test_names_may_have_spaces_slashes_and_dots():
    assert reports("step 0: train loss 4.2, val loss 4.3\n", "val loss") == [4.3]
    assert reports("eval/loss: 1,234.5\n", "eval/loss") == [1234.5]
    assert reports('{"train": {"loss": 1}, "val": {"loss": -2}}\n', "val.loss") == [-2]
    assert reports("acc: 93.5%", "acc") == [93.5]


def test_a_decimal_comma_is_not_read_as_a_whole_number():
    assert reports("acc: 0,25\nacc: 93,5\nacc=7,loss=1\nacc: 8, 9\nacc=0.5,3\n", "acc") == [7, 8, 0.5]


def test_a_whole_number_needs_a_sign_that_it_is_a_value():
    assert reports("acc 85%\n| acc | 90 |\nthe acc 3 epochs ago\n", "acc") == [85, 90]


def test_a_summary_does_not_replace_the_reports_that_it_repeats():
    assert reports("val_loss 0.5\nval_loss 0.4\nFinal val_loss: 0.4\n") == [0.5, 0.4]


def test_each_epoch_of_keras_counts_though_its_value_is_equal():
    bar = "".join(f"\r{step}/3 ━━ 0s 5ms/step - loss: 0.{step}\b\b\b" for step in (1, 2))
    text = "".join(
        f"Epoch {epoch}/4\n{bar}\r3/3 ━━ 1s {pace}/step - loss: 0.3 - val_loss: {value}\n"
        for epoch, (pace, value) in enumerate([("2s", 0.5), ("9ms", 0.4), ("900us", 0.4), ("1s", 0.4)])
    )
    assert reports(text) == [0.5, 0.4, 0.4, 0.4]


def test_lightnings_bar_repeats_its_value_around_the_validation_bar():
    def epoch(before, after):
        validation = f"\n\rValidation 1/2\x1b[A\rEpoch 100% val_loss={before}\n\rValidation 2/2\x1b[A"
        return f"\rEpoch 0% val_loss={before}{validation}\rEpoch 100% val_loss={after}"

    assert reports(epoch("", 0.5) + epoch(0.5, 0.4) + epoch(0.4, 0.3) + "\n") == [0.5, 0.4, 0.3]


def test_a_pattern_finds_what_has_no_name():
    assert reports("error of 0.5 after 3\nerror of none\nerror of 0.4,", pattern=r"error of (\S+)") == [
        0.5,
        0.4,
    ]


def test_what_is_no_finite_number_is_reported_too():
    first, second = reports("val_loss: NaN\nval_loss=-inf\nval_loss: information\n")
    assert math.isnan(first) and second == -math.inf


def test_equal_reports_all_count_and_remarks_on_them_do_not():
    text = (
        "best val_loss: inf\n" + "epoch 1 val_loss: 0.5\nNew record! val_loss=0.5\nbest val_loss: 0.4\n" * 3
    )
    assert reports(text) == [0.5] * 3


def test_a_report_that_is_printed_and_logged_counts_once():
    output = Output("acc")
    for stream in (0, 1, 0, 1):
        output.feed(stream, "acc: 0.5\n")
    assert values_of(output, "acc") == [0.5, 0.5]


@pytest.mark.parametrize("also_printed", [False, True])
def test_a_progress_bar_reports_each_value_once(also_printed):
    values, screen = [0.91234, 0.52345, 0.33456], io.StringIO()
    with tqdm(total=9, file=screen, mininterval=0) as bar:
        for value in values:
            bar.set_postfix(val_loss=value)
            if also_printed:
                bar.write(f"val_loss: {value}", file=screen)
            for _ in range(3):
                bar.update()
    assert reports(screen.getvalue()) == (values if also_printed else [0.912, 0.523, 0.335])


def test_a_bar_is_read_before_it_is_drawn_again():
    output = Output("loss")
    output.feed(1, "\r 10% loss=0.5")
    output.read_bars()
    assert values_of(output, "loss") == [0.5]


def test_event_files_are_read_as_they_grow_and_earlier_ones_are_not(tmp_path):
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(tmp_path / "old") as writer:
        writer.add_scalar("val/loss", 9, 0)
    events = Events(tmp_path, "val/loss", ["ms"])
    with SummaryWriter(tmp_path / "new") as writer:
        writer.add_text("notes", "text")
        for step, value in enumerate([0.3, 0.2]):
            writer.add_scalar("ms", 5 + step, step)
            writer.add_scalar("val/loss", value, step, new_style=bool(step))
            writer.flush()
            events.read()
            latest = events.candidates["val/loss"].reports[step]
            assert (latest.value, latest.others["ms"]) == (value, 5 + step)
    assert (values_of(events, "val/loss"), values_of(events, "ms")) == ([0.3, 0.2], [5, 6])
