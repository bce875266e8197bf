"""Whole studies with no settings but model, data and budget, beside the best run in recipes.jsonl.

usage: whole_jobs.py DATA BUDGET[,BUDGET...] JOB ...

A classification job is set beside TF-IDF with logistic regression instead.
"""

import sys
import tempfile

from commands import read_rows
from jobs import study_of
from recipes import TABLE

import tunestream


def best_recorded(job):
    curves = [row["curve"] for row in read_rows(TABLE) if row["job"] == job]
    return min((loss for curve in curves for _, loss in curve if loss), default=None)


def tf_idf_accuracy(study):
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegressionCV
    from sklearn.pipeline import make_pipeline

    train, test = (
        [[row[key] for row in read_rows(study[role])] for key in ("text", "label")]
        for role in ("data", "test")
    )
    return (
        make_pipeline(TfidfVectorizer(sublinear_tf=True), LogisticRegressionCV(max_iter=1000))
        .fit(*train)
        .score(*test)
    )


def scores(job, study, result):
    best = result.best
    if study["task"] == "classify":
        return f"test accuracy {best.metrics['accuracy']:.3f}, TF-IDF {tf_idf_accuracy(study):.3f}"
    ours = f"default {result.default.validation:.4f}, best {best.validation:.4f}, test {best.test:.4f}"
    return f"{ours}, table {best_recorded(job)}"


def effort(result):
    winner = f"{result.best.epochs} epochs at {result.best.params['learning_rate']:g}"
    spent = f"{result.steps_spent / result.steps:.1f}x, {result.seconds:.0f} s"
    return f"{winner}; {len(result.trials)} trials, {spent}"


def main(data, budgets, *jobs):
    for job in jobs:
        for budget in budgets.split(","):
            with tempfile.TemporaryDirectory() as scratch:
                study = study_of(job, data, scratch)
                result = tunestream.run(study | {"budget": budget, "out": f"{scratch}/out"}, progress=False)
                print(f"{job} at {budget}: {scores(job, study, result)}; {effort(result)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
