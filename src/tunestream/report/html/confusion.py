"""A classifier's confusion matrix."""

from collections import Counter

from tunestream.report.html.figure import Figure, axis, figure, literal, tick_label
from tunestream.store.records import ClassReport

_MOST_CLASSES = 100


def confusion_plot(report: ClassReport) -> Figure:
    """Of very many classes, those with the most mistakes."""
    cells, wrong, sizes = Counter(report.cells), Counter[int](), Counter[int]()
    for (true_class, said_class), count in cells.items():
        sizes[true_class] += count
        if true_class != said_class:
            wrong.update({true_class: count, said_class: count})
    shown = sorted(sorted(range(len(report.labels)), key=lambda i: -wrong[i])[:_MOST_CLASSES])
    places, names = list(range(len(shown))), [literal(report.labels[i]) for i in shown]
    trace = {
        "type": "heatmap",
        "x": places,
        "y": places,
        "z": [[cells[i, j] / sizes[i] if cells[i, j] else None for j in shown] for i in shown],
        "text": [[str(cells[i, j] or "") for j in shown] for i in shown],
        "hovertext": [
            [
                f"{true} as {said}: {cells[i, j]}" if cells[i, j] else ""
                for j, said in zip(shown, names, strict=True)
            ]
            for i, true in zip(shown, names, strict=True)
        ],
        "hoverinfo": "text",
        "hoverongaps": False,
        "texttemplate": "%{text}" if len(shown) <= 30 else "",
        "colorscale": [[0, "#c9d8f7"], [1, "#1f4fb5"]],
        "zmin": 0,
        "zmax": 1,
        "showscale": False,
        "xgap": 1,
        "ygap": 1,
    }
    ticks = {"tickvals": places, "ticktext": [tick_label(report.labels[i]) for i in shown], "showgrid": False}
    x, y = axis("predicted") | ticks, axis("label", autorange="reversed") | ticks
    return figure([trace], x, y, height=min(1500, 260 + 16 * len(shown)))
