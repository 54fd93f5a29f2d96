"""Runs the tests on GPUs, the most important first, and writes the results after each."""

import os
import re
import sys
from collections import Counter
from collections.abc import Generator
from pathlib import Path

from ..part import ROOT, need, quoted, settings, write

need("pytest", "pytest_timeout", "cloudpickle")

import pytest  # noqa: E402

# Tests whose names hold these come first, in this order.
FIRST = ("beside_nccl", "does_not_block_the_host", "during_a_capture", "tests/gpu/")
# The suite runs all of them on the stand-in anyway. These share one job, and have no deadline.
ON_THE_STAND_IN = "2gpus-cuda_ipc and (describe_names_the_route or on_two_devices_are_refused)"
FAILURES_IN_FULL = 8


def priority(name: str) -> int:
    return next((place for place, word in enumerate(FIRST) if word in name), len(FIRST))


class Progress:
    """A pytest plugin."""

    def __init__(self) -> None:
        self._total = 0
        self._outcomes: dict[str, str] = {}
        self._failures: dict[str, str] = {}
        self._skips: Counter[str] = Counter()

    # Around the other plugins, so that this order is the final one.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None]:
        yield
        items.sort(key=lambda item: priority(item.nodeid))
        self._total = len(items)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._failures[report.nodeid] = report.longreprtext

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._write(f"It was ended during `{nodeid}`.")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._outcomes[report.nodeid] = report.outcome
        if report.failed:
            self._failures[report.nodeid] = report.longreprtext
        elif report.skipped and isinstance(report.longrepr, tuple):
            self._skips[report.longrepr[2]] += 1

    def pytest_sessionfinish(self) -> None:
        self._write("")

    def _write(self, ending: str) -> None:
        counts = Counter(self._outcomes.values())
        counts["not run"] = self._total - len(self._outcomes)
        summary = ", ".join(f"{count} {outcome}" for outcome, count in counts.items() if count)
        paragraphs = [f"Of {self._total} tests: {summary}.", ending]
        paragraphs += [f"{reason} ({count} tests)" for reason, count in self._skips.items()]
        for index, (name, text) in enumerate(self._failures.items()):
            paragraphs += [f"`{name}` failed:", quoted(text, 40 if index < FAILURES_IN_FULL else 2)]
        write(*paragraphs)


def files_with_gpu_tests() -> list[Path]:
    """The other files import packages that the GPU tests do not need."""
    files = sorted((ROOT / "tests").rglob("test_*.py"))
    return [
        path for path in files if re.search(r"mark\.(gpus|every_device|routes)", path.read_text())
    ]


def main() -> int:
    # A machine's other plugins could reorder or repeat the tests.
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    flags = ["-p", "pytest_timeout", "-p", "no:cacheprovider", "--continue-on-collection-errors"]
    flags += ["--basetemp", str(settings().scratch / "pytest")]
    flags += ["-k", ON_THE_STAND_IN] if settings().is_stand_in else ["--cuda"]
    return pytest.main([*flags, *map(str, files_with_gpu_tests())], plugins=[Progress()])


if __name__ == "__main__":
    sys.exit(main())
