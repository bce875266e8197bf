import sys
import time
from pathlib import Path
from typing import Annotated, Any, cast

from typer import Argument, Context, Option
from typer.core import TyperCommand

from tunestream.cli import arguments
from tunestream.credentials import Credentials
from tunestream.errors import InputError
from tunestream.refusal import ChangedStudyError

_FINDING, _SEARCH = "Finding the metric", "The search"


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """The parser drops the --, which alone tells the command from the parameters."""
        end = args.index("--") if "--" in args else len(args)
        ctx.meta["command"] = args[end + 1 :]
        try:
            return super().parse_args(ctx, args[:end])
        except Exception as error:
            # typer has its own copy of click's errors, and doesn't export this one.
            if type(error).__name__ != "NoSuchOption" or end < len(args):
                raise
            said = cast(Any, error).format_message()
            raise InputError(f"{said}\nIf it is your command's option, put -- before the command.") from None


def sweep(
    context: Context,
    entries: Annotated[
        list[str] | None,
        Argument(
            metavar="[SWEEP.yaml] [NAME=ENTRY]... -- COMMAND...",
            help="Such as 'lr={low: 1e-5, high: 1e-2, log: true}'. In COMMAND, {lr} stands for its value.",
        ),
    ] = None,
    metric: Annotated[str | None, Option(metavar="NAME", help="The value that the command reports.")] = None,
    maximize: Annotated[
        bool | None, Option("--maximize/--minimize", help="Needed unless the metric's name makes it plain.")
    ] = None,
    direction: Annotated[
        list[str] | None,
        Option(metavar="NAME=WAY", help="One of several objectives, such as latency_ms=minimize."),
    ] = None,
    steps: Annotated[
        int | None,
        Option(help="How many times a full run reports the metric. With it, weak trials stop early."),
    ] = None,
    budget: Annotated[
        str | None, Option(help='Full runs, such as "10x" (the default), or a time: "30m".')
    ] = None,
    out: arguments.Out = None,
    workers: Annotated[int | None, Option(help="Trials that run at the same time.")] = None,
    gpus_per_trial: Annotated[int | None, Option(help="The devices that each trial sees.")] = None,
    timeout: Annotated[
        str | None, Option(help='The longest that one segment may take, such as "10m".')
    ] = None,
    require: Annotated[
        list[str] | None, Option(metavar="EXPR", help="What the winner must keep to: 'latency_ms <= 20'.")
    ] = None,
    config: Annotated[
        str | None,
        Option(metavar="FILE", help="The command's YAML or JSON file, in whose copy parameters are set."),
    ] = None,
    pattern: Annotated[
        str | None, Option(help="A regular expression whose group is the metric.", rich_help_panel=_FINDING)
    ] = None,
    tensorboard: Annotated[
        str | None, Option(metavar="DIR", help="Read it from the event files here.", rich_help_panel=_FINDING)
    ] = None,
    average: Annotated[
        int | None,
        Option(metavar="N", help="Score by the mean of the last N reports.", rich_help_panel=_FINDING),
    ] = None,
    policy: Annotated[
        str | None, Option(help="auto, random, grid, asha, or an Optuna sampler.", rich_help_panel=_SEARCH)
    ] = None,
    seed: Annotated[int | None, Option(help="Decides the search.", rich_help_panel=_SEARCH)] = None,
    start_from: Annotated[
        str | None, Option(metavar="DIR", help="An earlier study, to learn from.", rich_help_panel=_SEARCH)
    ] = None,
    ray: arguments.Ray = None,
    trackers: Annotated[
        list[str] | None, Option("--tracker", metavar="NAME", help="tensorboard, mlflow or wandb.")
    ] = None,
) -> None:
    """Tune any training command as it is. The same command resumes a study; a larger budget extends it.

    tunestream sweep 'lr={low: 1e-5, high: 1e-2, log: true}' --metric val_loss --steps 10 -- python train.py --lr {lr}
    """  # noqa: E501
    started = time.monotonic()
    from tunestream.config.sweep import load_sweep

    flags = {name: value for name, value in context.params.items() if name != "entries"}
    flags |= {
        "command": context.meta["command"],
        "direction": direction,
        "require": require,
        "trackers": trackers,
    }
    files = [entry for entry in entries or [] if "=" not in entry]
    try:
        if len(files) > 1:
            raise InputError(
                f'Expected one sweep file, but got "{files[0]}" and "{files[1]}".\n'
                "Put -- before the command, and quote each parameter: 'lr={low: 1e-5, high: 1e-2, log: true}'"
            )
        described = load_sweep(
            Path(files[0]) if files else None,
            [entry for entry in entries or [] if "=" in entry],
            {key: value for key, value in flags.items() if value not in (None, [])},
        )
        from tunestream.api import run_sweep
        from tunestream.report.summary import print_summary

        result, lines = run_sweep(described, started=started)
    except ChangedStudyError:
        raise
    except InputError as error:  # It may quote the command.
        given = Credentials([*(entries or []), *context.meta["command"]], ())
        raise InputError(given.hide(str(error))) from None
    except KeyboardInterrupt:
        print("Interrupted. The same command goes on from here.", file=sys.stderr)
        raise
    print_summary(result)
    print(*lines, sep="\n")
