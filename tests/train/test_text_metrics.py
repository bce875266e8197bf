"""The metrics of generated answers give what their libraries give."""

import math

import numpy as np
import pytest
import sacrebleu
from rouge_score.rouge_scorer import RougeScorer
from studies import inspected, small_study

import tunestream
from tunestream.config.scoring import Metric
from tunestream.report.bootstrap import paired_gain
from tunestream.search.ranking import Ranking
from tunestream.train.evaluation import judge_for
from tunestream.train.generation import Answer
from tunestream.train.scores import Scores

REFERENCES = ["The ferry leaves at six, from pier 2.", "It is blue.", "Café au lait costs £3.", "No."] * 3
ANSWERS = ["The ferry leaves at seven, from pier 2.", "It is blue.", "", "No"] * 3


def scored(metric, answers, references=REFERENCES):
    metric = Metric.parse(metric)
    rows = [judge_for(metric)(Answer("", r, a)) for a, r in zip(answers, references, strict=True)]
    return Scores(metric.label, {"a": np.array(rows, float)}, {"a": np.arange(len(rows))}, {})


@pytest.mark.parametrize("name", ["BLEU", "chrF"])
def test_bleu_and_chrf_are_sacrebleus_for_the_corpus_and_for_each_sentence(name):
    corpus, sentence = (getattr(sacrebleu, f"{level}_{name.lower()}") for level in ("corpus", "sentence"))
    scores = scored(name, ANSWERS)
    assert scores.value == pytest.approx(corpus(ANSWERS, [REFERENCES]).score) and 0 < scores.value < 100
    each = [sentence(a, [r]).score for a, r in zip(ANSWERS, REFERENCES, strict=True)]
    assert scores.by_example("a") == pytest.approx(each)
    gain = paired_gain([(scored(name, REFERENCES), scores)], Ranking("maximize"), 0)
    assert 0 < gain.low < gain.value == pytest.approx(100 - scores.value) and gain.value < gain.high


def test_rouge_l_is_rouge_scores_and_says_when_it_is_blind(caplog):
    each = [
        RougeScorer(["rougeL"]).score(r, a)["rougeL"].fmeasure
        for a, r in zip(ANSWERS, REFERENCES, strict=True)
    ]
    assert scored("ROUGE-L", ANSWERS).value == pytest.approx(np.mean(each)) and "chrf" not in caplog.text
    assert scored("rougeL", ["Привет"], ["Привет"]).value == 0 and "Use chrf" in caplog.text


def test_valid_json_is_strict_and_takes_a_pattern():
    answers = ['{"a": [1, null]}', " [] ", '{"a": NaN}', "{'a': 1}", "", '{"a": 1} and', "[" * 9999, "\ud800"]
    assert scored("valid_json", answers, answers).by_example("a").tolist() == [1, 1, 0, 0, 0, 0, 0, 0]
    fenced = {"name": "valid_json", "pattern": "(?s)```json(.*?)```"}
    assert scored(fenced, ["So:\n```json\n{}\n```", "{}"], ["", ""]).value == 0.5


def test_a_study_tunes_for_chrf(model_folder, tmp_path):
    study = small_study(model_folder, tmp_path, metric="chrF", budget="1x", train={"learning_rate": 0.01})
    result = tunestream.run(study, progress=False)
    assert (result.metric, result.direction) == ("chrf", "maximize")
    assert result.best.test > result.base.test and result.gain_over_base["low"] > 0


def test_bits_per_byte_is_the_loss_over_the_answers_bytes(model_folder, tokenizer, tmp_path, capsys):
    studies = [
        small_study(model_folder, tmp_path / m, metric=m, budget="1x") for m in ("loss", "bits_per_byte")
    ]
    loss, bits = (tunestream.run(study, progress=False).base.test for study in studies)
    answers = [[t for t in e["labels"] if t != -100] for e in inspected(studies[0], tmp_path, capsys, "test")]
    size = sum(len(tokenizer.decode(ids[:-1])) for ids in answers)
    assert bits == pytest.approx(loss * sum(map(len, answers)) / math.log(2) / size)
