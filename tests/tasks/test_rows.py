"""How each task reads its rows, which task they get, and what is held out."""

import csv
import json
import re
import shutil
from pathlib import Path

import datasets
import numpy as np
import pytest
from encoders import loaded, printed, rows_for, run, save_embedder, save_encoder, study_of
from scipy.stats import spearmanr
from sentence_transformers import SentenceTransformer
from sklearn.metrics import r2_score, roc_auc_score
from tiny import write_jsonl
from transformers import AutoTokenizer

from tunestream import InputError
from tunestream.cli import main
from tunestream.config.load import load_study
from tunestream.tasks.choice import with_task
from tunestream.tasks.formulas import AreaUnderCurve, Explained, Spearman
from tunestream.tasks.retrieval.mining import Miner
from tunestream.train.microbatch import MicroBatching
from tunestream.train.outputs import Outputs
from tunestream.train.scores import HeldOut


@pytest.fixture(scope="module")
def models(tmp_path_factory, model_folder):
    new = tmp_path_factory.mktemp
    return {
        "decoder": model_folder,
        "encoder": save_encoder(new("encoder")),
        "embedder": save_embedder(new("embedder")),
        "reranker": save_encoder(new("reranker"), kind="AutoModelForSequenceClassification", num_labels=1),
    }


@pytest.fixture
def examples(models, capsys):
    def inspect(file, *flags, model="encoder"):
        return printed(capsys, "inspect", "--model", models[model], "--data", file, "--json", *flags)

    return inspect


def labelled(labels):
    return [{"text": f"ann saw {number}", "label": labels[number % len(labels)]} for number in range(40)]


