"""Tiny encoders with a WordPiece tokenizer, and rows that they can learn for each task."""

import json
import random
import string

import torch
from tiny import COLOURS, tiny_config, write_jsonl

import tunestream
from tunestream.config.load import load_study
from tunestream.data.corpus import Corpus
from tunestream.data.groups import group_of
from tunestream.tasks import task_of
from tunestream.tasks.choice import with_task

THINGS, NAMES = list(COLOURS), ["ann", "bob", "eve", "max"]
WORDS = [*THINGS, *COLOURS.values(), *NAMES, "the", "is", "saw", "and", "what", "colour", "query", "passage"]


def save_encoder(folder, architecture="bert", kind="AutoModel", **settings):
    import transformers

    signs = string.ascii_lowercase + string.digits
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, *signs, *".,?:@"]
    pieces += [f"##{sign}" for sign in signs]
    transformers.BertTokenizer({piece: n for n, piece in enumerate(pieces)}).save_pretrained(folder)
    torch.manual_seed(0)
    config = tiny_config(architecture, **{"initializer_range": 0.2} | settings)
    getattr(transformers, kind).from_config(config).save_pretrained(folder)
    return folder


def save_embedder(folder, pooling="mean", **settings):
    """With prompts that are left out of the pooling, and a dense layer."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Transformer

    trunk = Transformer(str(save_encoder(folder / "trunk")), max_seq_length=48)
    modules = [trunk, Pooling(32, pooling, include_prompt=False), Dense(32, 16)]
    prompts = {"query": "query: ", "document": "passage: "}
    SentenceTransformer(modules=modules, prompts=prompts, **settings).save(
        str(folder), create_model_card=False
    )
    return folder


def rows_for(task, count=160, seed=0):
    rng = random.Random(seed)

    def row(number):
        (thing, other), name, key = rng.sample(THINGS, 2), rng.choice(NAMES), f"{seed}x{number}"
        text, query = f"{name} saw the {thing} {key}", f"what colour is the {thing} {key}?"
        passage, shown = f"the {thing} is {COLOURS[thing]} {seed}y{number // 2}", rng.choice([thing, other])
        if task == "multilabel":
            things = rng.sample(THINGS, rng.randrange(3))
            return {"text": f"{name} saw {' and '.join(things)} {key}"} | (
                {"labels": things} if things else {}
            )
        return {
            "regress": {"text": text, "label": 50_000 + 1000.5 * THINGS.index(thing) + rng.randrange(99)},
            "tag": {"tokens": text.split(), "ner_tags": ["B-PER", "O", "B-THING", "I-THING", "O"]},
            "embed": {"query": query, "passage": passage},
            "rerank": {"query": query, "passage": passage, "negatives": [f"the {other} is {key}", name]},
            "similarity": {
                "sentence1": text,
                "sentence2": f"{shown} {key}",
                "score": 0.5 + 3 * (shown == thing),
            },
            "relevance": {
                "query": f"{thing} {number // 9}",
                "passage": f"{shown} {key}",
                "label": shown == thing,
            },
        }[task]

    return [row(number) for number in range(count)]


def study_of(model, rows, folder, **keys):
    folder.mkdir(exist_ok=True)
    data = str(write_jsonl(folder / "rows.jsonl", rows))
    return {"model": str(model), "data": data, "out": str(folder / "out"), "device": "cpu"} | keys


def run(study):
    return tunestream.run(study, progress=False)


def loaded(model, rows, folder, **keys):
    """The task with its model, and an example of each row."""
    study = with_task(load_study(study_of(model, rows, folder, **keys)))
    kind = task_of(study)
    encoder = kind.encoder(kind.processor(study), kind.max_length(study), group_of)
    with Corpus(study.data, encoder=encoder, seed=0) as corpus:
        facts, examples = kind.survey(study, corpus), corpus.sample()
    task = kind(kind.load_model(study, facts, "float32"), encoder, facts)
    task.training_sample = lambda: examples
    return task, examples


def printed(capsys, *arguments):
    """The JSON that a command prints, a value for each line."""
    from tunestream.cli import main

    capsys.readouterr()
    assert main(list(map(str, arguments))) == 0, capsys.readouterr().err
    out = capsys.readouterr().out
    return [json.loads(text) for text in ([out] if out.startswith("{\n") else out.splitlines())]
