"""report.html in a real browser."""

import json
import math
import shutil

import pytest
from browser import Browser
from report_studies import MARKUP, learning_curve, scripted, tuned
from tiny import write_jsonl

import tunestream
from tunestream.cli import main
from tunestream.report.html import write_report


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on PATH")
    browser = Browser(program, tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()


def drawn(browser, file):
    """The marks in each plot, once the page has shown that it needs nothing else and has no error."""
    browser.open(file)
    marks = browser.evaluate(
        "Object.fromEntries([...document.querySelectorAll('.plot')]"
        ".map(plot => [plot.id, plot.querySelectorAll('.cartesianlayer .point').length]))"
    )
    assert browser.errors == [] and browser.requests == [file.as_uri()]
    return marks


def test_a_studys_report_shows_all_of_it(browser, study):
    marks = drawn(browser, study.path / "report.html")
    assert marks["budget"] == sum(segment.state != "paused" for segment in study.segments)
    assert "off the scale" not in browser.texts("#budget .legendtext")
    assert (
        browser.texts("#curves .shape-label-text")
        == browser.texts("#training-loss .shape-label-text")
        == ["kept"]
    )
    assert marks["curves"] == 1 + sum(
        1 + len(trial.curve) for trial in study.trials
    )  # All start at the base.
    assert marks["parameter-0"] == sum(trial.state != "paused" for trial in study.trials)
    assert len(study.trials) == len(browser.texts("#trials tbody tr"))
    assert (marks["mixture"], marks["sources"]) == (2 * 2, 2 * 3)
    assert marks.get("importance", 0) == len(study.importances) and marks["time"] >= 4
    assert any(study.importances_note in text for text in browser.texts(".note")) and study.importances_note
    assert browser.texts(".sentence") == [study.verdict]
    assert browser.texts(".answer") == [
        sample[model].strip().replace("\r\n", "\n").replace("\r", "\n").replace("\0", "")
        for sample in study.samples
        for model in ("base", "default", "best")
    ]


def test_rows_and_names_of_sources_stay_text(browser, study):
    browser.open(study.path / "report.html")
    assert any(MARKUP in text for text in browser.texts("#samples pre"))
    assert "<i>sums</i>" in browser.texts("#sources .ytick text")
    assert browser.texts("main img, main i, main a, #samples b") == []


def test_parameters_choices_and_errors_stay_text(browser, tmp_path):
    def objective(trial):
        if trial.number == 2:
            raise ValueError(f"{MARKUP} /* plotly */ \ud800")
        return trial.params[MARKUP] + len(trial.params["<b>"])

    space = {MARKUP: {"low": 0.0, "high": 1.0}, "<b>": ["<a href='a.html'>a</a>", "<!--<script>", MARKUP]}
    result = tuned(tmp_path / "<u>study", objective, space, steps=1, budget="12x")
    assert drawn(browser, result.path / "report.html")["parameter-0"] == 12
    assert browser.texts("h1") == ["<u>study"] and MARKUP in browser.texts("figcaption")
    assert {"<a href='a.html'>a</a>", "<!--<script>"} <= set(browser.texts(".xtick text"))
    browser.point_at("#budget .cartesianlayer .trace:last-child .point")
    assert MARKUP in browser.texts("#tip")[0]
    assert browser.texts("img, a, u") == [] and browser.errors == []


def test_the_table_sorts_by_number_and_a_dot_finds_its_row(browser, tmp_path):
    result = tuned(tmp_path, try_first={"lr": 0.09})
    browser.open(tmp_path / "report.html")

    def order():
        return [result.trials[int(number)] for number in browser.texts("#trials td:first-child")]

    assert order()[0].number == result.best.trial
    rates = sorted(trial.params["lr"] for trial in result.trials)
    for expected in (rates, rates[::-1]):
        browser.point_at("#trials th:nth-child(5) button", click=True)
        assert [trial.params["lr"] for trial in order()] == expected
    for _ in range(2):
        browser.point_at("#trials th:nth-child(4) button", click=True)
        assert order()[-1].state == "diverged"
    browser.point_at("#budget .cartesianlayer .trace:last-child .point", click=True)
    assert browser.texts(".found td:first-child") == [str(result.best.trial)] and browser.errors == []


def test_a_running_study_has_a_report_from_its_first_step(browser, tmp_path):
    def objective(trial):
        if trial.number in (0, 3) and trial.start == 0:
            main(["report", str(tmp_path / "study"), "--to", str(tmp_path / f"{trial.number}.html")])
        return learning_curve(trial)

    tuned(tmp_path / "study", objective)
    assert drawn(browser, tmp_path / "0.html") == {}
    assert browser.texts(".sentence") == ["The study is still running: no trial has finished."]
    assert drawn(browser, tmp_path / "3.html")["curves"] >= 3 and browser.texts(".status") == ["running"]


@pytest.mark.parametrize(
    "curves",
    [
        [{10: None}, {20: None}],
        [{100: 0.0}, {100: 0.0}],
        [{100: 1e308}, {100: -1e308}, {10: 3.0}],
        [{100: 1e-320}, {100: 1e300}, {100: 1e200}],
    ],
    ids=["all diverged", "all equal", "huge", "far apart"],
)
def test_odd_scores_still_draw(browser, tmp_path, curves):
    assert drawn(browser, write_report(scripted(curves, out=tmp_path)))["time"] > 0


def figures(path):
    return json.loads(path.read_text().partition('id="figures">')[2].partition("</script>")[0])


@pytest.mark.parametrize("direction", ["minimize", "maximize"])
def test_the_best_so_far_follows_finished_trials_and_an_outlier_flattens_nothing(tmp_path, direction):
    sign = 1 if direction == "minimize" else -1
    curves = [{100: 2.0}, {50: 1.0}, {100: 2.5}, {100: 1.5}, {100: 900.0}, {50: 2.2}, {100: 2.1}]
    curves = [{step: sign * value for step, value in curve.items()} for curve in curves]
    plot = figures(write_report(scripted(curves, out=tmp_path, direction=direction)))["budget"]
    traces = {trace["name"]: trace for trace in plot["data"]}
    assert traces["best so far"]["x"] == [1, 3.5, 6]
    assert traces["best so far"]["y"] == [sign * 2.0, sign * 1.5, sign * 1.5]
    assert max(map(abs, plot["layout"]["yaxis"]["range"])) < 3
    assert [trial for trial, *_ in traces["off the scale"]["customdata"]] == [4]
    assert "paused" not in traces


def test_choices_that_are_objects_and_parameters_that_may_not_apply_are_plotted(tmp_path):
    space = {
        "f": [math.sin, math.cos, None],
        "x": {"low": 0.0, "high": 3.0, "when": {"f": [math.sin, math.cos]}},
    }
    result = tuned(tmp_path, lambda t: t.params["f"](t.params["x"]) if t.params["f"] else 2, space, steps=1)
    plots = figures(write_report(result))
    counts = {sum(len(trace["x"]) for trace in plots[f"parameter-{i}"]["data"]) for i in (0, 1)}
    assert counts == {len(result.trials), sum("x" in trial.params for trial in result.trials)}


def test_the_command_writes_the_report_again_and_refuses_what_it_cannot(tmp_path, capsys):
    tuned(tmp_path / "study")
    (report := tmp_path / "study" / "report.html").unlink()
    assert main(["report", str(tmp_path / "study")]) == 0
    assert capsys.readouterr().out == f"{report}\n" and report.is_file()
    assert main(["report", str(tmp_path)]) == 2
    assert main(["report", str(tmp_path / "study"), "--to", str(tmp_path / "no" / "report.html")]) == 2
    assert main(["report", str(tmp_path / "study"), "--to", str(tmp_path / "study" / "study.db")]) == 2
    assert main(["status", str(tmp_path / "study")]) == 0


def test_a_parameters_plot_holds_the_scores_of_full_runs(browser, tmp_path):
    curves = [{10: 3.0, 100: 2.0}, {10: 2.9, 100: 1.9}, {10: 3.1}]
    result = scripted(curves, params=[{"lr": lr} for lr in (1e-3, 1e-2, 1e-4)], out=tmp_path / "study")
    drawn(browser, write_report(result))
    shown = browser.evaluate("document.getElementById('parameter-0').data.flatMap(trace => trace.y)")
    assert sorted(shown) == [1.9, 2.0]


def test_the_report_says_what_the_importances_rest_on_or_why_there_are_none(tmp_path):
    few = write_report(tuned(tmp_path / "few", budget="2x"))
    assert "importance" not in figures(few)
    assert "left them in doubt" in few.read_text() and "A new study of 30x" in few.read_text()
    enough = tuned(tmp_path / "enough", budget="30x", policy="random")
    finished, page = sum(trial.state == "finished" for trial in enough.trials), write_report(enough)
    assert "importance" in figures(page) and f"rest on {finished} full runs" in page.read_text()


def test_a_classifiers_report_has_its_confusion_its_classes_and_its_worst_errors(
    browser, model_folder, tmp_path
):
    rows = [
        {"text": f"{MARKUP} {i}", "label": ["<b>odd</b>", "even", "rare"][i * i % 7 % 3]} for i in range(90)
    ]
    study = {"model": str(model_folder), "data": str(write_jsonl(tmp_path / "rows.jsonl", rows))}
    result = tunestream.run(
        study | {"task": "classify", "budget": "1x", "out": tmp_path / "out"}, progress=False
    )
    drawn(browser, result.path / "report.html")
    assert "<b>odd</b>" in browser.texts("#confusion .ytick text") and "<b>odd</b>" in browser.texts(
        "#classes td"
    )
    assert len(browser.texts("#mistakes tbody tr")) == len(result.classes["mistakes"]) > 0
    assert "the majority class" in browser.texts(".card small") and browser.texts("main img, td b") == []
