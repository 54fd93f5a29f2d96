"""How long `ucc-rs status` takes on a job that hangs, from its start to its exit."""

import os
import signal
import sys
import tempfile
import time
from pathlib import Path

from harness.hosts import Network
from harness.paths import TESTS
from harness.status import hung_job, status, until
from harness.torchrun import started

# The faults of the job, and how many ranks each holds up.
FAULTS = {"skipped_call": 3, "stopped_rank": 3, "stopped_and_gil": 2}
RUNS = 10


def worst_seconds(counts: list[int], fault: str) -> list[float]:
    """Without and with the stacks."""
    with tempfile.TemporaryDirectory() as name, Network(len(counts)) as network:
        folder, host = Path(name), network.hosts[0]
        with started(network, counts, str(TESTS / "debugging/faulty_job.py"), fault, name, "600"):
            until(lambda: len(list(folder.glob("ready-*"))) == sum(counts), seconds=240)
            hung_job(host, waiting=FAULTS[fault])

            def seconds(*flags: str) -> float:
                start = time.monotonic()
                status(host, *flags)
                return time.monotonic() - start

            worst = [max(seconds(*flags) for _ in range(RUNS)) for flags in ([], ["--stacks"])]
            (folder / "go").touch()
            os.kill(int((folder / "pid-2").read_text()), signal.SIGCONT)
            return worst


def main() -> None:
    print("| Fault | Hosts | Seconds | With --stacks |\n|---|--:|--:|--:|")
    for fault in FAULTS:
        for counts in ([4], [2, 2]):
            plain, with_stacks = worst_seconds(counts, fault)
            print(f"| {fault} | {len(counts)} | {plain:.2f} | {with_stacks:.2f} |")
            sys.stdout.flush()


if __name__ == "__main__":
    main()
