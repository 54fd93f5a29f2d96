"""The result tables, in Markdown, and the plot."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import geometric_mean, median

from .cases import COMPARED, COPY, HALF_PRECISION, KIB, MIB, SIZES, SMALLEST_TARGET, Case, Row
from .libraries import OURS

# Microseconds, by case, library and round.
Times = Mapping[Case, Mapping[str, Sequence[float]]]


def format_size(size: int) -> str:
    unit, name = next(pair for pair in ((MIB, "MiB"), (KIB, "KiB"), (1, "B")) if size >= pair[0])
    return f"{size / unit:g} {name}"


def format_time(microseconds: float) -> str:
    return f"{microseconds:,.{2 if microseconds < 10 else 1 if microseconds < 100 else 0}f}"


def _ratio(above: Sequence[float], below: Sequence[float]) -> float:
    """Compares round by round, since the machine's speed differs between rounds."""
    return median(a / b for a, b in zip(above, below, strict=True))


def _verdict(target: tuple[float, float], ratios: Mapping[int, float]) -> str:
    """The target, and which parts of it are missed."""
    least = {size: SMALLEST_TARGET if size <= SIZES[0] else target[1] for size in ratios}
    missed = ["the mean"] * (geometric_mean(ratios.values()) < target[0])
    missed += [format_size(size) for size, ratio in ratios.items() if ratio < least[size]]
    return f"{target[0]}, {target[1]}: " + (f"missed {', '.join(missed)}" if missed else "met")


def format_table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (head, *rows)]
    return "\n".join([lines[0], "|---|" + "--:|" * (len(head) - 1), *lines[1:]])


class Report:
    def __init__(self, times: Times) -> None:
        self._times = times
        self._sizes = sorted({case.bytes for case in times})

    def _cases(self, row: Row) -> dict[int, Case]:
        cases = {size: row.case(size) for size in self._sizes}
        return {size: case for size, case in cases.items() if case and case in self._times}

    def _line(self, title: str, texts: Mapping[int, str]) -> list[str]:
        return [title, *(texts.get(size, "") for size in self._sizes)]

    def _head(self, title: str) -> list[str]:
        return [title, *map(format_size, self._sizes)]

    def _speed_ups(self, row: Row) -> dict[int, float]:
        """Ours against the fastest other library, for each size."""
        speed_ups = {}
        for size, case in self._cases(row).items():
            others = [time for name, time in self._times[case.plain()].items() if name != OURS]
            if others:
                speed_ups[size] = min(_ratio(other, self._times[case][OURS]) for other in others)
        return speed_ups

    def speed_ups(self, with_targets: bool) -> str:
        lines = []
        for row in COMPARED:
            if ratios := self._speed_ups(row):
                mean = geometric_mean(ratios.values())
                texts = {s: f"{r:.2f}" if r >= 1 else f"**{r:.2f}**" for s, r in ratios.items()}
                target = _verdict(row.target, ratios) if with_targets and row.target else ""
                lines.append([*self._line(row.title, texts), f"{mean:.2f}", target])
        return format_table([*self._head("Speed-up"), "Mean", "Target: mean, worst"], lines)

    def times(self) -> str:
        lines = []
        for row in (*COMPARED, *HALF_PRECISION, COPY):
            cases = self._cases(row)
            for name in next((self._times[case] for case in cases.values()), {}):
                texts = {
                    size: format_time(median(self._times[case][name]))
                    for size, case in cases.items()
                }
                lines.append(
                    self._line(row.title if row == COPY else f"{row.title}: {name}", texts)
                )
        return format_table(self._head("µs"), lines)

    def multiples(self, title: str, rows: Iterable[Row], base: Row) -> str:
        """Our time in each of `rows`, divided by that in `base`."""
        bases = {size: self._times[case][OURS] for size, case in self._cases(base).items()}
        lines = []
        for row in rows:
            ours = {size: self._times[case][OURS] for size, case in self._cases(row).items()}
            ratios = {size: _ratio(ours[size], bases[size]) for size in ours.keys() & bases}
            if ratios:
                lines.append(self._line(row.title, {s: f"{r:.2f}" for s, r in ratios.items()}))
        return format_table(self._head(title), lines)

    def plot(self, path: Path, title: str) -> None:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(8, 4), layout="constrained")
        axes = figure.add_subplot(title=title, ylabel="Speed-up over the fastest rival")
        for row in COMPARED:
            if row.target and (ratios := self._speed_ups(row)):
                positions = [self._sizes.index(size) for size in ratios]
                axes.plot(positions, list(ratios.values()), marker="o", label=row.title)
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set_yscale("log", base=2)
        axes.yaxis.set_major_formatter("{x:g}")
        axes.set_xticks(range(len(self._sizes)), [format_size(size) for size in self._sizes])
        figure.legend(loc="outside right center", frameon=False)
        figure.savefig(path, dpi=100)
