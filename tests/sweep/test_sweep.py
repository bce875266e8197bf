import json
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import yaml

import tunestream
from tunestream.cli import main
from tunestream.sweep.config_file import ConfigFile
from tunestream.wording import flat

WHOLE_RUNS = """
note(f"start {x}")
for epoch in range(1, 11):
    print(f"epoch {epoch} loss: {(x - 0.3) ** 2 + 1 / epoch}")
print(f"latency_ms={100 * (1 - x)}")
if "--out" in given:
    open(given["--out"] + "/model", "w").write(str(x))
"""
RESUMING = """
saved = given["--out"] + "/saved"
start = int(open(saved).read()) if os.path.exists(saved) else 0
for epoch in range(start + 1, int(given["--stop"]) + 1):
    note(f"{x} {epoch}")
    print(f"loss: {(x - 0.3) ** 2 + 1 / epoch}")
open(saved, "w").write(given["--stop"])
"""
X, OUT = ["--x", "{x}"], ["--out", "{trial.folder}"]


def notes():
    return Path("notes").read_text().splitlines()


def test_a_script_is_tuned_and_pays_for_each_start(script, sweep, capsys):
    result = sweep("--steps 10 --budget 6x", [*script(WHOLE_RUNS), *X, *OUT])
    x, printed = result.best.params["x"], capsys.readouterr().out
    assert abs(x - 0.3) < 0.1 and any(trial.step < 10 for trial in result.trials)
    assert result.trials[result.best.trial].curve == [(n, (x - 0.3) ** 2 + 1 / n) for n in range(1, 11)]

    starts = Counter(f"start {result.trials[s.trial].params['x']}" for s in result.segments if not s.start)
    assert starts == Counter(notes())
    assert result.steps_spent == sum(s.stop - s.start for s in result.segments) <= 60
    went_on = [(a, b) for a, b in zip(result.segments, result.segments[1:], strict=False) if b.start]
    assert went_on and all((a.trial, a.stop) == (b.trial, b.start) for a, b in went_on)

    folder = f"study/trials/{result.best.trial}"
    assert result.metric == "loss" and main(["chat", "study"]) == 2 and "/trials" in capsys.readouterr().err
    assert folder in printed and Path(folder, "model").read_text() == str(x)
    assert "epoch 10 loss" in Path(folder, "output.log").read_text() and Path("study/report.html").exists()
    repeated = subprocess.run(printed.splitlines()[-1], shell=True, capture_output=True, text=True)
    assert f"loss: {result.best.value}" in repeated.stdout
    assert Path(f"study/repeats/{result.best.trial}/model").exists()
    assert subprocess.check_output(["sh", "repeat.sh"], cwd="study", text=True) == repeated.stdout


def test_the_same_command_resumes_and_another_is_refused(script, sweep, capsys):
    command = [*script(WHOLE_RUNS), *X]
    sweep("--steps 10 --budget 1x", command)
    sweep("--steps 10 --budget 1x", command)
    assert len(notes()) == 1
    assert len(sweep("--steps 10 --budget 3x", command).trials) > 2
    sweep("--steps 10", [*command, "--y", "1"], status=2)
    assert "command changed" in capsys.readouterr().err
    sweep("--steps 10 --metric latency_ms", command, status=2)
    assert 'from "loss" to "latency_ms"' in capsys.readouterr().err


def test_a_trial_that_is_wanted_back_runs_from_its_start_in_an_empty_folder(script, sweep):
    command = [
        *script(
            "assert not os.path.exists(given['--out'] + '/a')\nos.mkdir(given['--out'] + '/a')" + WHOLE_RUNS
        ),
        *X,
        *OUT,
    ]
    result = sweep("--steps 10 --budget 9x", command, ["x={choices: [0.3, 0.5, 0.7]}"])
    assert [trial.state for trial in result.trials] == ["finished"] * 3
    assert len(notes()) > 3 and result.steps_spent == 30 + 2 * (len(notes()) - 3)


def test_a_script_that_resumes_trains_no_step_twice(script, sweep):
    result = sweep("--steps 10 --budget 4x", [*script(RESUMING), *X, *OUT, "--stop", "{trial.stop}"])
    assert len(set(notes())) == len(notes()) == result.steps_spent <= 40
    best = result.trials[result.best.trial]
    assert len(best.segments) > 1 and [step for step, _ in best.curve] == list(range(1, 11))


