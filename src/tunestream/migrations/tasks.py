"""A study of format 1 is scored as it began: each row against its own reference, in English words."""

from dataclasses import replace
from functools import partial
from typing import Any

import regex

from tunestream.tasks.classifier.confusion import MacroF1
from tunestream.tasks.language.answer_metrics import ANSWER_FORMULAS, n_grams, rouge_l
from tunestream.tasks.task import Task
from tunestream.train.scores import Array, Formula


class _WideMacroF1(MacroF1):
    def terms(self, counts: Array) -> Any:
        """Its stored statistics are the whole matrix."""
        return super().terms(counts) if counts.shape[1] == 3 else counts


_JUDGES = {"bleu": partial(n_grams, "bleu", str), "rouge_l": partial(rouge_l, regex.compile("[a-z0-9]+"))}
FORMULAS: dict[str, Formula] = {
    "macro_f1": _WideMacroF1("maximize"),
    **{
        name: replace(formula, pools_references=False, judge=_JUDGES.get(name, formula.judge))
        for name, formula in ANSWER_FORMULAS.items()
    },
}


def as_in_format_1(task: type[Task]) -> type[Task]:
    """It checks nothing again, since format 1 scored answers to plain text, and took scores for classes."""
    metrics = {name: FORMULAS.get(name, formula) for name, formula in task.metrics.items()}
    unchecked = dict.fromkeys(("check_examples", "check_classes"), staticmethod(lambda *_: None))
    return type(task.__name__, (task,), {"metrics": metrics, **unchecked})
