"""The metrics of generated answers give what their libraries give."""

import math
import re
from pathlib import Path

import numpy as np
import pytest
import sacrebleu
from rouge_score.rouge_scorer import RougeScorer
from studies import inspected, small_study

import tunestream
from tunestream.config.scoring import Metric
from tunestream.errors import InputError
from tunestream.migrations.tasks import as_in_format_1
from tunestream.search.ranking import Ranking
from tunestream.tasks.sft import Supervised
from tunestream.text.examples import Example, Tokens
from tunestream.train.scores import HeldOut
from tunestream.verdict.bootstrap import paired_gain

REFERENCES = ["The ferry leaves at six, from pier 2.", "It is blue.", "Café au lait costs £3.", "No."] * 3
ANSWERS = ["The ferry leaves at seven, from pier 2.", "It is blue.", "", "No"] * 3


def scored(metric, answers, references=REFERENCES, prompts=None, task=Supervised):
    prompts = prompts or range(len(answers))
    examples = [
        Example("a", Tokens(np.array([0, prompt, references.index(reference)]), np.arange(3) == 2), prompt)
        for prompt, reference in zip(prompts, references, strict=True)
    ]
    said = [{"answer": answer, "reference": each} for answer, each in zip(answers, references, strict=True)]
    metric = Metric.parse(metric)
    formula = task.formula(metric)
    return HeldOut({"a": examples}, {}).scores(formula, {"a": formula.statistics(metric, examples, said)})


@pytest.mark.parametrize("name", ["BLEU", "chrF"])
def test_bleu_and_chrf_are_sacrebleus_for_the_corpus_and_for_each_sentence(name):
    corpus, sentence = (getattr(sacrebleu, f"{level}_{name.lower()}") for level in ("corpus", "sentence"))
    scores = scored(name, ANSWERS)
    assert scores.value == pytest.approx(corpus(ANSWERS, [REFERENCES]).score) and 0 < scores.value < 100
    each = [sentence(a, [r]).score for a, r in zip(ANSWERS, REFERENCES, strict=True)]
    assert scores.by_example() == pytest.approx(each)
    gain = paired_gain([(scored(name, REFERENCES), scores)], Ranking("maximize"), 0)
    assert 0 < gain.low < gain.value == pytest.approx(100 - scores.value) and gain.value < gain.high


def test_rouge_l_is_rouge_scores():
    each = [
        RougeScorer(["rougeL"]).score(r, a)["rougeL"].fmeasure
        for a, r in zip(ANSWERS, REFERENCES, strict=True)
    ]
    assert scored("ROUGE-L", ANSWERS).value == pytest.approx(np.mean(each))


@pytest.mark.parametrize(
    ("answer", "reference", "expected"),
    [
        ("Паром уходит в шесть.", "паром уходит в семь", 3 / 4),
        ("明天上午送到。", "明天下午送到", 5 / 6),
        ("किताब मेज़ पर है", "किताब घर पर है", 3 / 4),
        ("Grüße aus Köln", "Größe aus Köln", 2 / 3),
        ("I ❤️ it", "I like it", 4 / 5),
    ],
)
def test_rouge_l_sees_the_words_of_any_script(answer, reference, expected):
    assert scored("rouge_l", [answer], [reference]).value == pytest.approx(expected)


@pytest.mark.parametrize(
    ("answer", "reference", "tokenizer"),
    [
        ("您的iPhone 15明天上午送到。", "您的iPhone 15明天下午送到。", "zh"),
        ("コーヒーは明日の朝に届きます。", "コーヒーは今日の朝に届きます。", "char"),
        ("พัสดุจะถึงพรุ่งนี้เช้า", "พัสดุจะถึงวันนี้เช้า", "char"),
        ("Паром уходит в шесть часов утра.", "Паром уходит в шесть часов вечера.", "13a"),
    ],
)
def test_bleu_is_sacrebleus_with_the_tokenizer_of_the_script(answer, reference, tokenizer):
    expected = sacrebleu.corpus_bleu([answer], [[reference]], tokenize=tokenizer).score
    assert 30 < scored("bleu", [answer], [reference]).value == pytest.approx(expected)


