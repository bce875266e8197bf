"""A whole study of each task: what it reports is what the saved model scores in its usual library."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from encoders import THINGS, printed, rows_for, run, save_embedder, save_encoder, study_of
from scipy.stats import spearmanr
from sentence_transformers.cross_encoder.evaluation import CrossEncoderRerankingEvaluator
from sentence_transformers.sentence_transformer import evaluation
from seqeval import metrics as seqeval
from sklearn import metrics
from sklearn.preprocessing import MultiLabelBinarizer
from tiny import write_jsonl

from tunestream.cli import main
from tunestream.store.result import description_of
from tunestream.tasks import task_named


def column(rows, key):
    return [row.get(key, []) for row in rows]


def regression(model, rows):
    said, true = column(model(column(rows, "text")), "score"), column(rows, "label")
    errors = {
        "rmse": metrics.root_mean_squared_error(true, said),
        "mae": metrics.mean_absolute_error(true, said),
    }
    return errors | {"r2": metrics.r2_score(true, said), "spearman": spearmanr(true, said).statistic}


def several_labels(model, rows):
    said = [[each["label"] for each in found if each["score"] > 0.5] for found in model(column(rows, "text"))]
    true, said = map(MultiLabelBinarizer(classes=THINGS).fit_transform, (column(rows, "labels"), said))
    found = {f"{kind}_f1": metrics.f1_score(true, said, average=kind) for kind in ("micro", "macro")}
    return found | {"accuracy": metrics.accuracy_score(true, said)}


def tagging(model, rows):
    said = []
    for words in column(rows, "tokens"):
        starts = np.cumsum([0, *(len(word) + 1 for word in words[:-1])])
        tokens = model(" ".join(words), aggregation_strategy="none", ignore_labels=[], stride=None)
        said.append([next(token["entity"] for token in tokens if token["start"] == at) for at in starts])
    true = column(rows, "ner_tags")
    return {name: getattr(seqeval, f"{name}_score")(true, said) for name in ("f1", "precision", "recall")}


def retrieval(model, rows):
    right = {row["query"]: {row["passage"]} for row in rows}
    texts = ({text: text for text in column(rows, key)} for key in ("query", "passage"))
    found = evaluation.InformationRetrievalEvaluator(*texts, right)(model)
    return {name: found[f"cosine_{name}@10"] for name in ("ndcg", "mrr", "recall")}


def similarity(model, rows):
    found = evaluation.EmbeddingSimilarityEvaluator(*(column(rows, key) for key in rows[0]))(model)
    return {"spearman": found["spearman_cosine"]}


def reranking(model, rows):
    lists = [{"query": r["query"], "positive": [r["passage"]], "negative": r["negatives"]} for r in rows]
    found = CrossEncoderRerankingEvaluator(lists)(model)
    return {name: found[f"{name}@10"] for name in ("ndcg", "mrr")}


def relevance(model, rows):
    scores, true = model.predict([(row["query"], row["passage"]) for row in rows]), column(rows, "label")
    lists = {}
    for row, score in zip(rows, scores, strict=True):
        lists.setdefault(row["query"], []).append((row["label"], score))
    mixed = [np.array(each).T[:, None] for each in lists.values() if len({label for label, _ in each}) > 1]
    ndcg = np.mean([metrics.ndcg_score(*each, k=10) for each in mixed])
    return {"auc": metrics.roc_auc_score(true, scores), "ndcg": ndcg}


IN_ITS_LIBRARY = {
    "regress": regression,
    "multilabel": several_labels,
    "tag": tagging,
    "embed": retrieval,
    "similarity": similarity,
    "rerank": reranking,
    "relevance": relevance,
}


def in_its_library(done, folder):
    code, names = task_named(done.name).loading_code(description_of(done.result), str(folder)), {}
    exec(code, names)
    return IN_ITS_LIBRARY[done.name](names["model"], done.test)


@pytest.fixture(scope="module", params=IN_ITS_LIBRARY)
def done(request, tmp_path_factory):
    name, folder = request.param, tmp_path_factory.mktemp(request.param)
    model = (save_embedder if name in ("embed", "similarity") else save_encoder)(folder / "base")
    test = rows_for(name, 48, seed=1)
    if name == "relevance":
        test = [row | {"query": f"{row['query']}z"} for row in test]
    keys = {"budget": "3x", "test": str(write_jsonl(folder / "test.jsonl", test)), "train": {"lora_rank": 4}}
    study = study_of(model, rows_for(name), folder, **keys)
    study |= {"task": "rerank"} if name in ("rerank", "relevance") else {}
    return SimpleNamespace(name=name, study=study, result=run(study), test=test)


def test_the_saved_model_gets_the_reported_scores_in_its_library(done):
    theirs = in_its_library(done, done.result.path / "best")
    assert {name: done.result.best.metrics[name] for name in theirs} == pytest.approx(theirs, rel=1e-3)
    assert done.result.task == task_named(done.name).family()


def test_it_learns_and_shows_its_worst_examples(done):
    sign = -1 if done.name == "regress" else 1
    assert sign * done.result.best.validation > sign * done.result.base.validation
    assert done.result.worst.examples and all(
        each["answer"] is not None for each in done.result.worst.examples
    )
    assert "The worst examples" in (done.result.path / "report.html").read_text()


def test_eval_and_export_give_the_same_model(done, tmp_path, capsys):
    [found] = printed(capsys, "eval", done.result.path, "--data", done.study["test"], "--json")
    assert found["metrics"] == pytest.approx(done.result.best.metrics, rel=1e-3)
    assert found["base"] == pytest.approx(done.result.base.metrics, rel=1e-3, abs=1e-6)
    trial = ["--trial", str(done.result.best.trial), "--to", str(tmp_path / "trial")]
    assert main(["export", str(done.result.path), *trial]) == 0
    weights = (folder / "model.safetensors" for folder in (tmp_path / "trial", done.result.path / "best"))
    assert len({file.read_bytes() for file in weights}) == 1


def test_the_paused_winner_equals_an_unbroken_run_and_can_be_trained_further(done, tmp_path, capsys):
    best = done.result.path / "best"
    assert main(["run", str(best / "study.yaml"), "--out", str(tmp_path / "again")]) == 0
    assert (tmp_path / "again/best/model.safetensors").read_bytes() == (
        best / "model.safetensors"
    ).read_bytes()
    further = run(
        done.study
        | {
            "model": str(shutil.copytree(best, tmp_path / "model")),
            "budget": "1x",
            "out": tmp_path / "further",
        }
    )
    assert further.base.metrics == pytest.approx(done.result.best.metrics, rel=1e-3)
    [found] = printed(capsys, "compare", done.result.path, further.path, "--json")
    assert found["gains"][further.metric]["value"] == pytest.approx(
        further.training_gain.value, rel=0.02, abs=1e-4
    )


def test_rows_without_labels_get_what_the_saved_model_gives_in_its_library(done):
    exec(
        task_named(done.name).loading_code(description_of(done.result), str(done.result.path / "best")),
        names := {},
    )
    model, targets = names["model"], ("label", "labels", "ner_tags", "score", "negatives")
    rows = [{key: cell for key, cell in row.items() if key not in targets} for row in done.test[:12]]
    found = done.result.predict([*rows, dict.fromkeys(rows[0], "")])
    assert "is empty" in found.pop()["error"]
    said, sides = column(found, "prediction"), [column(rows, key) for key in rows[0]]
    assert column(done.result.predict(done.test[:12]), "prediction") == said
    if done.name == "regress":
        assert said == pytest.approx(column(model(*sides), "score"), rel=1e-5)
    elif done.name == "multilabel":
        assert [*map(set, said)] == [{e["label"] for e in each if e["score"] > 0.5} for each in model(*sides)]
    elif done.name == "tag":
        long = " ".join(word for words in sides[0] for word in words) + " "
        for words, entities in zip(sides[0], said, strict=True):
            theirs = model(" ".join(words))
            assert [(e["start"], e["label"]) for e in entities] == [
                (e["start"], e["entity_group"]) for e in theirs
            ]
        [entities] = column(done.result.predict([long * 20]), "prediction")
        assert entities[0]["start"] < len(long) and entities[-1]["start"] > 19 * len(long)
    elif done.name in ("rerank", "relevance"):
        theirs = model.predict([*zip(*sides, strict=True)], activation_fn=lambda logits: logits)
        assert said == pytest.approx(theirs, abs=1e-4)
        listed, gap = done.result.predict([rows[0] | {"passage": p} for p in (sides[1][:2], ["", "a"])])
        assert gap["prediction"] is None and "is empty" in gap["error"]
        assert len(listed["prediction"]) == 2 and listed["prediction"][0] == pytest.approx(said[0], abs=1e-4)
    else:
        ways = (model.encode_query, model.encode_document) if done.name == "embed" else (model.encode,) * 2
        vectors = [way(side, normalize_embeddings=True) for way, side in zip(ways, sides, strict=True)]
        assert said == pytest.approx((vectors[0] * vectors[1]).sum(1), abs=1e-4)
        for key, side, theirs in zip(("query", "text"), sides, vectors, strict=True):
            ours = column(done.result.predict([{key: text} for text in side]), "prediction")
            assert np.array(ours) == pytest.approx(theirs, abs=1e-4)
