"""Draws the results: a row of panels for each collective, or for a replay.

Every panel shows one statistic, the median over the runs of the slowest rank, with its quartiles.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from .sizes import format_size
from .table import Quartiles, Row

_PANEL_WIDTH, _PANEL_HEIGHT, _LINE_HEIGHT = 5.5, 3.8, 0.3
# A replay shows those of its calls that take the most time.
_MAX_CALLS = 24
_STATISTIC = "Median over the runs of the slowest rank, with the middle half of the runs around it"

# By a series' backend and dtype, and then by a point's size or name.
_Series = Mapping[tuple[str, str], Mapping[Any, Quartiles]]


def plot(run: Mapping[str, Any], rows: Sequence[Row], calls: Sequence[Row], path: Path) -> None:
    """`run` is what the JSON file says about the run, and `calls` are a replay's."""
    first, height = rows[0].backend, _PANEL_HEIGHT
    if run["mode"] == "replay":
        shown = [*_longest(calls, first), *(row for row in rows if row.collective == "total")]
        sections = {"replay": _panels(shown, first, lambda row: ("", _call_name(row)))}
        height = max(height, _LINE_HEIGHT * (4 + len({_call_name(row) for row in shown})))
    else:
        sections = {
            name: _panels((row for row in rows if row.collective == name), first, _place)
            for name in dict.fromkeys(row.collective for row in rows)
        }
    columns = max(map(len, sections.values()))
    # Names of machines and backends are text, whatever dollar signs they have.
    with rc_context({"text.parse_math": False}):
        size = _PANEL_WIDTH * max(columns, 2), height * len(sections) + 0.5
        figure = Figure(figsize=size, layout="constrained")
        figure.suptitle(f"{_describe(run)}\n{_STATISTIC}", fontsize="medium")
        grid = figure.subplots(len(sections), columns, squeeze=False)
        for axes, (title, panels) in zip(grid, sections.items(), strict=True):
            for panel, (quantity, series) in zip(axes, panels.items(), strict=False):
                _draw(panel, series, quantity, run["settings"]["backends"])
                panel.set_title(title)
            for unused in axes[len(panels) :]:
                unused.set_axis_off()
            for later in axes[1:] if title == "replay" else ():
                later.tick_params(labelleft=False)
        figure.savefig(path, dpi=120)


def _describe(run: Mapping[str, Any]) -> str:
    machines, settings = run["machines"], run["settings"]
    kinds = " and ".join(dict.fromkeys(f"{m['cpu']}, {m['cores']} CPUs" for m in machines))
    hosts = machines[0]["host"] + (f" and {len(machines) - 1} more" if machines[1:] else "")
    software = f"{settings['device']} tensors, PyTorch {run['libraries']['torch']}"
    return f"{settings['ranks']} ranks on {hosts} ({kinds}), {software}"


def _place(row: Row) -> tuple[str, float | str]:
    # A barrier has no size for the x axis.
    return ("", "barrier") if row.collective == "barrier" else (row.dtype, row.figures["bytes"])


def _call_name(row: Row) -> str:
    if row.collective == "total":
        return "the whole trace"
    size = f" {format_size(int(row.figures['bytes']))} {row.dtype}" if row.dtype else ""
    return f"{row.collective}{size}, {row.figures['ranks']} ranks"


def _longest(calls: Sequence[Row], backend: str) -> list[Row]:
    own = [row for row in calls if row.backend == backend]
    own.sort(key=lambda row: row.figures["us"] * row.figures["calls"], reverse=True)
    names = set(map(_call_name, own[:_MAX_CALLS]))
    return [row for row in calls if _call_name(row) in names]


def _panels(
    rows: Iterable[Row], first: str, place: Callable[[Row], tuple[str, Any]]
) -> Mapping[str, _Series]:
    """By the label of its axis: each plotted quantity, and the first backend's speed-up."""
    panels: dict[str, dict[tuple[str, str], dict[Any, Quartiles]]] = defaultdict(dict)
    for row in rows:
        dtype, point = place(row)
        for quantity, value in row.plotted.items():
            panels[quantity].setdefault((row.backend, dtype), {})[point] = value
    times = next(iter(panels.values()))
    for (backend, dtype), theirs in times.items():
        if backend != first:
            ours = times[first, dtype]
            gains = {point: _speed_up(ours[point], time) for point, time in theirs.items()}
            panels[f"speed-up of {first} (times)"][backend, dtype] = gains
    return panels


def _speed_up(ours: Quartiles, theirs: Quartiles) -> Quartiles:
    return Quartiles(*(a / b for a, b in zip(theirs, reversed(ours), strict=True)))


def _draw(panel: Axes, every: _Series, quantity: str, backends: Sequence[str]) -> None:
    has_sizes = not any(isinstance(point, str) for series in every.values() for point in series)
    is_speed_up = quantity.startswith("speed-up")
    dtypes = list(dict.fromkeys(dtype for _, dtype in every))
    for nth, ((backend, dtype), series) in enumerate(every.items()):
        lower, median, upper = zip(*series.values(), strict=True)
        colour, marker = f"C{backends.index(backend)}", "osD^v<>PX*"[dtypes.index(dtype)]
        label = f"{'over ' * is_speed_up}{backend} {dtype}".strip()
        if has_sizes:
            panel.plot(list(series), median, color=colour, marker=marker, markersize=4, label=label)
            panel.fill_between(list(series), lower, upper, color=colour, alpha=0.2, linewidth=0)
        else:
            lines = [line + 0.15 * (nth - (len(every) - 1) / 2) for line in range(len(series))]
            panel.plot(median, lines, color=colour, marker=marker, linestyle="", label=label)
            panel.hlines(lines, lower, upper, color=colour)
            panel.set_yticks(range(len(series)), list(series))
            panel.set_ylim(len(series) - 0.5, -0.5)

    values = panel.yaxis if has_sizes else panel.xaxis
    values.set_label_text(quantity)
    if is_speed_up:
        (panel.axhline if has_sizes else panel.axvline)(1, color="grey", linewidth=1)
    if not quantity.endswith("(%)"):
        (panel.set_yscale if has_sizes else panel.set_xscale)("log")
        _label_plainly(values)
    if has_sizes:
        panel.set_xscale("log", base=2)
        panel.xaxis.set_major_formatter(FuncFormatter(lambda size, _: format_size(int(size))))
        panel.set_xlabel("size")
        panel.tick_params(axis="x", labelsize="small")
    panel.grid(alpha=0.3)
    panel.legend()


def _label_plainly(axis: Axis) -> None:
    """Numbers in place of powers of ten, and more of them where the range is narrow."""
    low, high = sorted(axis.get_view_interval())
    steps = range(1, 10) if high < 5 * low else (1, 2, 5) if high < 300 * low else (1,)
    axis.set_major_locator(LogLocator(subs=list(steps)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
    axis.set_minor_formatter(NullFormatter())
