"""Each task's loss and gradient against its usual library's."""

from itertools import pairwise

import numpy as np
import pytest
import torch
import transformers
from encoders import loaded, rows_for, save_embedder, save_encoder
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.cross_encoder import losses as pair_losses
from sentence_transformers.sentence_transformer import losses
from training import shaken

from tunestream.tasks.tag import Tagging
from tunestream.train.loop import accumulate_gradient
from tunestream.train.microbatch import MicroBatching

FULL = {"train": {"method": "full"}}
WHOLE, IN_PARTS = MicroBatching(4096, held=4096), MicroBatching(40)


def ours(task, examples, folder, micro=IN_PARTS, **recipe):
    """The loss and the gradients. The model is saved as they were taken."""
    with shaken(task.base, head_init="probe", **recipe) as weights:
        loss = accumulate_gradient(task, weights, examples, micro)
        if folder:
            task.save(weights, folder)
        return loss.item(), {name: w.grad for name, w in weights.parameters.items() if w.grad is not None}


def assert_equal(found, loss, model, factor=1.0, but=()):
    (factor * loss).backward()
    assert found[0] == pytest.approx(factor * loss.item(), rel=1e-4)
    theirs = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    assert theirs.keys() == found[1].keys()
    largest = max(gradient.abs().max() for gradient in theirs.values())
    for name in (name for name in theirs if not name.startswith(but)):
        torch.testing.assert_close(found[1][name], theirs[name], rtol=1e-3, atol=1e-4 * largest)


def tokenised(folder, *texts):
    return transformers.AutoTokenizer.from_pretrained(folder)(*texts, padding=True, return_tensors="pt")


def test_regression_of_pairs_is_transformers_in_the_labels_own_units(tmp_path):
    rows = rows_for("similarity", 12)
    task, examples = loaded(save_encoder(tmp_path / "base"), rows, tmp_path, task="regress", **FULL)
    found = ours(task, examples, tmp_path / "saved")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "saved")
    first, second, scores = ([row[key] for row in rows] for key in rows[0])
    loss = model(**tokenised(tmp_path / "saved", first, second), labels=torch.tensor(scores)).loss
    assert_equal(found, loss, model, 1 / np.var(scores), but="classifier")


def test_several_labels_are_transformers(tmp_path):
    rows = rows_for("multilabel", 24)
    task, examples = loaded(save_encoder(tmp_path / "base"), rows, tmp_path, **FULL)
    found = ours(task, examples, tmp_path / "saved")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "saved")
    labels = [[float(name in row.get("labels", ())) for name in model.config.label2id] for row in rows]
    loss = model(
        **tokenised(tmp_path / "saved", [row["text"] for row in rows]), labels=torch.tensor(labels)
    ).loss
    assert_equal(found, loss, model, model.config.num_labels)


@pytest.mark.parametrize("architecture", ["bert", "distilbert", "modernbert", "gpt2"])
def test_tagging_is_transformers(tmp_path, monkeypatch, architecture):
    rows, settings = rows_for("tag", 12), {"pad_token_id": 0}
    monkeypatch.setattr(Tagging, "uses_dropout", lambda *_: False)
    base = save_encoder(tmp_path / "base", architecture, **settings)
    task, examples = loaded(base, rows, tmp_path, task="tag", **FULL)
    found = ours(task, examples, tmp_path / "saved")
    model = transformers.AutoModelForTokenClassification.from_pretrained(tmp_path / "saved")
    batch = tokenised(tmp_path / "saved", [" ".join(row["tokens"]) for row in rows])
    labels = [
        [
            -100 if word in (None, before) else model.config.label2id[row["ner_tags"][word]]
            for before, word in pairwise([None, *batch.word_ids(number)])
        ]
        for number, row in enumerate(rows)
    ]
    assert_equal(
        found,
        model(batch.input_ids, attention_mask=batch.attention_mask, labels=torch.tensor(labels)).loss,
        model,
    )


def distinct_passages(count):
    rows = rows_for("rerank", count)
    return [
        row | {"passage": f"{row['passage']} {n}", "negatives": [f"{n} is"]} for n, row in enumerate(rows)
    ]


