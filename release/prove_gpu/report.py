"""The report in Markdown, which is written again whenever a part ends."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from enum import Enum
from pathlib import Path

from .part import quoted, table

_OUTPUT_LINES = 120
_SIMULATED = (
    "**This run is simulated.** It used the fake device of the tests, and no GPU, CUDA or NCCL. "
    "It shows that the checks run, and its times say nothing about a GPU."
)


class Status(Enum):
    PASSED = "passed"
    SKIPPED = "skipped"
    FAILED = "**failed**"
    TIMED_OUT = "**timed out**"


@dataclass(frozen=True)
class Outcome:
    status: Status
    seconds: float
    section: str
    output: str


class Report:
    def __init__(self, path: Path, titles: Sequence[str], *, is_simulated: bool) -> None:
        self._path = path
        self._outcomes: dict[str, Outcome | None] = dict.fromkeys(titles)
        self._head = [f"# ucc_rs on GPUs, {datetime.now().astimezone():%Y-%m-%d %H:%M %Z}"]
        self._head += [_SIMULATED] * is_simulated
        path.parent.mkdir(parents=True, exist_ok=True)
        self._write()

    def add(self, title: str, outcome: Outcome) -> None:
        self._outcomes[title] = outcome
        self._write()

    def _write(self) -> None:
        rows, sections = [], []
        for title, outcome in self._outcomes.items():
            if outcome is None:
                rows.append([title, "not finished", ""])
                continue
            reason = f": {outcome.section}" if outcome.status is Status.SKIPPED else ""
            rows.append([title, outcome.status.value + reason, f"{outcome.seconds:.0f}"])
            sections += [f"## {title}", outcome.section]
            if outcome.status in (Status.FAILED, Status.TIMED_OUT):
                sections += ["Its output ended with:", quoted(outcome.output, _OUTPUT_LINES)]
        paragraphs = [*self._head, table(["Part", "Result", "Seconds"], rows), *sections]
        self._path.write_text("\n\n".join(filter(None, paragraphs)) + "\n")
