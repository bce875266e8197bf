"""Each task in its usual library: how that loads a model, trains all of its weights, and scores it."""

import tempfile
from dataclasses import dataclass
from functools import cached_property

import numpy as np


@dataclass
class Peer:
    name: str
    max_length: int
    rows: dict
    """By split."""

    def load(self, folder=None):
        """The base model, or the one that a study saved."""
        raise NotImplementedError

    def trainer(self, model, **settings):
        raise NotImplementedError

    def score(self, model, split):
        raise NotImplementedError

    @staticmethod
    def arguments(**settings):
        quiet = {"report_to": "none", "disable_tqdm": True, "save_strategy": "no", "logging_strategy": "no"}
        return {"output_dir": tempfile.gettempdir(), "use_cpu": True, "warmup_steps": 0.1} | quiet | settings


class TextPeer(Peer):
    """transformers' `Trainer`, with batches of like lengths."""

    auto_class, collator = "AutoModelForSequenceClassification", "DataCollatorWithPadding"

    @cached_property
    def tokenizer(self):
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(self.name, model_max_length=self.max_length)

    def load(self, folder=None):
        import transformers

        options = {} if folder else self.head() | {"ignore_mismatched_sizes": True}
        return getattr(transformers, self.auto_class).from_pretrained(folder or self.name, **options)

    def trainer(self, model, **settings):
        import transformers
        from datasets import Dataset

        arguments = self.arguments(train_sampling_strategy="group_by_length", **settings)
        return transformers.Trainer(
            model,
            transformers.TrainingArguments(**arguments),
            getattr(transformers, self.collator)(self.tokenizer),
            Dataset.from_list([self.encoded(row) for row in self.rows["train"]]),
        )

    def classified(self, model, split, **options):
        from transformers import pipeline

        classifier = pipeline("text-classification", model.eval(), tokenizer=self.tokenizer, truncation=True)
        return classifier([row["text"] for row in self.rows[split]], batch_size=16, **options)


class Regression(TextPeer):
    def head(self):
        return {"num_labels": 1, "problem_type": "regression"}

    def encoded(self, row):
        return {**self.tokenizer(row["text"], truncation=True), "labels": row["label"]}

    def score(self, model, split):
        from sklearn.metrics import r2_score

        said = [found["score"] for found in self.classified(model, split, function_to_apply="none")]
        return r2_score([row["label"] for row in self.rows[split]], np.nan_to_num(said))


class MultiLabel(TextPeer):
    @cached_property
    def classes(self):
        return sorted({label for rows in self.rows.values() for row in rows for label in row["labels"]})

    def head(self):
        return {"id2label": dict(enumerate(self.classes)), "problem_type": "multi_label_classification"}

    def encoded(self, row):
        labels = [float(name in row["labels"]) for name in self.classes]
        return {**self.tokenizer(row["text"], truncation=True), "labels": labels}

    def score(self, model, split):
        from sklearn.metrics import f1_score
        from sklearn.preprocessing import MultiLabelBinarizer

        found = self.classified(model, split, top_k=None)
        said = [[each["label"] for each in labels if each["score"] > 0.5] for labels in found]
        marks = MultiLabelBinarizer(classes=self.classes).fit_transform
        return f1_score(marks([row["labels"] for row in self.rows[split]]), marks(said), average="micro")


class Tagging(TextPeer):
    auto_class, collator = "AutoModelForTokenClassification", "DataCollatorForTokenClassification"

    @cached_property
    def classes(self):
        return sorted({tag for rows in self.rows.values() for row in rows for tag in row["ner_tags"]})

    def head(self):
        return {"id2label": dict(enumerate(self.classes))}

    def encoded(self, row):
        found = self.tokenizer(row["tokens"], is_split_into_words=True, truncation=True)
        words = found.word_ids()
        labels = [
            -100 if word in (None, before) else self.classes.index(row["ner_tags"][word])
            for before, word in zip([None, *words], words, strict=False)
        ]
        return {**found, "labels": labels}

    def score(self, model, split):
        import torch
        from seqeval.metrics import f1_score

        rows, said, true = sorted(map(self.encoded, self.rows[split]), key=lambda r: len(r["labels"])), [], []
        for start in range(0, len(rows), 16):
            labels = [row.pop("labels") for row in rows[start : start + 16]]
            with torch.no_grad():
                batch = self.tokenizer.pad(rows[start : start + 16], return_tensors="pt")
                numbers = model.eval()(**batch).logits.argmax(2).tolist()
            for own, found in zip(labels, numbers, strict=True):
                said.append([model.config.id2label[n] for n, t in zip(found, own, strict=False) if t >= 0])
                true.append([self.classes[t] for t in own if t >= 0])
        return f1_score(true, said)