@pytest.mark.parametrize(
    ("pooling", "similarity", "micro"),
    [("mean", "cosine", WHOLE), ("cls", "cosine", IN_PARTS), ("lasttoken", "dot", IN_PARTS)],
)
def test_embedding_is_sentence_transformers_with_the_models_own_prompts(tmp_path, pooling, similarity, micro):
    rows, base = (
        distinct_passages(10),
        save_embedder(tmp_path / "base", pooling, similarity_fn_name=similarity),
    )
    found = ours(*loaded(base, rows, tmp_path, **FULL), tmp_path / "saved", micro)
    model = SentenceTransformer(str(tmp_path / "saved")).eval()
    model[2].requires_grad_(False)
    columns = [[r["query"] for r in rows], [r["passage"] for r in rows], [r["negatives"][0] for r in rows]]
    prompts = "query: ", "passage: ", "passage: "
    features = [
        model.preprocess(texts, prompt=prompt) for texts, prompt in zip(columns, prompts, strict=True)
    ]
    criterion = losses.MultipleNegativesRankingLoss(model, 1 if similarity == "dot" else 20, model.similarity)
    assert_equal(found, criterion(features, None), model[0].auto_model)


def test_the_gradient_of_embeddings_is_the_same_however_a_batch_is_cut(tmp_path):
    task, examples = loaded(save_embedder(tmp_path / "base"), rows_for("rerank", 24), tmp_path)
    cuts = WHOLE, IN_PARTS, MicroBatching(40, held=4096), MicroBatching(1, checkpointing=True)
    (loss, whole), *others = (ours(task, examples, None, micro, mined_negatives=2) for micro in cuts)
    for other in others:
        assert other[0] == pytest.approx(loss, rel=1e-5)
        torch.testing.assert_close(other[1], whole, rtol=1e-3, atol=1e-5)
    # With dropout, the second pass must draw the masks of the first.
    kept, repeated = (
        (torch.manual_seed(0), ours(task, examples, None, micro, lora_dropout=0.5))[1]
        for micro in (cuts[2], IN_PARTS)
    )
    torch.testing.assert_close(kept[1], repeated[1], rtol=1e-3, atol=1e-5)


def test_no_right_passage_is_a_negative(tmp_path):
    """Not where queries share one, nor where a query has two, whether it is in the batch or mined."""
    rows = [{"query": query, "passage": passage} for query in ("sky", "sun") for passage in ("blue", "white")]
    task, examples = loaded(save_embedder(tmp_path / "base"), rows, tmp_path)
    assert ours(task, examples[::3], None, mined_negatives=3)[0] == 0


def test_scored_pairs_are_sentence_transformers_cosent(tmp_path):
    rows = rows_for("similarity", 12)
    found = ours(*loaded(save_embedder(tmp_path / "base"), rows, tmp_path, **FULL), tmp_path / "saved")
    model = SentenceTransformer(str(tmp_path / "saved")).eval()
    model[2].requires_grad_(False)
    *texts, scores = ([row[key] for row in rows] for key in rows[0])
    loss = losses.CoSENTLoss(model)(list(map(model.preprocess, texts)), torch.tensor(scores))
    assert_equal(found, loss, model[0].auto_model)


def reranker(folder):
    return save_encoder(folder, kind="AutoModelForSequenceClassification", num_labels=1)


def test_reranking_keeps_the_head_and_is_sentence_transformers_listnet(tmp_path):
    rows = rows_for("rerank", 8)
    task, examples = loaded(reranker(tmp_path / "base"), rows, tmp_path, **FULL)
    found, model = ours(task, examples, None), CrossEncoder(str(tmp_path / "base")).eval()
    lists = [[row["passage"], *row["negatives"]] for row in rows]
    certain = [torch.tensor([100.0, 0, 0])] * len(rows)
    loss = pair_losses.ListNetLoss(model)(([row["query"] for row in rows], lists), certain)
    assert_equal(found, loss, model.model)


def test_labelled_pairs_are_sentence_transformers_binary_cross_entropy(tmp_path):
    rows = rows_for("relevance", 24)
    found = ours(*loaded(reranker(tmp_path / "base"), rows, tmp_path, **FULL), None)
    model = CrossEncoder(str(tmp_path / "base")).eval()
    *texts, labels = ([row[key] for row in rows] for key in rows[0])
    assert_equal(found, pair_losses.BinaryCrossEntropyLoss(model)(texts, torch.tensor(labels)), model.model)
