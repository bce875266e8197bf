"""Rows of one text or a pair, with a label that is no single class."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tunestream.data import columns as usual
from tunestream.data.encoder import Encoding
from tunestream.data.examples import RowExample
from tunestream.tasks.fields import FieldEncoder, text_in
from tunestream.text.shapes.fields import Record
from tunestream.train.prefix_tree import Ids


class TextsEncoder(FieldEncoder):
    pairs = usual.TEXT_PAIRS

    def labelled(self, row: Record, label: Any) -> Encoding:
        texts = [text_in(row[role], role) for role in ("text", "text_pair") if role in row]
        [ids] = self.ids([(texts[0], texts[1]) if len(texts) > 1 else texts[0]])
        if not len(ids):
            raise ValueError("the tokenizer finds nothing in its text")
        values, links = {"texts": texts, "ids": ids.tolist(), "label": label}, texts * (len(texts) > 1)
        return Encoding(values, "\n\n".join(texts), len(ids), links=links, remark=self.remark([ids]))


def ids_of(examples: Sequence[RowExample]) -> list[Ids]:
    return [np.array(example.values["ids"], np.int32) for example in examples]


def has_pairs(examples: Sequence[RowExample]) -> bool:
    return any(len(example.values["texts"]) > 1 for example in examples)
