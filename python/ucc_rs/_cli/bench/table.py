"""The columns of each measurement, and their COMMS-RES lines."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple


class Quartiles(NamedTuple):
    lower: float
    median: float
    upper: float

    def per(self, calls: int) -> "Quartiles":
        return Quartiles(*(each / calls for each in self))

    def bandwidth(self, size: float) -> "Quartiles":
        """In GB/s, if these are the microseconds that `size` bytes take."""
        return Quartiles(*(size / time / 1e3 for time in reversed(self)))


@dataclass(frozen=True)
class Row:
    backend: str
    collective: str
    # Empty in a replay, whose rows add up calls of every type.
    dtype: str
    # By the keys of the layout's columns. With several backends, also "ratio".
    figures: Mapping[str, float]
    # By the label of a plot's axis. The first is the time by which the plot compares backends.
    plotted: Mapping[str, Quartiles]


@dataclass(frozen=True)
class Column:
    # Its name in the JSON and CSV files.
    key: str
    heading: str
    decimals: int


@dataclass(frozen=True)
class Layout:
    columns: Sequence[Column]
    # The time by which backends are compared.
    compared: str
    legend: str
    prefix: str = "COMMS-RES"


_RATIO = Column("ratio", "Ratio", 2)

LAYOUTS = {
    "collective": Layout(
        [
            Column("bytes", "total-size (B)", 0),
            Column("elements_per_rank", "nElementsPerRank", 0),
            Column("p50_us", "Time(us):p50", 1),
            Column("p75_us", "p75", 1),
            Column("p95_us", "p95", 1),
            Column("min_us", "Min", 1),
            Column("max_us", "Max", 1),
            Column("algbw_gb_s", "AlgBW(GB/s)", 3),
            Column("busbw_gb_s", "BusBW(GB/s)", 3),
            Column("slowest_p50_us", "TotalTime(us):p50", 1),
        ],
        compared="slowest_p50_us",
        legend="Time: percentiles of the ranks' means. TotalTime: the median of the slowest rank.",
    ),
    "pt2pt": Layout(
        [
            Column("bytes", "size (B)", 0),
            Column("ping_p50_us", "pingLatency(us):p50", 1),
            Column("ping_p75_us", "p75", 1),
            Column("ping_p95_us", "p95", 1),
            Column("pingpong_p50_us", "pingPongLatency(us):p50", 1),
            Column("pingpong_p75_us", "p75", 1),
            Column("pingpong_p95_us", "p95", 1),
            Column("avg_uni_gb_s", "avgUniBW(GB/s)", 3),
            Column("avg_bi_gb_s", "avgBiBW(GB/s)", 3),
            Column("total_uni_gb_s", "totalUniBW(GB/s)", 3),
            Column("total_bi_gb_s", "totalBiBW(GB/s)", 3),
        ],
        compared="pingpong_p50_us",
        legend="Latencies are percentiles of the ranks' means. A ping-pong is a round trip.",
    ),
    "overlap": Layout(
        [
            Column("bytes", "total-size (B)", 0),
            Column("matrix_rows", "MatrixRows", 0),
            Column("products", "Products", 0),
            Column("comm_us", "Comm(us)", 1),
            Column("compute_us", "Compute(us)", 1),
            Column("both_us", "Both(us)", 1),
            Column("hidden_percent", "Hidden(%)", 0),
        ],
        compared="comm_us",
        legend="Times are medians of the slowest rank. Hidden: the share of the shorter saved.\n"
        "On CPUs, a call can hide only where a core is free to run it.",
        prefix="COMMS-RES-OVERLAP",
    ),
    "replay": Layout(
        [Column("calls", "Calls", 0), Column("bytes", "Bytes", 0), Column("us", "Time(us)", 1)],
        compared="us",
        legend="Time: the median, over the replays, of the slowest rank's time in those calls.",
        prefix="COMMS-RES-REPLAY",
    ),
}


def with_ratios(layout: Layout, rows: Sequence[Row]) -> Sequence[Row]:
    """Given one row for each backend, adds each one's time over the first one's."""
    if len(rows) == 1:
        return rows
    first = rows[0].figures[layout.compared]
    return [
        replace(row, figures={**row.figures, _RATIO.key: row.figures[layout.compared] / first})
        for row in rows
    ]


def format_calls(calls: Sequence[Sequence[Row]]) -> str:
    """A line for each of a replay's distinct calls, given one row for each backend."""
    first, *others = (row.backend for row in calls[0])
    heading = ["Call", "Type", "Ranks", "Bytes", "Count", *(f"{b}(us)" for b in (first, *others))]
    lines = [heading + [f"Gain:{other}" for other in others]]
    for rows in calls:
        counts = [f"{rows[0].figures[key]:.0f}" for key in ("ranks", "bytes", "calls")]
        times = [row.figures["us"] for row in rows]
        gains = [f"{time / times[0]:.2f}x" for time in times[1:]]
        names = [rows[0].collective, rows[0].dtype or "-"]
        lines.append([*names, *counts, *(f"{time:.1f}" for time in times), *gains])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    aligns = [str.ljust] * 2 + [str.rjust] * (len(widths) - 2)
    cells = (zip(aligns, line, widths, strict=True) for line in lines)
    return "\n".join("  ".join(align(text, n) for align, text, n in line) for line in cells)


def format_heading(layout: Layout, row: Row, label_width: int) -> str:
    columns = _columns(layout, row)
    return _line(layout.prefix, label_width, [column.heading for column in columns], columns)


def format_row(layout: Layout, row: Row, label_width: int) -> str:
    columns = _columns(layout, row)
    cells = [f"{row.figures[column.key]:.{column.decimals}f}" for column in columns]
    return _line(label(layout, row), label_width, cells, columns)


def label(layout: Layout, row: Row) -> str:
    """Among several, the backend is named where PARAM puts its --tag."""
    tag = row.backend if _RATIO.key in row.figures else ""
    return "-".join(filter(None, [layout.prefix, row.collective, row.dtype, tag]))


def _columns(layout: Layout, row: Row) -> list[Column]:
    return [column for column in (*layout.columns, _RATIO) if column.key in row.figures]


def _line(start: str, width: int, cells: Sequence[str], columns: Sequence[Column]) -> str:
    pairs = zip(cells, columns, strict=True)
    padded = (cell.rjust(max(len(column.heading), 9)) for cell, column in pairs)
    return "  ".join([start.ljust(width), *padded])
