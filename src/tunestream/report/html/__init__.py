"""report.html: one file that works offline."""

import json
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tunestream.errors import InputError, TunestreamError
from tunestream.store.disk import write_whole
from tunestream.store.result import Result


def write_report(result: Result, to: Path | None = None) -> Path:
    """In the study's folder, unless `to` names another file."""
    if to is None and result.path is None:
        raise InputError("This study has no folder to write a report in. Give tune() an `out`.")
    path = to or Path(result.path or "", "report.html")
    page = _render(result).encode(errors="backslashreplace")
    # Plotly's script is megabytes long, so it is put in as bytes and passes through no template.
    head, _, tail = page.rpartition(b"/* plotly */")
    try:
        write_whole(path, head + _plotly_script() + tail)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Name another file with --to.") from error
    return path


def _render(result: Result) -> str:
    from jinja2 import Environment, StrictUndefined

    from tunestream.report.html.page import describe

    page, figures = describe(result)
    environment = Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=StrictUndefined
    )
    return environment.from_string(_asset("report.html.jinja")).render(
        **page, figures=figures, data=_inert(figures), style=_asset("report.css"), script=_asset("report.js")
    )


def _asset(name: str) -> str:
    return files(__name__).joinpath(name).read_text(encoding="utf-8")


def _inert(data: Any) -> str:
    """JSON that can't end the script element it stands in."""
    return json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")


def _plotly_script() -> bytes:
    """Found without an import: plotly's figure classes take longer to load than the report to write."""
    spec = find_spec("plotly")
    if spec is None or spec.origin is None:
        raise TunestreamError("The report needs plotly, which is not installed. Run: pip install plotly")
    return (Path(spec.origin).parent / "package_data" / "plotly.min.js").read_bytes()
