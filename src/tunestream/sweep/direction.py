"""Whether a metric is better low or high."""

import re

from tunestream.config.sweep import Sweep
from tunestream.errors import InputError

_WORDS = {
    "minimize": r"loss|err|error|perplexity|ppl|nll|logloss|r?mse|mae|mape|[wc]er|bp[bc]|fid|latency|regret",
    "maximize": r"acc|accuracy|f1|auc|auroc|precision|recall|bleu|rougel?|chrf|m?iou|dice|ndcg|mrr|psnr|ssim"
    r"|r2|reward|throughput",
}
_REVERSING = r"neg|negative|minus|inv|inverse|delta|diff|drop|gap|gain|reduction|improvement|std|var"


def direction_of(sweep: Sweep, stored: str | None) -> str:
    """The direction from the flag, or else from the metric's name, or else from the stored study."""
    if sweep.direction:
        return sweep.direction[sweep.metric]
    if sweep.maximize is not None:
        return "maximize" if sweep.maximize else "minimize"
    name = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", sweep.metric).lower()
    plain = [way for way, words in _WORDS.items() if re.search(rf"(?<![a-z])({words})(?![a-z])", name)]
    if len(plain) == 1 and not re.search(rf"(?<![a-z])({_REVERSING})(?![a-z])", name):
        return plain[0]
    if stored:
        return stored
    raise InputError(
        f"Is a lower or a higher {sweep.metric} better? Add --minimize or --maximize, "
        "or in a sweep file `maximize: false` or `maximize: true`."
    )