@pytest.mark.parametrize("fault", ["lost", "ahead"])
def test_a_folder_that_is_lost_or_ahead_of_the_study_is_trained_again(script, sweep, capsys, fault):
    command, entries = [*script(RESUMING), *X, *OUT, "--stop", "{trial.stop}"], ["x=[0.1, 0.2, 0.9]"]
    paused = [t for t in sweep("--steps 10 --budget 1.5x", command, entries).trials if t.state == "paused"]
    for trial in paused:
        folder = Path(trial.records["folder"])
        shutil.rmtree(folder) if fault == "lost" else (folder / "saved").write_text("10")
    result = sweep("--steps 10 --budget 9x", command, entries)
    assert paused and [t.value for t in result.trials] == [
        (t.params["x"] - 0.3) ** 2 + 0.1 for t in result.trials
    ]
    assert "more often" not in capsys.readouterr().err


def test_the_winner_keeps_to_a_requirement(script, sweep):
    result = sweep(["--steps=10", "--budget=5x", "--require", "latency_ms <= 50"], [*script(WHOLE_RUNS), *X])
    assert result.trials[result.best.trial].records["latency_ms"] <= 50 <= 100 * result.best.params["x"]
    assert result.require == {"latency_ms": ["<= 50"]}


def test_several_workers_and_a_maximum(script, sweep):
    result = sweep("--steps 10 --budget 4x --workers 2 --maximize", [*script(WHOLE_RUNS), *X])
    assert result.best.params["x"] > 0.7 and result.steps_spent <= 40
    assert len(notes()) == sum(not segment.start for segment in result.segments)


@pytest.mark.parametrize(
    ("steps", "warning"), [("", "--steps 10"), ("--steps 6", "10 times"), ("--steps 20", "10 t")]
)
def test_a_run_counts_with_its_last_report_whatever_steps_says(script, sweep, capsys, steps, warning):
    result = sweep(f"--budget 1x {steps}", [*script(WHOLE_RUNS), *X], ["x=0.3"])
    assert result.best.value == 0.1 and warning in capsys.readouterr().err


