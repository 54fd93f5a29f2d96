"""What a part learns from the runner, and how it answers."""

import importlib.util
import json
import os
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

ROOT = Path(__file__).resolve().parents[2]
# Names the file that becomes the part's section of the report.
SECTION_VARIABLE = "PROVE_GPU_SECTION"
# The exit status of a skipped part, as in Automake.
SKIPPED = 77
CARRY_WHEELS = "Run `make prove-gpu-wheels` where there is a network, and bring `dist` along."
_SETTINGS_VARIABLE = "PROVE_GPU_SETTINGS"


@dataclass(frozen=True)
class Settings:
    scratch: Path
    is_stand_in: bool
    may_use_namespaces: bool

    @property
    def site(self) -> Path:
        """Where wheels are unpacked. It is on every part's PYTHONPATH."""
        return self.scratch / "site"

    @property
    def slowdown(self) -> int:
        """Multiplies time limits. The stand-in is compiled first, and in CI it shares the cores."""
        return 3 if self.is_stand_in else 1

    def as_environment(self) -> dict[str, str]:
        fields = [str(self.scratch), self.is_stand_in, self.may_use_namespaces]
        return {_SETTINGS_VARIABLE: json.dumps(fields)}


def settings() -> Settings:
    scratch, *switches = json.loads(os.environ[_SETTINGS_VARIABLE])
    return Settings(Path(scratch), *switches)


def write(*paragraphs: str) -> None:
    """Replaces this part's section. What was written last is kept if the part is ended."""
    section = Path(os.environ[SECTION_VARIABLE])
    draft = section.with_suffix(".draft")
    draft.write_text("\n\n".join(filter(None, paragraphs)))
    draft.replace(section)


def skip(reason: str) -> NoReturn:
    write(reason)
    sys.exit(SKIPPED)


def need(*modules: str) -> None:
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        skip(f"Not installed: {', '.join(missing)}. {CARRY_WHEELS}")


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [head, ["---"] * len(head), *rows]
    cells = ((" ".join(cell.replace("|", r"\|").split()) for cell in line) for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def quoted(output: str, lines: int) -> str:
    """The end of a program's output, as a block of code."""
    return "\n".join(["````", *(line[:300] for line in output.splitlines()[-lines:]), "````"])
