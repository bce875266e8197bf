"""One holdout for models with different tokenizers."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from tunestream.config.study import Study
from tunestream.data.corpus import Corpus

_PLAIN_TEXT = "plain text in "


def text_columns(corpus: Corpus) -> dict[str, str]:
    """Of the sources of plain text, by role and name."""
    return {
        f"{source.role}/{source.name}": source.shape.removeprefix(_PLAIN_TEXT)[1:-1]
        for source in corpus.summaries()
        if source.shape.startswith(_PLAIN_TEXT)
    }


def with_whole_texts(study: Study, columns: Mapping[str, str]) -> Study:
    """Each tokenizer cuts plain text at other places, so whole rows are held out in place of passages."""
    update = {
        role: [
            source.model_copy(update={"group": source.text or column})
            if (column := columns.get(f"{role}/{source.name}")) and source.group is None
            else source
            for source in getattr(study, role)
        ]
        for role in ("data", "validation", "test")
    }
    return study.model_copy(update=update)


def plan_holding_out(corpus: Corpus, held_out: Mapping[str, list[int]]) -> dict[str, Any]:
    """The corpus's plan with another's holdout. They differ where a row is too long for one tokenizer."""
    plan = corpus.plan()
    own, shared = (
        {group for groups in held.values() for group in groups} for held in (plan["held_out"], held_out)
    )
    examples, tokens = Counter[str](), Counter[str]()
    for example in corpus.sample() if own != shared else ():
        returned = (example.group in own) - (example.group in shared)
        examples[example.source] += returned
        tokens[example.source] += returned * len(example)
    sizes = {
        name: size | {"examples": size["examples"] + examples[name], "tokens": size["tokens"] + tokens[name]}
        for name, size in plan["sizes"].items()
    }
    return plan | {"held_out": dict(held_out), "sizes": sizes}
