"""Draws the results: a row of panels for each collective, or one panel for a replay."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from .sizes import format_size
from .table import Layout, Row

_PANEL_INCHES = (6, 3.6)


def plot(layout: Layout, rows: Sequence[Row], ranks: int, path: Path) -> None:
    is_replay = not rows[0].dtype
    sections: dict[str, list[Row]] = defaultdict(list)
    for row in rows:
        sections["replay" if is_replay else row.collective].append(row)
    columns, panel_rows = len(layout.plotted), len(sections)
    size = _PANEL_INCHES[0] * columns, _PANEL_INCHES[1] * panel_rows
    figure = Figure(figsize=size, layout="constrained")
    grid = figure.subplots(panel_rows, columns, squeeze=False)
    for panels, (title, section) in zip(grid, sections.items(), strict=True):
        for panel, (key, quantity) in zip(panels, layout.plotted.items(), strict=True):
            # A barrier has no size for the x axis.
            draw = _bars if is_replay or title == "barrier" else _lines
            draw(panel, section, key, quantity)
            panel.set_title(f"{title}, {ranks} ranks")
            panel.legend()
    figure.savefig(path, dpi=120)


def _lines(panel: Axes, rows: Sequence[Row], key: str, quantity: str) -> None:
    for name, series in _series(rows).items():
        sizes = [row.figures["bytes"] for row in series]
        panel.plot(sizes, [row.figures[key] for row in series], marker="o", label=name)
    panel.set_xscale("log", base=2)
    panel.xaxis.set_major_formatter(FuncFormatter(lambda size, _: format_size(int(size))))
    if key.endswith("_us"):
        panel.set_yscale("log")
    else:
        panel.set_ylim(bottom=0)
    panel.set(xlabel="size", ylabel=quantity)
    panel.grid(alpha=0.3)


def _bars(panel: Axes, rows: Sequence[Row], key: str, quantity: str) -> None:
    every = _series(rows)
    height = 0.8 / len(every)
    for index, (name, series) in enumerate(every.items()):
        offsets = [nth - 0.4 + (index + 0.5) * height for nth in range(len(series))]
        panel.barh(offsets, [row.figures[key] for row in series], height, label=name)
        panel.set_yticks(range(len(series)), [row.collective for row in series])
    panel.invert_yaxis()
    panel.set_xlabel(quantity)


def _series(rows: Sequence[Row]) -> dict[str, list[Row]]:
    series = defaultdict(list)
    for row in rows:
        series[f"{row.backend} {row.dtype}".strip()].append(row)
    return series
