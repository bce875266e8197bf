"""`export --format onnx`: in onnxruntime, on padded batches, against the library that loads best/."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
import transformers
from encoders import rows_for, run, save_embedder, save_encoder, study_of
from PIL import Image
from sentence_transformers import CrossEncoder, SentenceTransformer

from tunestream.export import onnx_format

TEXTS = ["ann saw the sky and the grass and the snow 1x2", "bob", "what colour is the rose?"]


def trained(folder, name, model=None, **keys):
    model = model or save_encoder(folder / "base", num_hidden_layers=1)
    return run(study_of(model, rows_for(name, 100), folder, budget="1x", **keys)).path


def exported(command, study, *flags):
    """The folder, and the rows of the printed table by their titles."""
    out, err = command("export", study, "--format", "onnx", *flags)
    rows = [re.split(r"\s{2,}", line) for line in err[err.rindex("held-out") :].splitlines()[1:]]
    assert out.strip() == str(study / "onnx") and not list((study / "onnx").rglob("*.safetensors"))
    return study / "onnx", {title: [float(cell.replace(",", "")) for cell in cells] for title, *cells in rows}


def by_its_card(folder, monkeypatch, **given):
    monkeypatch.chdir(folder)
    exec(re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.S)[1], given)
    return given


def assert_same_scores(table):
    assert table.pop("size, MB") and min(table.pop("latency, ms")) > 0 and table
    for *_, original, export in table.values():
        assert export == pytest.approx(original, rel=2e-3)


@pytest.mark.parametrize(
    ("name", "kind"), [("regress", "Sequence"), ("multilabel", "Sequence"), ("tag", "Token")]
)
def test_a_head_gives_the_logits_of_transformers(name, kind, tmp_path, command, monkeypatch):
    """So a number is in the label's units, and the tuned thresholds are inside."""

    study = trained(tmp_path, name)
    folder, table = exported(command, study)
    assert_same_scores(table)
    found = by_its_card(folder, monkeypatch, texts=TEXTS)
    model = getattr(transformers, f"AutoModelFor{kind}Classification").from_pretrained(study / "best")
    for text, logits in zip(TEXTS, found["logits"], strict=True):
        alone = model(**found["processor"](text, return_tensors="pt")).logits[0].detach()
        np.testing.assert_allclose(logits[: len(alone)], alone, rtol=1e-4, atol=1e-4)
    private = [str(tmp_path).encode(), b"site-packages"]
    assert [f.name for f in folder.iterdir() if any(word in f.read_bytes() for word in private)] == []


def test_an_embedder_pools_inside_the_graph_and_leaves_its_prompt_out(tmp_path, command):
    from onnxruntime import InferenceSession

    study = trained(tmp_path, "embed", save_embedder(tmp_path / "base"))
    folder, table = exported(command, study)
    assert_same_scores(table)
    assert "{'query': 'query: ', 'document': 'passage: '}" in (folder / "README.md").read_text()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer([f"query: {text}" for text in TEXTS], padding=True, return_tensors="np")
    [vectors] = InferenceSession(folder / "model.onnx").run(None, {**inputs, "prompt_length": np.array([3])})
    np.testing.assert_allclose(
        vectors, SentenceTransformer(str(study / "best")).encode_query(TEXTS), atol=1e-5
    )


def test_a_reranker_reads_pairs(tmp_path, command, monkeypatch):
    study, pairs = trained(tmp_path, "rerank", task="rerank"), list(zip(TEXTS, TEXTS[::-1], strict=True))
    folder, table = exported(command, study)
    assert_same_scores(table)
    theirs = CrossEncoder(str(study / "best")).predict(pairs, activation_fn=torch.nn.Identity())
    np.testing.assert_allclose(
        by_its_card(folder, monkeypatch, texts=pairs)["logits"][:, 0], theirs, atol=1e-4
    )


def test_an_image_classifier_in_8_bits_says_what_the_pipeline_says(tmp_path, command, monkeypatch):
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[32], depths=[1])
    transformers.ResNetModel(config).save_pretrained(base := tmp_path / "base")
    transformers.ConvNextImageProcessorPil(size={"shortest_edge": 32}).save_pretrained(base)
    images, rng = [], np.random.default_rng(0)
    for number in range(60):
        pixels = rng.integers(0, 100, (20, 20, 3)) + 150 * (np.arange(3) == number % 3)
        (place := tmp_path / "photos" / "rgb"[number % 3]).mkdir(parents=True, exist_ok=True)
        images.append(Image.fromarray(pixels.astype(np.uint8)))
        images[-1].save(place / f"{number}.png")
    study = run({"model": str(base), "data": str(place.parent), "budget": "1x", "out": tmp_path / "out"}).path
    folder, table = exported(command, study, "--quantize", "int8")
    said = by_its_card(folder, monkeypatch, images=images[:5])["logits"].argmax(1)
    names = json.loads((folder / "config.json").read_text())["id2label"]
    theirs = transformers.pipeline("image-classification", str(study / "best"))(images[:5])
    assert [names[str(n)] for n in said] == [each[0]["label"] for each in theirs] == list("rgbrg")
    assert (
        table["accuracy"][1:] == [1, 1] and b"DynamicQuantizeLinear" in (folder / "model.onnx").read_bytes()
    )


def test_what_does_not_fit_is_refused_before_any_work(classifier, weak, tmp_path, command, monkeypatch):
    monkeypatch.setattr(onnx_format.Onnx, "convert", None)
    study = shutil.copytree(classifier.path, tmp_path / "study")
    command("export", study, "--to", tmp_path / "copy")
    for arguments, words in [
        ([weak.path, "--format", "onnx"], "as onnx. Use --format gguf"),
        ([study, "--format", "gguf"], "as gguf. Use --format onnx"),
        ([study, "--quantize", "int8"], "Use --format onnx"),
        ([study, "--format", "onnx", "--quantize", "q4_0"], "give int8"),
        ([study, "--format", "onnx", "--to", tmp_path / "copy"], "holds other files"),
    ]:
        assert words in command("export", *arguments, status=2)[1]
