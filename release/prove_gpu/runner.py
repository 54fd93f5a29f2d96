"""Runs each part within its time limit, and ends every process that the part leaves."""

import ctypes
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from .part import ROOT, SECTION_VARIABLE, SKIPPED
from .report import Outcome, Report, Status

_PR_SET_CHILD_SUBREAPER = 36
# A process that is stuck in a driver may outlast SIGKILL, and must not hold up the next part.
_KILL_SECONDS = 5


@dataclass(frozen=True)
class Part:
    title: str
    command: Sequence[str]
    seconds: float
    is_needed_by_later_parts: bool = False


def run_parts(parts: Sequence[Part], total_seconds: float, report: Report) -> list[Status]:
    """The caller must have no children of its own, as they would be taken for a part's."""
    deadline = time.monotonic() + total_seconds
    # Orphans become our children, so those that have left the part's process group are found too.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    statuses = []
    for part in parts:
        print(f"==> {part.title}", flush=True)
        seconds = min(part.seconds, deadline - time.monotonic())
        if seconds > 0:
            outcome = _run(part.command, seconds)
        else:
            outcome = Outcome(Status.TIMED_OUT, 0, "No time was left to start it.", "")
        report.add(part.title, outcome)
        statuses.append(outcome.status)
        print(f"{outcome.seconds:5.0f} s  {outcome.status.value.strip('*')}")
        if outcome.status is not Status.PASSED:
            print(outcome.section, *outcome.output.splitlines()[-40:], sep="\n", flush=True)
            if part.is_needed_by_later_parts:
                break
    return statuses


def _run(command: Sequence[str], seconds: float) -> Outcome:
    start = time.monotonic()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        section, output = Path(folder, "section"), Path(folder, "output")
        section.touch()
        with output.open("w") as file:
            process = subprocess.Popen(
                command,
                cwd=ROOT,
                env={**os.environ, SECTION_VARIABLE: str(section)},
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        try:
            code = process.wait(seconds)
            status = {0: Status.PASSED, SKIPPED: Status.SKIPPED}.get(code, Status.FAILED)
        except subprocess.TimeoutExpired:
            status = Status.TIMED_OUT
        finally:
            _kill_descendants(process.pid)
            process.poll()
        texts = (path.read_text(errors="replace") for path in (section, output))
        return Outcome(status, time.monotonic() - start, *texts)


def _kill_descendants(group: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)
    deadline = time.monotonic() + _KILL_SECONDS
    while (children := _children()) and time.monotonic() < deadline:
        for pid in children:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, os.WNOHANG)
        time.sleep(0.01)


def _children() -> list[int]:
    children = []
    for folder in Path("/proc").iterdir():
        if folder.name.isdigit():
            with suppress(OSError):
                _state, parent, *_ = (folder / "stat").read_bytes().rpartition(b")")[2].split()
                if int(parent) == os.getpid():
                    children.append(int(folder.name))
    return children
