"""Score an export on held-out rows in its own runtime, beside the model that it was made from."""

import logging
import statistics
import time
from contextlib import nullcontext
from functools import cache, partial
from pathlib import Path
from typing import Any

from tunestream import wording
from tunestream.config.scoring import Metric
from tunestream.errors import InputError, TunestreamError
from tunestream.inference.cases import common_test_set, held_out_of
from tunestream.inference.evaluation import metrics_of
from tunestream.inference.reading import StudyReader
from tunestream.inference.scoring import Scored, score
from tunestream.inference.stored_study import StoredStudy
from tunestream.search.ranking import Ranking
from tunestream.tasks.task import Task
from tunestream.train.microbatch import MicroBatching
from tunestream.train.outputs import Outputs
from tunestream.train.scores import HeldOut
from tunestream.verdict.bootstrap import paired_gain
from tunestream.verdict.tables import Table

logger = logging.getLogger("tunestream")

_TOKENS, _GENERATED_TOKENS = 50_000, 4_000
"""How much is scored. A server takes a pass for each token of an answer."""
_TIMED_EXAMPLES, _TIMED_TOKENS = 5, 16
_ROUNDING = 1e-3


def check(study: StoredStudy, form: Any, folder: Path) -> Table:
    """The table to show, which is empty if there are no rows. It raises if the export has lost the gain."""
    try:
        study.check_functions()
        reader = StudyReader(study, study.task, study.setup.max_length)
        if not (cases := common_test_set([reader]) or common_test_set([reader], "validation")):
            raise InputError(f"None of the rows that {study.name} held out can be read.")
    except InputError as error:
        logger.warning(f"The export is not checked. {error}")
        return []
    held_out = held_out_of(cases, 0)
    held_out = held_out.thinned((_GENERATED_TOKENS if study.task.generates else _TOKENS) / held_out.tokens)
    metrics = metrics_of([study], [])
    load = cache(lambda: study.task(study.load_best(), reader.encoder, study.facts))
    scored = partial(score, reader, held_out, metrics, [study.facts], predicts=False)
    base, original = scored(with_base=True, load=load)
    seconds, weights = [_latency(load(), held_out)], list(load().base.model.parameters())
    runtime, files = (form.runtime, form.weights) if form else ("transformers", "*.safetensors")
    sizes = [sum(w.nbytes for w in weights), sum(f.stat().st_size for f in folder.rglob(files))]
    for weight in weights:  # That frees their memory, and no score can then come from them.
        weight.data = weight.data.new_zeros(()).expand(weight.shape)
    with form.running(load()) if form else nullcontext(study.load_merged(folder)) as model:
        task = study.task(model, reader.encoder, study.facts)
        _, exported = scored(with_base=False, load=lambda: task, title=f"the export, in {runtime}")
        seconds.append(_latency(task, held_out))
    # So few answers can't show much, so a language model is also judged by the tokens of its references.
    for metric in metrics if study.task.generates else metrics[:1]:
        _judge(metric, base, original, exported)
    models = [each.values if each else {} for each in (base, original, exported)]
    return [
        [wording.counted(len(held_out), "held-out example"), "base", "original", f"in {runtime}"],
        *([wording.metric_name(m.label), *(wording.score(v.get(m.label)) for v in models)] for m in metrics),
        ["size, MB", "", *(wording.number(size / 1e6) for size in sizes)],
        ["latency, ms", "", *(wording.number(1000 * each) for each in seconds)],
    ]


def _judge(metric: Metric, base: Scored | None, original: Scored, exported: Scored) -> None:
    """The gain is lost if over half of it is gone, and chance doesn't explain that."""
    ranking, name = Ranking(str(metric.direction)), metric.label
    before, after = original.values[name], exported.values[name]
    gain = ranking.gain(before, base.values[name]) if base else abs(before) / 10
    if ranking.gain(before, after) <= max(gain / 2, _ROUNDING * abs(before)):
        return
    untrained = f", and the base model's {wording.score(base.values[name])}" if base else ""
    found = f"{wording.metric_name(name)} is {wording.score(after)}, the original's {wording.score(before)}"
    if not paired_gain([(exported.scores[name], original.scores[name])], ranking, 0).is_harm:
        logger.warning(f"The export's {found}{untrained}. The rows are too few to tell that from chance.")
        return
    raise TunestreamError(
        f"The export has lost the gain, so it is not written. Its {found}{untrained}.\n"
        "If it is quantised, give it more bits. To have it anyway, add --no-check."
    )


def _latency(task: Task, held_out: HeldOut) -> float:
    """The median seconds for one example alone."""
    seconds = []
    for example in held_out.all()[:_TIMED_EXAMPLES]:
        alone, start = HeldOut({"": [example]}, {"": 1.0}), time.perf_counter()
        task.predict(Outputs(task.base, alone, MicroBatching(held_out.tokens), max_new_tokens=_TIMED_TOKENS))
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)
