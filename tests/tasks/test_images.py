"""Image classification: its rows, its gradient against transformers and peft, and whole studies."""

import copy
import io
import json
import shutil
from collections import Counter
from types import SimpleNamespace

import datasets
import numpy as np
import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from PIL import Image
from sklearn.metrics import accuracy_score, f1_score
from training import Cycle, assert_same_gradients, gradients, gradients_of, shaken
from transformers import AutoConfig, AutoModelForImageClassification, pipeline

import tunestream
from tunestream.cli import main
from tunestream.config.hyperparameters import Hyperparameters
from tunestream.config.load import load_study
from tunestream.data.examples import RowExample
from tunestream.errors import InputError
from tunestream.store.result import description_of
from tunestream.tasks.classifier.image_rows import LabelledImages
from tunestream.tasks.images import ImageClassification
from tunestream.train.loop import Run, accumulate_gradient
from tunestream.train.microbatch import MicroBatching
from tunestream.train.weights import Weights

CLASSES = ["blue", "green", "red"]
SIZES = [(12, 12), (50, 40), (20, 70)]
SHAPES = {
    "resnet": {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]},
    "vit": {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    | {"image_size": 32, "patch_size": 8},
}
SHAPES["clip"] = {"vision_config": SHAPES["vit"]}


def save_model(folder, architecture, classes=1000):
    torch.manual_seed(0)
    config = AutoConfig.for_model(architecture, num_labels=classes, **SHAPES[architecture])
    model = AutoModelForImageClassification.from_config(config)
    model(torch.randn(4, 3, 32, 32) + 1)  # BatchNorm gets statistics of its own.
    model.save_pretrained(folder)
    transformers.ConvNextImageProcessorPil(size={"shortest_edge": 32}).save_pretrained(folder)
    return str(folder)


