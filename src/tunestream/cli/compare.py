from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tunestream.cli import arguments
from tunestream.cli.eval import Json, KeepTrained, More, TrustRemoteCode, new_sources, print_json


def compare(
    a: Annotated[Path, Argument(metavar="A", help="One study's folder.")],
    b: Annotated[Path, Argument(metavar="B", help="Another's. The gain is that of B over A.")],
    more: More = None,
    data: Annotated[
        list[str] | None,
        Option(metavar="PATH", help="Repeat for several. Default: the test rows that both studies hold out."),
    ] = None,
    metric: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="As for `eval`. Default: the one that both were tuned for, or the loss."),
    ] = None,
    as_json: Json = False,
    prompt: arguments.Prompt = None,
    completion: arguments.Completion = None,
    text: arguments.Text = None,
    label: arguments.Label = None,
    text_pair: arguments.TextPair = None,
    chosen: arguments.Chosen = None,
    rejected: arguments.Rejected = None,
    system: arguments.System = None,
    keep_trained: KeepTrained = False,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Say which of two studies has the better model, and what differed in their recipes."""
    sources = new_sources(
        data, more, prompt=prompt, completion=completion, text=text, label=label, text_pair=text_pair,
        chosen=chosen, rejected=rejected, system=system,
    )  # fmt: skip
    from tunestream.inference import comparison
    from tunestream.inference.stored_study import StoredStudy
    from tunestream.inference.views import print_comparison

    first, second = (StoredStudy(folder, trust_remote_code=trust_remote_code) for folder in (a, b))
    found = comparison.compare(first, second, sources, metric or [], keep_trained=keep_trained)
    if as_json:
        print_json(found.as_json())
    else:
        print_comparison(found)
