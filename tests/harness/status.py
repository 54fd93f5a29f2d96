"""Runs `ucc-rs status` on a host of a test's own, where it sees no other test's ranks."""

import json
import re
import time

from harness.commands import UCC_RS, run

STALL = re.compile(r"stalled for \d+ s: (.*)\. The job goes on")


def until(find, seconds=60):
    """The first true result of `find`."""
    deadline = time.monotonic() + seconds
    while not (found := find()):
        assert time.monotonic() < deadline, f"waited {seconds} s in vain"
        time.sleep(0.1)
    return found


def status(host, *flags):
    """The text. With no `host`, that of the host on which this rank runs."""
    words = [UCC_RS, "status", *flags]
    return run(*(host.command(*words) if host else words)).stdout


def status_json(host, *flags):
    return json.loads(status(host, "--json", *flags))


def hung_job(host, *flags, waiting):
    """The host's only job, once so many ranks are said to be held up."""

    def look():
        jobs = status_json(host, *flags)["jobs"]
        held_up = {rank for job in jobs for cause in job["causes"] for rank in cause["waiting"]}
        return len(jobs) == 1 and len(held_up) == waiting and jobs[0]

    return until(look)


def stack_reports(output, rank, occasion):
    """What follows each of this rank's lines about the stall or the timeout."""
    words = {"stall": "holds up the job", "timeout": "is missing from a call that has timed out"}
    pattern = rf"rank {rank} \([^)]*\) {words[occasion]}\.\n((?:(?:Thread|No stack|  ).*\n?)+)"
    return re.findall(pattern, output)