def test_a_prompt_is_scored_once_against_all_of_its_references():
    first = ["It leaves at six today.", "The ferry goes at six.", "At six it leaves the pier."]
    said, second = [first[1], "It is a blue boat."], "It is a red boat."
    rows = [said[0], said[1], said[0], said[0]], [first[0], second, *first[1:]], [1, 2, 1, 1]
    streams = [[first[0], second], [first[1], None], [first[2], None]]
    assert scored("bleu", *rows).value == pytest.approx(sacrebleu.corpus_bleu(said, streams).score)
    assert scored("chrf", *rows).value == pytest.approx(sacrebleu.corpus_chrf(said, streams).score)
    assert scored("rouge_l", *rows).value == pytest.approx((1 + 4 / 5) / 2)
    exact = scored("exact_match", *rows)
    assert exact.value == 1 / 2 and exact.by_example() == [1, 0, 1, 1]
    assert scored("exact_match", ["a", "a", "b"], ["a", "a", "c"], [1, 1, 2]).value == 2 / 3


def test_format_1_keeps_its_own_meaning_of_each_score():
    before = as_in_format_1(Supervised)
    assert scored("exact_match", ["a", "a"], ["a", "b"], [1, 1], before).value == 1 / 2
    assert scored("rouge_l", ["да 7"], ["нет 7"], task=before).value == 1
    assert scored("bleu", ["明天上午送到"], ["明天上午送到"], task=before).value == 0


def test_the_manuals_pattern_takes_a_number_without_its_full_stop():
    manual = (Path(__file__).parents[2] / "docs" / "tasks.md").read_text(encoding="utf-8")
    metric = {"name": "exact_match", "pattern": re.search("  pattern: '(.*)'", manual)[1]}
    answers = ["#### 1200.", "#### -1,200.5, I think", "#### 7", "#### 1200.5"]
    references = ["So:\n#### 1200", "#### -1,200.5", "7", "#### 1200"]
    assert scored(metric, answers, references).by_example() == [1, 1, 1, 0]


def test_plain_text_has_no_answers_to_score(model_folder, tmp_path):
    (file := tmp_path / "notes.jsonl").write_text(
        "".join(f'{{"text": "Pier {n} is open."}}\n' for n in range(40))
    )
    with pytest.raises(InputError, match="notes is read as plain text"):
        tunestream.run(small_study(model_folder, tmp_path, data=str(file), metric="chrf"), progress=False)


def test_valid_json_is_strict_and_takes_a_pattern():
    answers = ['{"a": [1, null]}', " [] ", '{"a": NaN}', "{'a': 1}", "", '{"a": 1} and', "[" * 9999, "\ud800"]
    assert scored("valid_json", answers, answers).by_example() == [1, 1, 0, 0, 0, 0, 0, 0]
    fenced = {"name": "valid_json", "pattern": "(?s)```json(.*?)```"}
    assert scored(fenced, ["So:\n```json\n{}\n```", "{}"], ["", ""]).value == 0.5


@pytest.mark.parametrize(
    ("answer", "share"),
    [
        ('{"on": true, "to": {"tags": [1, 2], "city": "Oslo"}, "n": 2.0, "x": null}', 1),
        ('{"on": 1, "to": {"tags": [2, 1], "city": "Oslo"}, "n": "2", "no": null}', 2 / 5),
        ('{"on": true, "made": "up"}', 2 / 6),
        ('{"on": true', 0),
        ("[]", 0),
    ],
)
def test_json_fields_is_the_share_of_fields_that_are_right(answer, share):
    reference = '{"n": 2, "on": true, "no": null, "to": {"city": "Oslo", "tags": [1, 2]}}'
    assert scored("json_fields", [answer], [reference]).value == pytest.approx(share)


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
