"""Rows through the encoder and back to text, for tests of shapes and masks."""

import copy
from collections import Counter
from itertools import groupby

from tunestream.config.source import Source
from tunestream.text.tokenising import Encoder


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def system(content):
    return {"role": "system", "content": content}


def call(name="tide", arguments='{"port": "Northquay"}'):
    return {"id": "call00001", "type": "function", "function": {"name": name, "arguments": arguments}}


def result(content):
    return {"role": "tool", "tool_call_id": "call00001", "content": content}


def tool(name="tide"):
    parameters = {"type": "object", "properties": {"port": {"type": "string", "description": "Where."}}}
    return {
        "type": "function",
        "function": {"name": name, "description": "Looks up.", "parameters": parameters},
    }


def with_template(tokenizer, template):
    twin = copy.copy(tokenizer)
    twin.chat_template = template
    return twin


class Outcome:
    def __init__(self, tokenizer, rows, task="sft", max_length=4096, **keys):
        self.encoder = Encoder(tokenizer, task, max_length)
        self.source = self.encoder.for_source(Source(path="rows.jsonl", name="rows", **keys), rows)
        self.encoded = self.source.encode(rows)
        self.examples = [self.encoded.example(index, "rows") for index in range(len(self.encoded))]
        self.ids = [example.tokens.ids.tolist() for example in self.examples]
        self.texts = [self._decode(ids) for ids in self.ids]
        self.trained = [self.runs(example.tokens) for example in self.examples]
        self.groups = self.encoded.groups.tolist()
        self.skipped = dict(self.encoded.skipped)
        self.remarks = Counter(kind for _, kind in self.encoded.remarks if ":" not in kind)

    def runs(self, tokens):
        pairs = zip(tokens.trained.tolist(), tokens.ids.tolist(), strict=True)
        runs = groupby(pairs, key=lambda pair: pair[0])
        return [self._decode([token for _, token in run]) for trained, run in runs if trained]

    def _decode(self, ids):
        return self.encoder.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