def pictures(count, seed=0, tint=40):
    """Noise with a little more of its class's colour, smaller and larger than the model's input."""
    rng = np.random.default_rng(seed)
    for number in range(count):
        pixels = rng.integers(0, 100, (*SIZES[number // 3 % 3], 3)) + rng.integers(0, 12, 3)
        pixels[..., 2 - number % 3] += tint
        yield Image.fromarray(pixels.astype(np.uint8)), CLASSES[number % 3]


def save_folder(folder, labelled):
    for number, (image, label) in enumerate(labelled):
        (folder / label).mkdir(parents=True, exist_ok=True)
        image.save(folder / label / f"{number}.png")
    return str(folder)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {name: save_model(tmp_path_factory.mktemp(name), name) for name in SHAPES}


@pytest.fixture
def command(capsys):
    def run(*arguments, status=0):
        capsys.readouterr()
        found, (out, err) = main(list(map(str, arguments))), capsys.readouterr()
        assert found == status, err
        return [json.loads(line) for line in out.splitlines()] if "--rows" in arguments else out, err

    return run


@pytest.fixture
def inspected(command, models):
    def run(data, *flags, model=models["resnet"], status=0):
        every = "--rows", "all", "--json"
        return command("inspect", "--model", model, "--data", data, *every, *flags, status=status)

    return run


def task_and_examples(model, method="lora"):
    study = load_study({"model": model, "data": "unused.zip", "device": "cpu", "train": {"method": method}})
    encoder = LabelledImages(ImageClassification.processor(study))
    made = [encoder.encode_row({"image": image, "label": label}) for image, label in pictures(9)]
    base = ImageClassification.load_model(study, {"labels": CLASSES, "classes": CLASSES}, "float32")
    return ImageClassification(base, encoder), [RowExample("", 0, e.cost, e.values, e.label) for e in made]


@pytest.mark.parametrize(
    ("architecture", "method", "variant"),
    [
        ("resnet", "lora", "plain"),
        ("resnet", "lora", "dora"),
        ("resnet", "full", ""),
        ("vit", "lora", "plain"),
        ("clip", "lora", "plain"),
    ],
)
def test_the_loss_and_gradient_are_those_of_transformers(models, architecture, method, variant, tmp_path):
    task, examples = task_and_examples(models[architecture], method)
    theirs = copy.deepcopy(task.base.model).requires_grad_(method == "full")
    inputs = task._encoder.tokenizer([image for image, _ in pictures(9)], return_tensors="pt")
    with shaken(task.base, lora_variant=variant or "plain") as weights:
        loss = accumulate_gradient(task, weights, examples, MicroBatching(16, checkpointing=True))
        ours = gradients(weights)
        task.save(weights, tmp_path)
    if method == "lora":
        options = next(iter(weights.adapters.values())).peft_options()
        theirs = get_peft_model(theirs, LoraConfig(target_modules=list(weights.adapters), **options))
        for name, weight in theirs.named_parameters():
            if (own := name.removeprefix("base_model.model.").replace(".default", "")) in weights.parameters:
                weight.requires_grad_().data = weights.parameters[own].detach().view(weight.shape)
            elif "magnitude" in name:
                weight.data = weights.parameters[own.removesuffix(".weight")].detach().view(weight.shape)
    output = theirs.eval()(**inputs, labels=torch.arange(9) % 3)
    output.loss.backward()
    expected = {
        (name if "lora" in name else name.removeprefix("base_model.model.")): grad.flatten()
        for name, grad in gradients_of(theirs).items()
    }
    assert loss.item() == pytest.approx(output.loss.item(), rel=1e-5)
    assert len(ours) > 8
    assert_same_gradients({name: grad.flatten() for name, grad in ours.items()}, expected)
    saved = AutoModelForImageClassification.from_pretrained(tmp_path)
    torch.testing.assert_close(saved(**inputs).logits, output.logits, rtol=1e-4, atol=1e-5)


def test_an_augmented_gradient_changes_with_the_update_and_not_with_the_cut(models):
    task, examples = task_and_examples(models["resnet"])

    def gradient(augmentation="crop_and_flip", update=0, tokens=64):
        with shaken(task.base, augmentation=augmentation) as weights:
            task.base.seed_dropout(update)
            accumulate_gradient(task, weights, examples, MicroBatching(tokens))
            return torch.cat([grad.flatten() for grad in gradients(weights).values()])

    torch.testing.assert_close(gradient(tokens=8), gradient())
    for other in (gradient("none"), gradient("crop"), gradient(update=1)):
        assert not other.allclose(gradient(), atol=1e-5)


@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_paused_trial_equals_an_unbroken_one_and_leaves_nothing_in_the_model(models, method):
    task, examples = task_and_examples(models["resnet"], method)
    before = copy.deepcopy(task.base.model.state_dict())

    def train(mark, state=None):
        recipe = Hyperparameters(batch_size=4, lora_rank=2, augmentation="crop_and_flip")
        with Weights(task.base, recipe, seed=0) as weights:
            run = Run(task, weights, Cycle(examples), MicroBatching(64), length=96, seed=0)
            if state:
                run.load_state_dict(state)
            list(run.updates_until(mark))
            return copy.deepcopy(run.state_dict())

    unbroken, paused = train(96), train(96, train(40))
    assert unbroken["updates"] == 6
    assert all(paused["weights"][name].equal(values) for name, values in unbroken["weights"].items())
    assert all(task.base.model.state_dict()[name].equal(values) for name, values in before.items())


@pytest.mark.parametrize("kind", ["ConvNext", "Bit", "ViT", "MobileViT", "EfficientNet"])
def test_the_model_sees_what_the_pipeline_would_give_it(kind, tmp_path):
    size = {"height": 32, "width": 32} if kind in ("ViT", "EfficientNet") else {"shortest_edge": 36}
    processor = getattr(transformers, f"{kind}ImageProcessorPil")(size=size, crop_size=32)
    encoder, turned = LabelledImages(processor), Image.Exif()
    turned[0x0112] = 6
    for number, (image, _) in enumerate(pictures(6)):
        mode, suffix = [("L", "jpg"), ("P", "gif"), ("RGBA", "png"), ("CMYK", "jpg")][number % 4]
        image.convert(mode).save(file := tmp_path / f"{number}.{suffix}", exif=turned)
        made = encoder.encode_row({"image": {"bytes": file.read_bytes(), "path": None}, "label": "a"})
        expected = processor(transformers.image_utils.load_image(str(file)))["pixel_values"][0]
        assert np.array_equal(encoder.pixel_values(RowExample("", 0, 1, made.values)), expected)


def test_a_folder_a_zip_parquet_and_a_repository_give_the_same_examples(inspected, tmp_path):
    folder = save_folder(tmp_path / "photos", pictures(30))
    rows = datasets.load_dataset("imagefolder", data_dir=folder, cache_dir=str(tmp_path / "cache"))["train"]
    table = rows.map(lambda row: {"image": row["image"].copy()}, keep_in_memory=True)
    table.to_parquet(parquet := tmp_path / "train.parquet")
    found = [inspected(data)[0] for data in (folder, shutil.make_archive(folder, "zip", folder), parquet)]
    found.append(inspected(tmp_path, "data.0.load.data_dir=photos")[0])  # As `datasets` reads a Hub id.
    assert found[0][0]["prompt"] == "blue/0.png"
    assert len({repr([(row["split"], row["reference"]) for row in rows]) for rows in found}) == 1


def test_copies_share_a_split_and_each_class_gives_its_share(inspected, tmp_path):
    folder = save_folder(tmp_path / "photos", pictures(60))
    for file in list((tmp_path / "photos").glob("*/*.png")):
        Image.open(file).save(file.with_suffix(".bmp"))
    rows, _ = inspected(folder)
    assert len({(row["prompt"][:-4], row["split"]) for row in rows}) == 60
    held = Counter((row["split"], row["reference"]) for row in rows if row["split"] != "train")
    assert held == {(split, label): 4 for split in ("validation", "test") for label in CLASSES}
    given = save_folder(tmp_path / "given", list(pictures(9))[::-1])
    rows, err = inspected(folder, "--test", given)
    assert len(rows) == 120 - 18 + 9 and "18 of the examples of photos have a picture that is also" in err


def test_large_files_do_not_shrink_the_holdout(inspected, tmp_path):
    folder = save_folder(tmp_path / "photos", pictures(60))
    for file in (tmp_path / "photos").glob("*/*.png"):
        file.write_bytes(file.read_bytes() + bytes(1 << 20))
    assert Counter(row["split"] for row in inspected(folder)[0]) == {"train": 48, "validation": 6, "test": 6}


def test_a_bad_image_is_named_with_the_fix_and_skipped(inspected, tmp_path):
    folder = save_folder(tmp_path / "photos", pictures(30))
    (tmp_path / "photos/red/page.jpg").write_text("<html>")
    (tmp_path / "photos/red/cut.png").write_bytes((tmp_path / "photos/red/5.png").read_bytes()[:300])
    Image.fromarray(np.full((8, 8), 9000, np.uint16)).save(tmp_path / "photos/red/deep.png")
    rows, err = inspected(folder)
    said = {name: next(line for line in err.splitlines() if name in line) for name in ("page", "cut", "deep")}
    assert len(rows) == 30 and "Save it with 8" in said["deep"]
    assert "Replace it, or remove it" in said["page"] and "truncated" in said["cut"]


def test_what_does_not_fit_is_refused_with_the_fix(inspected, models, model_folder, tmp_path):
    folder, paths = save_folder(tmp_path / "photos", pictures(12)), tmp_path / "paths.csv"
    paths.write_text("image,label\nphotos/blue/0.png,blue\n")
    assert "a folder of its own" in inspected(f"{folder}/red", status=2)[1]
    assert "holds no images" in inspected(paths, status=2)[1]
    assert "decides the size" in inspected(folder, "train.max_length=128", status=2)[1]
    for flags in ((), ("--task", "classify")):
        assert "takes an image model" in inspected(folder, *flags, model=model_folder, status=2)[1]
    with pytest.raises(InputError, match="no fixed size"):
        LabelledImages(transformers.BitImageProcessorPil(do_center_crop=False))


def study_of(model, data, out, **keys):
    study = {"model": model, "data": data, "budget": "3x", "device": "cpu", "out": str(out)}
    return tunestream.run(study | keys, progress=False)


@pytest.fixture(scope="module")
def done(models, tmp_path_factory):
    """Two sources and two base models. Some test images have the wrong label."""
    folder = tmp_path_factory.mktemp("study")
    data = [save_folder(folder / name, pictures(48, seed)) for seed, name in enumerate(("a", "b"))]
    test = [*pictures(24, seed=2), *((image, "red") for image, _ in pictures(2, seed=3, tint=60))]
    given = save_folder(folder / "given", test)
    result = study_of([models["resnet"], models["vit"]], data, folder / "out", test=given, budget="5x")
    return SimpleNamespace(result=result, best=result.path / "best", data=data, test=test, given=given)


def test_the_saved_model_gets_the_reported_scores_in_the_pipeline(done):
    card, names = (done.best / "README.md").read_text(), {}
    exec(ImageClassification.loading_code(description_of(done.result), str(done.best)), names)
    found, true = names["model"]([image for image, _ in done.test]), [label for _, label in done.test]
    said = [each[0]["label"] for each in found]
    shares = [e["score"] for each, own in zip(found, true, strict=True) for e in each if e["label"] == own]
    theirs = {"accuracy": accuracy_score(true, said), "macro_f1": f1_score(true, said, average="macro")}
    assert done.result.best.metrics == pytest.approx(theirs | {"loss": -np.log(shares).mean()}, rel=1e-3)
    assert theirs["accuracy"] > 0.7 > 0.4 > done.result.base.metrics["accuracy"]
    assert 'pipeline_tag: "image-classification"' in card and 'pipeline("image-classification"' in card


def test_a_folder_without_classes_gets_the_pipelines_predictions(done, tmp_path):
    for number, (image, _) in enumerate(done.test[:5]):
        image.save(tmp_path / f"{number}.png")
    (tmp_path / "5.png").write_text("no image")
    *found, bad = done.result.predict(tmp_path)
    exec(ImageClassification.loading_code(description_of(done.result), str(done.best)), names := {})
    for row, (top, *_) in zip(found, names["model"]([row["image"] for row in found]), strict=True):
        assert (row["prediction"], row["confidence"]) == (top["label"], pytest.approx(top["score"], rel=1e-3))
    assert len(found) == 5 and bad["prediction"] is None and "5.png" in bad["error"]


def test_the_search_covers_models_mixtures_and_augmentation(done):
    assert {"model", "mixture", "augmentation"} <= done.result.best.params.keys()
    assert len({trial.params["model"] for trial in done.result.trials}) == 2


def test_the_report_shows_the_images_that_were_got_wrong(done):
    page = (done.result.path / "report.html").read_text()
    assert "red/24.png" in page and '<img alt="" height="64" src="data:image/jpeg;base64,/9j/' in page


def test_eval_compare_export_and_a_replay_give_the_same_model(done, command, tmp_path):
    path, metrics = done.result.path, done.result.best.metrics
    found = json.loads(command("eval", path, "--data", done.given, "--json")[0])
    assert found["metrics"] == pytest.approx(metrics, rel=1e-3)
    command("export", path, "--trial", done.result.best.trial, "--to", tmp_path / "trial")
    command("export", path, "--to", tmp_path / "copy")
    command("run", done.best / "study.yaml", "--out", tmp_path / "again")
    folders = done.best, tmp_path / "trial", tmp_path / "copy", tmp_path / "again/best"
    assert len({(folder / "model.safetensors").read_bytes() for folder in folders}) == 1
    assert pipeline("image-classification", str(tmp_path / "copy"))(done.test[0][0])[0]["label"] in CLASSES
    further = study_of(str(done.best), done.data, tmp_path / "further", test=done.given, budget="1x")
    assert further.base.metrics == pytest.approx(metrics, rel=1e-3)
    found = json.loads(command("compare", path, further.path, "--json")[0])
    assert found["gains"]["loss"]["value"] == pytest.approx(further.training_gain.value, rel=0.02, abs=1e-4)


def test_numbered_classes_get_a_head_of_their_own_which_starts_from_a_probe(models, tmp_path):
    def rows():
        for image, label in pictures(90):
            image.save(file := io.BytesIO(), "PNG")
            yield {"img": file.getvalue(), "label": CLASSES.index(label)}

    still = {"method": "full", "learning_rate": 1e-9}
    model, data = shutil.copytree(models["resnet"], tmp_path / "model"), datasets.Dataset.from_list([*rows()])
    result = study_of(str(model), data, tmp_path / "out", budget="1x", train=still)
    assert AutoConfig.from_pretrained(result.path / "best").id2label == {0: "0", 1: "1", 2: "2"}
    assert result.best.metrics["accuracy"] == 1
    transformers.ConvNextImageProcessorPil(size={"shortest_edge": 48}).save_pretrained(model)
    with pytest.raises(InputError, match="model"):
        study_of(str(model), data, tmp_path / "out", budget="2x", train=still)