def test_a_weak_trial_is_ended_while_it_runs_though_python_buffers(script, sweep, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    body = "for epoch in range(10):\n print('loss:', x)\n time.sleep(600 * (x > 0 and epoch == 1))"
    result = sweep("--steps 10 --budget 1.5x", [*script(body), *X], ["x=[0, 1]"])
    assert sorted((t.params["x"], t.step) for t in result.trials) == [(0, 10), (1, 2)]


def test_start_up_is_not_taken_for_a_slow_first_step(script, sweep):
    """A time budget would find such a trial too slow to finish."""
    body = "time.sleep(0.2)\nprint('loss=1')\nif not os.path.exists('notes'):"
    body += "\n note(x)\n time.sleep(0.3)"
    first = sweep("--steps 10 --budget 1.2x", [*script(body + WHOLE_RUNS), *X]).segments[0]
    assert first.stop == 2 and first.seconds - first.loop_seconds >= 0.2


def test_the_score_may_be_a_mean_and_a_long_curve_is_thinned(script, sweep):
    command = [*script("for step in range(1, 1001): print('loss:', step)"), *X]
    result = sweep("--steps 1000 --average 3", command, ["x=0"])
    assert result.best.value == 999 and 100 <= len(result.trials[0].curve) < 105


def test_trials_fail_and_diverge_alone(script, sweep, capsys):
    body = "print('loss:', ['1', 'nan', '0', ''][int(x)])\nif x == 2: raise MemoryError('too large')"
    result = sweep("--budget 4x", [*script(body), *X], ["x={choices: [0, 1, 2, 3], prior: 0}"])
    trials = sorted(result.trials, key=lambda trial: trial.params["x"])
    assert [trial.state for trial in trials] == ["finished", "diverged", "failed", "failed"]
    assert trials[2].cause.endswith("exited with status 1: MemoryError: too large")
    assert "objective.py" not in trials[2].cause
    assert "MemoryError: too large" in capsys.readouterr().err


def test_an_outage_stops_the_study_and_its_check_leaves_the_trials_folder_alone(script, sweep, capsys):
    body = "if os.path.exists('notes'): sys.exit('no server')\nnote(x)\nprint('loss=1')\n"
    body += "os.mkdir(given['--out'] + '/model')"
    sweep("--budget 5x", [*script(body), *X, *OUT], status=1)
    assert "worked before" in capsys.readouterr().err and Path("study/trials/0/model").exists()
    assert "no server" not in Path("study/trials/0/output.log").read_text()


def test_each_trial_sees_its_share_of_the_gpus(script, sweep, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6")
    sweep(
        "--gpus-per-trial 2",
        [*script("note(os.environ['CUDA_VISIBLE_DEVICES'])\nprint('loss=1')"), *X],
        ["x=0"],
    )
    assert notes() == ["4,5"]


def test_a_broken_script_stops_the_study_and_once_mended_starts_afresh(script, sweep, capsys):
    sweep("--budget 50x", [*script("note(x)\nraise ValueError(f'no good: {x}')"), *X], status=1)
    assert "ValueError: no good" in capsys.readouterr().err and len(notes()) <= 8
    assert len(sweep("--budget 1x", [*script("print('loss=1')"), *X, *OUT]).trials) == 1
    assert [path.name for path in Path("study/trials").glob("[0-9]*")] == ["0"]


def test_a_metric_that_never_appears_names_those_that_did(script, sweep, capsys):
    sweep("", [*script("print('val_loss=1 acc: 2')\nprint('all done')"), *X], status=2)
    error = capsys.readouterr().err
    assert "all done" in error and "val_loss, acc" in error and "study/trials/0/output.log" in error


def test_event_files_in_the_trials_folder_are_found(script, sweep):
    script("""
    from tensorboard.summary import Writer
    writer = Writer(given["--out"] + "/events")
    for step in range(3):
        writer.add_scalar("loss", 3 - step, step)
    writer.close()
    """)
    result = sweep("--steps 3", [sys.executable, "train.py", *X, *OUT], ["x=1"])
    assert result.trials[0].curve == [(1, 3), (2, 2), (3, 1)]


def test_a_value_stays_one_argument_and_other_braces_stay(script, sweep, capsys):
    command = script("note(json.dumps([os.environ['RATE'], *sys.argv[1:]]))\nprint('loss=1')")
    words = [
        "{text}",
        "a.b={a.b}",
        '{"k": {a.b}}',
        "{other}",
        "{}",
        "${text}",
        "--on={on}",
        "--m",
        "{m}",
        "--",
    ]
    entries = ["text=['it is; $(x) {on}']", "a.b=1e-5", "on=true", "opt=adam"]
    entries += ["m={choices: [1], when: {kind: b}}", "kind={choices: [a, b], prior: a}"]
    sweep("--budget 1x", ["RATE={a.b} {opt}", *command, *words], entries)
    subprocess.run(capsys.readouterr().out.splitlines()[-1], shell=True, check=True)
    expected = ["1e-05 adam", "it is; $(x) {on}", "a.b=1e-05", '{"k": 1e-05}', "{other}", "{}", "${text}"]
    assert list(map(json.loads, notes())) == [[*expected, "--on=true", "--"]] * 2


@pytest.mark.parametrize("suffix", ["yaml", "json"])
def test_values_go_into_a_copy_of_the_configuration(script, sweep, capsys, suffix):
    values = {"optimizer": {"lr": 0.5, "eps": 1e-8}, "layers": [{"size": 1}], "output_dir": "mine"}
    values |= {"eval": "no", "save": "steps", "name": "run-{trial.seed}", "logs": "${output_dir}"}
    file = Path(f"recipe.{suffix}")
    file.write_text(text := json.dumps(values) if suffix == "json" else yaml.dump(values))
    entries = ["optimizer.lr=1e-5", "layers.0.size=[8]", "save=no", "optimizer.beta=0.9"]
    command = [
        *script("note(open(sys.argv[1].partition('=')[2]).read())\nprint('loss=1')"),
        f"--config={file}",
    ]
    sweep("", command, entries)
    assert (json.loads if suffix == "json" else yaml.safe_load)(Path("notes").read_text()) == values | {
        "optimizer": {"lr": 1e-5, "eps": 1e-8, "beta": 0.9},
        "layers": [{"size": 8}],
        "output_dir": str(Path("study/trials/0").absolute()),
        "save": "no",
        "name": "run-0",
    }
    assert file.read_text() == text and "no key optimizer.beta" in capsys.readouterr().err
    file.write_text(text.replace("mine", "yours"))
    sweep("", command, entries, status=2)


@pytest.mark.parametrize(
    ("settings", "changed"),
    [
        ({"rate": 5}, {"rate": 5, "base.opt.lr": 5, "same.opt.lr": 5, "merged.opt.lr": 5}),
        ({"base.opt.lr": 5}, {"base.opt.lr": 5, "same.opt.lr": 5, "merged.opt.lr": 5}),
        ({"same.opt.lr": 5, "merged.opt.lr": 6}, {"same.opt.lr": 5, "merged.opt.lr": 6}),
        ({"same.size": 5, "base.size": 6}, {"same.size": 5, "base.size": 6, "merged.size": 6}),
    ],
)
def test_aliases_follow_their_anchor_and_not_each_other(tmp_path, settings, changed):
    text = "rate: &r 0.1\nbase: &b {opt: {lr: *r}, size: 1}\nsame: *b\nmerged: {<<: *b, own: 1}\n"
    (tmp_path / "a.yaml").write_text(text)
    copy = ConfigFile(tmp_path / "a.yaml").copy(settings, {})
    assert flat(yaml.safe_load(copy)) == flat(yaml.safe_load(text)) | changed


def test_a_placeholder_in_yaml_needs_no_quotes(tmp_path):
    (tmp_path / "a.yaml").write_bytes(b"\xef\xbb\xbfrate: {lr} # mine\r\nopt:\r\n  lr:\r\n")
    copy = ConfigFile(tmp_path / "a.yaml").copy({}, {"lr": 1e-5})
    assert yaml.safe_load(copy) == {"rate": 1e-5, "opt": {"lr": None}}


def test_argparse_takes_a_switch_and_a_small_negative_number(script, sweep):
    command = script("""
    import argparse
    parser = argparse.ArgumentParser()
    parser.add_argument("--amp", action="store_true")
    parser.add_argument("--shift", type=float)
    given = parser.parse_args()
    print(f"loss: {given.amp + given.shift}")
    """)
    result = sweep("--policy grid", [*command, "{amp}", "--shift", "{y}"], ["amp=[--amp, '']", "y=-1e-5"])
    assert sorted(trial.value for trial in result.trials) == [-1e-5, 1 - 1e-5]


def test_a_sweep_file_runs_beside_itself(script, monkeypatch, tmp_path):
    script("print('it is', x + float(os.environ['Y']), 'in 3 ms')")
    Path("sweep.yaml").write_text(f"""
        command: [{sys.executable}, train.py, --x, {{x}}]
        env: {{Y: {{y}}}}
        search: {{x: [1, 2], y: 0}}
        metric: score
        pattern: 'is (?P<score>\\S+) in (?P<ms>\\d+)'
        require: ms < 4
        maximize: true
        out: study
    """)
    monkeypatch.chdir(tmp_path.parent)
    assert main(["sweep", f"{tmp_path.name}/sweep.yaml", "y=10"]) == 0
    assert tunestream.load(tmp_path / "study").best.value == 12


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("x=[1,2] --metric m", "No command"),
        ("--metric m -- true", "No parameter"),
        ("x=[1,2] -- true {x}", "No metric"),
        ("x=[1,2] --metric m python train.py", "Put -- before"),
        ("x=[1,2] --metric m python train.py --x {x}", "put -- before"),
        ("x=1 x=2 --metric m -- true {x}", "given twice"),
        ("x=[1,2] --metric m -- true {x:.2e}", "exactly {x}"),
        ("x=low:1 x=high:2 --metric m -- true {x}", "with the quotes"),
        ("x=1,2 --metric m -- true {x}", "x=[1,2]"),
        ("rate=[1,2] --metric m -- true {rat}", "no place for rate"),
        ("x=[1,2] --metric m -- no-such-program {x}", "no such program"),
        ("x=[1,2] --metric m -- train.py {x}", "start a script with python"),
        ("x=[1,2] --metric m -- true {x} {trial.foldr}", "trial.folder"),
        ("x=[1,2] --metric m -- true {x} {trial.stop}", "--steps"),
        ("x=[1,2] --metric m --require m=3 -- true {x}", "latency_ms <= 20"),
        ("x=[1,2] --metric m --pattern abc -- true {x}", "no group"),
        ("x=[1,2] --metric m --steps 0 -- true {x}", "steps"),
        ("x=[1,2] --metric m --config a.yaml -- true", "Cannot read"),
    ],
)
def test_bad_input_is_explained_and_leaves_nothing(script, capsys, line, message):
    script("")
    assert main(["sweep", *line.split()]) == 2
    assert message in capsys.readouterr().err and not Path("runs").exists()


def test_it_imports_no_torch(script):
    arguments = ["sweep", "x=1", "--metric", "loss", "--", *script("print('loss=1')"), *X]
    code = f"import sys, tunestream.cli as c; sys.exit(c.main({arguments}) or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert tunestream.load("runs/sweep-train").best.value == 1