class Embedding(Peer):
    columns, loss, sampler = ("query", "passage"), "MultipleNegativesRankingLoss", "no_duplicates"

    def load(self, folder=None):
        from sentence_transformers import SentenceTransformer

        model = SentenceTransformer(folder or self.name, device="cpu")
        model.max_seq_length = model.max_seq_length if folder else self.max_length
        return model

    def trainer(self, model, **settings):
        from datasets import Dataset
        from sentence_transformers import SentenceTransformerTrainer, SentenceTransformerTrainingArguments
        from sentence_transformers.sentence_transformer import losses

        model.model_card_data.generate_widget_examples = False
        return SentenceTransformerTrainer(
            model,
            SentenceTransformerTrainingArguments(**self.arguments(batch_sampler=self.sampler, **settings)),
            Dataset.from_list([{key: row[key] for key in self.columns} for row in self.rows["train"]]),
            loss=getattr(losses, self.loss)(model),
        )

    def score(self, model, split):
        from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator

        right = {}
        for row in self.rows[split]:
            right.setdefault(row["query"], set()).add(row["passage"])
        passages = {row["passage"]: row["passage"] for row in self.rows[split]}
        return InformationRetrievalEvaluator({q: q for q in right}, passages, right)(model)["cosine_ndcg@10"]


class Similarity(Embedding):
    columns, loss, sampler = ("sentence1", "sentence2", "label"), "CoSENTLoss", "batch_sampler"

    def score(self, model, split):
        from sentence_transformers.sentence_transformer.evaluation import EmbeddingSimilarityEvaluator

        columns = ([row[key] for row in self.rows[split]] for key in self.columns)
        return np.nan_to_num(EmbeddingSimilarityEvaluator(*columns)(model)["spearman_cosine"])


class Reranking(Peer):
    """It trains on each passage with three negatives, as we do. A batch has as many queries."""

    def load(self, folder=None):
        from sentence_transformers import CrossEncoder

        return CrossEncoder(folder or self.name, device="cpu", max_length=None if folder else self.max_length)

    def trainer(self, model, per_device_train_batch_size, **settings):
        from datasets import Dataset
        from sentence_transformers.cross_encoder import CrossEncoderTrainer, CrossEncoderTrainingArguments
        from sentence_transformers.cross_encoder.losses import BinaryCrossEntropyLoss

        pairs = [
            {"query": row["query"], "passage": passage, "label": float(passage == row["passage"])}
            for row in with_negatives(self.rows["train"], 3)
            for passage in (row["passage"], *row["negatives"])
        ]
        arguments = self.arguments(per_device_train_batch_size=4 * per_device_train_batch_size, **settings)
        arguments = CrossEncoderTrainingArguments(**arguments)
        return CrossEncoderTrainer(
            model, arguments, Dataset.from_list(pairs), loss=BinaryCrossEntropyLoss(model)
        )

    def score(self, model, split):
        from sentence_transformers.cross_encoder.evaluation import CrossEncoderRerankingEvaluator

        rows = [
            {"query": r["query"], "positive": [r["passage"]], "negative": r["negatives"]}
            for r in self.rows[split]
        ]
        return CrossEncoderRerankingEvaluator(rows)(model)["ndcg@10"]


def with_negatives(rows, count):
    """The other passages that are nearest to each query by TF-IDF."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    passages = sorted({row["passage"] for row in rows})
    words = TfidfVectorizer(sublinear_tf=True).fit(passages)
    nearness = (words.transform([row["query"] for row in rows]) @ words.transform(passages).T).toarray()
    return [
        row | {"negatives": [passages[i] for i in np.argsort(-own) if passages[i] != row["passage"]][:count]}
        for row, own in zip(rows, nearness, strict=True)
    ]