@pytest.mark.parametrize(
    ("model", "rows", "named", "chosen"),
    [
        ("encoder", labelled(["yes", "no"]), None, "classify"),
        ("encoder", labelled([0, 1]), None, "classify"),
        ("encoder", labelled([["a"], ["b"]]), "classify", "classify"),
        ("encoder", labelled([1, 2, 3]), "regress", "regress"),
        ("encoder", rows_for("regress"), None, "regress"),
        ("encoder", rows_for("multilabel"), None, "multilabel"),
        ("encoder", labelled(["['late', 'dirty']", "['late']"]), "classify", "multilabel"),
        ("decoder", rows_for("multilabel"), "classify", "multilabel"),
        ("decoder", rows_for("tag"), None, "tag"),
        ("decoder", labelled(["yes", "no"]), None, "sft"),
        ("embedder", rows_for("embed"), None, "embed"),
        ("embedder", rows_for("similarity"), None, "similarity"),
        ("embedder", labelled(["yes", "no"]), None, "classify"),
        ("reranker", rows_for("embed"), None, "rerank"),
        ("reranker", rows_for("relevance"), None, "relevance"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_model_and_the_rows_choose_the_task(models, tmp_path, model, rows, named, chosen):
    study = study_of(models[model], rows, tmp_path, **{"task": named} if named else {})
    assert with_task(load_study(study)).task == chosen


@pytest.mark.parametrize(
    ("rows", "named", "said"),
    [
        (labelled([1, 2, 3]), None, "Choose with --task classify or --task regress"),
        (rows_for("embed"), None, "Choose with --task embed or --task rerank"),
        (rows_for("regress"), "classify", "labels are scores(.|\n)*fit --task regress"),
        (labelled(["yes", "no"]), "regress", "are not numbers(.|\n)*fit --task classify"),
        (labelled(["yes", "no"]), "tag", "mark no words(.|\n)*fit --task classify"),
        (labelled(["yes", "no"]), "sft", "is an encoder(.|\n)*fit --task classify"),
        (labelled([[0, 1], [0, 0]]), "multilabel", "may mark classes or number them"),
        (labelled([[0.5, 0, 1]]), "multilabel", "scores, not classes"),
        (rows_for("tag"), "classify", "fit --task tag"),
        (rows_for("embed"), "tag", "fit --task embed or --task rerank"),
        (
            [{"a": "x", "b": "y"}] * 9,
            None,
            "none of its tasks fits the columns(.|\n)*It can do --task classify",
        ),
        ([{"a": "x", "b": "y"}] * 9, "embed", '--text "{COLUMN}" --text-pair "{COLUMN}"'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_rows_that_do_not_fit_or_fit_several_tasks_are_refused(models, tmp_path, rows, named, said):
    with pytest.raises(InputError, match=said):
        run(study_of(models["encoder"], rows, tmp_path, **{"task": named} if named else {}))


@pytest.mark.parametrize(
    ("first", "second", "said"),
    [("embed", "relevance", "some passages are wrong"), ("multilabel", "regress", "scores, not classes")],
)
@pytest.mark.parametrize("key", ["data", "test"])
def test_every_source_must_fit_the_task(models, tmp_path, first, second, said, key):
    study = study_of(models["embedder"], rows_for(first, 40), tmp_path)
    more = str(write_jsonl(tmp_path / "more.jsonl", rows_for(second, 40, seed=1)))
    with pytest.raises(InputError, match=f"more.jsonl: .*{said}"):
        run(study | {key: [study["data"], more] if key == "data" else more})


def test_a_passage_may_lie_in_a_column_with_a_labels_name(examples, tmp_path):
    file = write_jsonl(tmp_path / "rows.jsonl", [{"query": "a", "target": "b"}] * 2)
    assert examples(file, "--text-pair", "{target}", model="embedder")[0]["passage"] == "b"


def test_a_metric_of_the_chosen_task_needs_no_task_and_another_is_refused(models, tmp_path):
    study = study_of(models["decoder"], rows_for("tag", 40), tmp_path, budget="1x")
    with pytest.raises(InputError, match='tag has no metric "rmse"'):
        run(study | {"metric": "rmse"})
    assert run(study | {"metric": "recall"}).task == "tag"
    assert run(study | {"metric": "recall", "budget": "2x"}).metric == "recall"


def test_the_manuals_rows_get_their_tasks(models, tmp_path):
    manual = (Path(__file__).parents[2] / "docs/formats.md").read_text().partition("### Several labels")[2]
    rows = map(json.loads, re.findall(r"```json\n(.*?)```", manual, re.DOTALL))
    chosen = [with_task(load_study(study_of(models["embedder"], [row], tmp_path))).task for row in rows]
    assert chosen == ["multilabel", "tag", "embed"]


def test_init_suggests_the_task(tmp_path, capsys):
    for name, task in {
        "tag": "tag",
        "embed": "embed",
        "regress": "regress",
        "multilabel": "classify",
    }.items():
        data = write_jsonl(tmp_path / f"{name}.jsonl", rows_for(name))
        assert main(["init", "--data", str(data), "--to", str(tmp_path / f"{name}.yaml")]) == 0
        assert f"\ntask: {task} " in capsys.readouterr().out


def test_init_keeps_a_variant_that_was_named(tmp_path, capsys):
    data = write_jsonl(tmp_path / "rows.jsonl", labelled(["a, b", "b"]))
    assert main(["init", "--data", str(data), "--task", "multilabel", "--to", str(tmp_path / "a.yaml")]) == 0
    assert load_study(tmp_path / "a.yaml").task == "multilabel"


# Tagging

WORDS, TEXT = ["ann", "eve", "saw", "#", "bob", "max"], "ann eve saw # bob max"
TAGS, SPANS = ["B-PER", "I-PER", "O", "O", "B-X", "B-X"], [(0, 7, "PER"), (14, 17, "X"), (18, 21, "X")]


def entities(example):
    return [(each["start"], each["end"], each["label"]) for each in example["entities"]]


@pytest.mark.parametrize(
    "row",
    [
        {"tokens": WORDS, "ner_tags": TAGS},
        {"words": WORDS, "labels": ["B-PER", "E-PER", "O", "O", "S-X", "S-X"]},
        {"tokens": WORDS, "tags": ["I-PER", "I-PER", "O", "O", "I-X", "B-X"]},
        {"tokens": str(WORDS), "ner_tags": str(TAGS)},
        {"tokens": str(np.array(WORDS)), "ner_tags": str(np.array(TAGS))},
        {"text": TEXT, "tags": " ".join(TAGS)},
        {"text": TEXT, "label": SPANS},
        {"text": TEXT, "annotations": {"entities": [(0, 8, "PER"), *SPANS[1:]]}},
        {"text": TEXT, "tokens": [{}], "spans": [{"start": a, "end": b, "label": c} for a, b, c in SPANS]},
    ],
)
def test_each_way_to_write_entities_gives_the_same(examples, tmp_path, row):
    first = examples(write_jsonl(tmp_path / "rows.jsonl", [row] * 2), "--task", "tag")[0]
    assert (first["text"], entities(first)) == (TEXT, SPANS)


@pytest.mark.parametrize(
    ("name", "between", "line_end", "opening", "gap"),
    [
        ("a.conll", "\t", "\n", "", "\t"),
        ("train.txt", " NN B-NP ", "\r\n", "\ufeff-DOCSTART- -X- -X- O\r\n\r\n", ""),
        ("a.tsv", "\t", "\n", "# sent_id = 1\n", "\n"),
    ],
)
def test_conll_files_as_they_are_saved(examples, tmp_path, name, between, line_end, opening, gap):
    sentence = "".join(word + between + tag + line_end for word, tag in zip(WORDS, TAGS, strict=True))
    (tmp_path / name).write_bytes((opening + (gap + line_end).join([sentence] * 3)).encode())
    assert [(each["text"], entities(each)) for each in examples(tmp_path / name)] == [(TEXT, SPANS)] * 3


@pytest.mark.parametrize("sentence", ["1\tann\tB-PER\n2\tsaw\tO\n\n", "B-PER\tann\nO\tsaw\n\n"])
def test_a_conll_file_with_other_columns_first_is_refused(models, tmp_path, sentence):
    (file := tmp_path / "a.conll").write_text(sentence * 20)
    with pytest.raises(InputError, match="numbers or tags in its first column"):
        run(study_of(models["encoder"], [], tmp_path, data=str(file)))


def test_numbered_tags_have_the_names_of_their_feature(examples, tmp_path):
    names = sorted(set(TAGS))
    rows = datasets.Dataset.from_list([{"tokens": WORDS, "ner_tags": list(map(names.index, TAGS))}] * 2)
    rows.cast_column("ner_tags", datasets.List(datasets.ClassLabel(names=names))).to_parquet(
        tmp_path / "a.parquet"
    )
    assert entities(examples(tmp_path / "a.parquet")[0]) == SPANS


@pytest.mark.parametrize(
    ("task", "row", "said"),
    [
        ("tag", {"tokens": WORDS, "ner_tags": TAGS[1:]}, "6 words and 5 tags"),
        ("tag", {"tokens": WORDS, "ner_tags": [1, 2, 0, 0, 3, 3]}, "tags are numbers"),
        ("tag", {"tokens": TEXT, "ner_tags": [(0, 7, "A"), (4, 11, "B")]}, "overlap at character 4"),
        ("tag", {"tokens": TEXT, "ner_tags": [(4, 99, "A")]}, "from 4 to 99"),
        ("tag", {"tokens": str(np.array(WORDS * 200)), "ner_tags": str(np.array(TAGS * 200))}, "cut short"),
        ("regress", {"text": "a", "label": "3,500"}, "decimal comma"),
        ("regress", {"text": "a", "label": "nan"}, "no number"),
        ("regress", {"label": 3}, "text is empty"),
        ("embed", {"query": "a", "passage": []}, "passage is empty"),
    ],
)
def test_a_bad_row_is_named_with_its_cause(models, tmp_path, task, row, said):
    study = study_of(models["encoder"], [*rows_for(task, 20), row], tmp_path, task=task)
    with pytest.raises(InputError, match=f"rows.jsonl:21: .*{said}"):
        run(study | {"data": {"path": study["data"], "strict": True}})


def test_a_tagger_whose_head_lacks_a_tag_says_so(tmp_path, caplog):
    tags = dict(enumerate(["O", "B-PER", "I-PER"]))
    model = save_encoder(tmp_path / "model", kind="AutoModelForTokenClassification", id2label=tags)
    task, _ = loaded(model, rows_for("tag", 20), tmp_path)
    assert task.base.new_head and 'lacks "B-THING", "I-THING"' in caplog.text


def test_windows_train_each_word_once_and_count_each_entity_once(models, tmp_path):
    words = [f"w{number}" for number in range(200)]
    rows = [
        {"tokens": words[: 200 - n], "ner_tags": (["B-A", "I-A", "O", "B-B"] * 50)[: 200 - n]} for n in (0, 1)
    ]
    whole, [text, _] = loaded(models["encoder"], rows, tmp_path, train={"max_length": 1000})
    task, windows = loaded(models["encoder"], rows, tmp_path, train={"max_length": 66})
    windows = [window for window in windows if window.group == text.group]
    assert len(windows) > 9 and max(map(len, windows)) <= 66
    assert task.targets(windows).tolist() == whole.targets([text]).tolist()
    found = [entity for window in windows for entity in task.as_json(None, window)["entities"]]
    assert found == whole.as_json(None, text)["entities"] and len(found) == 100


def test_a_decimal_comma_is_read_and_a_file_without_rows_is_named(examples, models, tmp_path):
    (file := tmp_path / "rows.csv").write_text("text;score\nann saw;3,25\nthe sky;-0,125\nthe sun;4\n")
    assert [each["reference"] for each in examples(file)] == ["3.25", "-0.125", "4"]
    file.write_text("text,score\n")
    with pytest.raises(InputError, match="rows is empty"):
        with_task(load_study({"model": str(models["encoder"]), "data": str(file)}))


# Several labels


@pytest.mark.parametrize("spell", [json.dumps, str, np.array, ", ".join, "|".join])
def test_lists_of_labels_in_a_table(examples, tmp_path, spell):
    rows = rows_for("multilabel", 30)
    with open(tmp_path / "rows.csv", "w", newline="") as file:
        csv.writer(file).writerows(
            [("text", "labels"), *((r["text"], spell(r.get("labels", []))) for r in rows)]
        )
    found = examples(tmp_path / "rows.csv", "--task", "multilabel")
    assert [each["reference"] for each in found] == [", ".join(sorted(r.get("labels", []))) for r in rows]


def test_thresholds_are_tuned_on_the_validation_set(models, tmp_path):
    task, found = loaded(models["encoder"], rows_for("multilabel", 60), tmp_path)
    outputs = Outputs(task.base, HeldOut({"": found}, {}), MicroBatching(512))
    outputs.passes["logits"] = 1.2 * task.targets(found) - 3
    assert not any(each["answer"] for each in task.predict(outputs))
    task.calibration = task.calibrate(outputs)
    assert all(each["answer"] == each["reference"] for each in task.predictions(outputs))


# Queries and passages


def test_no_query_and_no_passage_is_in_two_splits(examples, tmp_path):
    rows = [{"query": f"q{number // 2}", "passage": f"p{number // 6}x{number % 2}"} for number in range(600)]
    found = examples(write_jsonl(tmp_path / "rows.jsonl", rows), model="embedder")
    assert 50 < sum(each["split"] == "test" for each in found) < 70
    for key in ("query", "passage"):
        assert len({(each[key], each["split"]) for each in found}) == len({row[key] for row in rows})


def test_a_few_passages_with_many_queries_get_advice(models, tmp_path, caplog):
    rows = [{"query": f"q{number}", "passage": f"p{number % 20}"} for number in range(400)]
    loaded(models["embedder"], rows, tmp_path)
    assert "validation ranks only 2" in caplog.text


def test_new_queries_may_be_tested_on_the_passages_of_training(examples, tmp_path):
    rows = [{"query": f"q{number}", "passage": f"p{number % 20}"} for number in range(240)]
    data, test = (
        write_jsonl(tmp_path / f"{n}.jsonl", part) for n, part in enumerate((rows[:200], rows[190:]))
    )
    found = examples(data, "--test", test, "data.group=query", model="embedder")
    assert len({each["passage"] for each in found if each["split"] == "train"}) == 20
    assert sum(each["split"] != "test" for each in found) == 190


@pytest.mark.parametrize(
    "row",
    [
        {"query": "a", "passage": "b", "negatives": ["c", "d", "b"]},
        {"anchor": "a", "positive": "b", "negative_1": "c", "negative_2": "d"},
        {"query": "a", "pos": ["b"], "neg": '["c", "d"]'},
        {"query": "a", "pos": ["b"], "neg": "['c'\n 'd']"},
        {
            "query": "a",
            "positive_passages": [{"text": "b"}],
            "negative_passages": [{"text": "c"}, {"title": "d"}],
        },
    ],
)
def test_each_way_to_write_negatives_gives_the_same(examples, tmp_path, row):
    first = examples(write_jsonl(tmp_path / "rows.jsonl", [row] * 2), model="embedder")[0]
    assert (first["query"], first["passage"], first["negatives"]) == ("a", "b", ["c", "d"])


def test_a_decoder_without_a_padding_token_embeds(models, tmp_path):
    model = shutil.copytree(models["decoder"], tmp_path / "model")
    AutoTokenizer.from_pretrained(model, pad_token=None).save_pretrained(model)
    assert AutoTokenizer.from_pretrained(model).pad_token is None
    result = run(study_of(model, rows_for("embed", 40), tmp_path, task="embed", budget="1x"))
    assert len(SentenceTransformer(str(result.path / "best")).encode(["a", "the sky"])) == 2


def test_mining_finds_the_passage_with_the_querys_rare_word(models, tmp_path):
    passages = ["the sky is blue", "the sun is the the", "the rose and the snow", "the coal is black"]
    rows = [{"query": f"the snow {number}", "passage": passage} for number, passage in enumerate(passages)]
    task, found = loaded(models["embedder"], rows, tmp_path)
    miner = Miner(found, task._encoder)
    assert miner.negatives(found[0], 1) == [passages[2]] and passages[2] not in miner.negatives(found[2], 9)


def test_several_models_share_a_mixture_and_its_holdout(models, tmp_path):
    more = str(write_jsonl(tmp_path / "more.jsonl", rows_for("rerank", 60, seed=2)))
    study = study_of(models["embedder"], rows_for("embed", 60), tmp_path, budget="6x")
    result = run(study | {"model": [study["model"], str(models["encoder"])], "data": [study["data"], more]})
    assert result.task == "embed" and len({trial.params["model"] for trial in result.trials}) == 2
    assert result.best.params["mixture"].keys() == {"rows", "more"}


@pytest.mark.parametrize("seed", range(3))
def test_formulas_equal_their_libraries_also_with_ties(seed):
    said, true = np.random.default_rng(seed).integers(5, size=(2, 50)).astype(float)
    for kind, labels, theirs in (
        (Spearman, true, spearmanr(true, said).statistic),
        (Explained, true + 1e9, r2_score(true, said)),
        (AreaUnderCurve, true > 2, roc_auc_score(true > 2, said)),
    ):
        formula, counts = kind("maximize"), np.column_stack([said + 1e9, labels])
        assert formula.of_totals(formula.terms(counts).sum(0)) == pytest.approx(theirs)
