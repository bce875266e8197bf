"""Read the checkpoints of early format 1, which hold one flat tensor of matrices and one of vectors."""

from typing import Any

from torch import Tensor

from tunestream.train.history import History
from tunestream.train.weights import Weights


def with_names(state: dict[str, Any], weights: Weights) -> dict[str, Any]:
    """A run's state in today's form. One that is in that form comes back as it is."""
    if "moments" not in state:
        return state
    values: dict[str, Tensor] = {}
    optimizer: dict[str, dict[str, Tensor]] = {}
    for index, (kind, flat) in enumerate(state["weights"].items()):
        members = {n: w for n, w in weights.parameters.items() if (w.dim() > 1) == (kind == "matrices")}
        start, moments = 0, state["moments"][index] if state["moments"] else {}
        for name, weight in members.items():
            part = slice(start, start := start + weight.numel())
            values[name] = flat[part].view(weight.shape)
            optimizer[name] = {
                key: moment.clone() if key == "step" else moment[part].view(weight.shape)
                for key, moment in moments.items()
            }
    rest = {key: state[key] for key in ("position", "tokens", "updates")}
    rest |= {"average": None, "history": History().state_dict()}
    return {"weights": values, "optimizer": {name: own for name, own in optimizer.items() if own}, **rest}
