from pathlib import Path


def write_report(result):
    path = Path(result.path) / "report.html"
    path.write_text("<!doctype html>")
    return path
