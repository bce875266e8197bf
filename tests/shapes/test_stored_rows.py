"""The counts that an older study stored tell whether its rows are still read as they were."""

from contextlib import closing
from dataclasses import asdict

import pytest
from encoding import assistant, user
from tiny import write_jsonl

from tunestream.config.source import Source
from tunestream.errors import InputError
from tunestream.migrations.corpus import Format1Corpus
from tunestream.store.database import Database
from tunestream.text.tokenising import Encoder


def chats(question="Ask", first="Yes.", **mask):
    return [
        {"messages": [user(f"{question} {i}"), assistant(first, **mask), user("Sure?"), assistant("Quite.")]}
        for i in range(40)
    ]


@pytest.mark.parametrize("prefix", ["", "small\n"], ids=["one model", "several"])
@pytest.mark.parametrize(
    ("rows", "exact", "said"),
    [
        (chats(), True, None),
        (chats(), False, None),
        (chats()[1:], True, "gives 39 examples"),
        (chats(first="Yes, yes."), True, "where it gave 40"),
        (chats(weight=0), True, "gives 0 of its 4 validation examples"),
        (chats(train_detail=[{"begin_offset": 0, "end_offset": 1}]), True, "other tokens are trained"),
        (chats(question="Say")[:20] + chats()[20:], False, "of its 4"),
    ],
)
def test_other_tokens_or_masks_are_refused(tokenizer, tmp_path, prefix, rows, exact, said):
    """Other rows stand for the same rows, read in another way."""

    def corpus_of(file, rows, plan=None):
        source = Source(path=str(write_jsonl(tmp_path / file, rows)), name="chats")
        return Format1Corpus([source], encoder=Encoder(tokenizer), seed=0, plan=plan, folder=tmp_path)

    with (
        corpus_of("then.jsonl", chats()) as then,
        closing(Database(tmp_path / "study.db", create=True)) as db,
    ):
        plan, sources = then.plan(), [asdict(summary) | {"exact": exact} for summary in then.summaries()]
        counts = [[9.0, float(each.tokens.trained.sum())] for each in then.held_out("validation")["chats"]]
        db.put("models", ["large", "small"] if prefix else None)
        db.put(f"{prefix}plan", plan)
        db.put(f"{prefix}published", {"metric": "loss", "sources": sources})
        db.put(f"{prefix}untrained", {"counts": {"chats": counts}})
    with corpus_of("now.jsonl", rows, plan) as now:
        if said:
            with pytest.raises(InputError, match=said):
                now.start_hashing()
        else:
            now.start_hashing()()
            assert list(now.plan()["content"]) == ["data/chats"]
