"""What the sentence, the summary, `status` and the plots say of `require`."""

import pytest

import tunestream
from tunestream.cli import main
from tunestream.report.html.page import describe
from tunestream.report.summary import print_summary
from tunestream.verdict.sentence import verdict_of


def tuned(out, default, require):
    """A wider model scores better, and is slower."""

    def objective(trial):
        trial.record(latency_ms=trial.params["width"])
        return 1 / trial.params["width"]

    space = {"width": {"choices": [10, 20, 40], "prior": default}}
    return tunestream.tune(objective, space, steps=1, budget="3x", out=out, require=require)


@pytest.mark.parametrize(
    ("default", "require", "outcome", "said"),
    [
        (
            40,
            {"latency_ms": "<= 5"},
            "none",
            "no finished trial keeps to latency_ms <= 5: the nearest, trial",
        ),
        (40, {"latency_ms": "<= 5"}, "none", "has latency_ms 10"),
        (40, {"memory": "< 5"}, "none", "has no memory"),
        (40, {"latency_ms": "<= 20"}, "untested", "the default breaks latency_ms <= 20, with latency_ms 40"),
    ],
)
def test_every_view_says_what_require_did(default, require, outcome, said, tmp_path, capsys):
    result = tuned(tmp_path, default, require)
    assert verdict_of(result)[0] == outcome and said in verdict_of(result)[1]
    assert said in describe(result)[0]["verdict"]
    for show in (lambda: print_summary(result), lambda: main(["status", str(tmp_path)])):
        capsys.readouterr()
        show()
        assert said in capsys.readouterr().out


def test_a_default_that_only_ineligible_trials_beat_is_not_called_unbeaten(tmp_path):
    result = tuned(tmp_path, 20, {"latency_ms": "<= 20"})
    assert verdict_of(result)[1].startswith("No trial keeping to latency_ms <= 20 beat the default")
    assert "breaks" not in repr(result)


def test_the_plot_has_every_finished_trial_and_a_line_at_each_bound(tmp_path):
    page, figures = describe(tuned(tmp_path, 40, {"latency_ms": [">= 15", "<= 30"]}))
    [(name, title)] = page["required"]
    points = {trace["name"]: (trace["x"], trace["y"]) for trace in figures[name]["data"]}
    assert title == "latency_ms >= 15 and <= 30"
    assert points == {"finished": ([10], [0.1]), "default": ([40], [0.025]), "best": ([20], [0.05])}
    assert [shape["x0"] for shape in figures[name]["layout"]["shapes"]] == [15, 30]
    assert [card["scores"][-1] for card in page["cards"]] == [("latency_ms", "40"), ("latency_ms", "20")]
    [line] = [trace for trace in figures["budget"]["data"] if trace["name"] == "best so far"]
    assert set(line["y"]) == {0.05}
