"""The files of --json, --csv and --plot."""

import csv
import json
from collections.abc import Mapping, Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import torch.distributed as dist

from ..errors import CommandError
from .job import Job
from .machine import describe_machine, library_versions
from .table import Row

# Raise it when a field is removed or changes its meaning, but not when one is added.
_VERSION = 1


def describe_run(job: Job, backends: Sequence[str]) -> dict[str, Any]:
    """All of the JSON file but its results. Every rank must call this."""
    sweep = job.sweep
    machines: list[object] = [None] * sweep.ranks
    dist.all_gather_object(machines, describe_machine())
    return {
        "format": "ucc-rs bench",
        "version": _VERSION,
        "time": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "mode": job.mode,
        "machines": list({str(machine): machine for machine in machines}.values()),
        "libraries": library_versions(),
        "settings": {
            "ranks": sweep.ranks,
            "backends": backends,
            "device": sweep.device,
            "shared": sweep.shared,
            "blocking": sweep.blocking,
            "checked": sweep.checks,
            "timed_calls": sweep.timed_calls,
            "warmup_calls": sweep.warmup_calls,
            "multi_comms": sweep.group_count,
            "root": max((case.root for case in sweep.cases), default=None),
            "pt2pt": sweep.pt2pt,
            "window": sweep.window if sweep.pt2pt else None,
            "trace": str(job.schedule.path) if job.schedule else None,
            "trace_notes": list(job.schedule.notes) if job.schedule else None,
        },
    }


def save(job: Job, run: Mapping[str, Any], rows: Sequence[Row], calls: Sequence[Row]) -> None:
    """`calls` are a replay's. If one file cannot be written, the others still are."""
    records = list(map(_record, rows))
    whole = {**run, "results": records} | ({"calls": list(map(_record, calls))} if calls else {})
    problems = []
    for flag, path in job.files.items():
        try:
            if flag == "json":
                path.write_text(json.dumps(whole, indent=2) + "\n", "utf-8")
            elif flag == "csv":
                _write_csv(path, [{"version": _VERSION, **record} for record in records])
            else:
                from .plot import plot

                plot(run, rows, calls, path)
        except OSError as error:
            problems.append(f"--{flag}: cannot write {str(path)!r}: {error.strerror}")
    if problems:
        raise CommandError("; ".join(problems))


def _record(row: Row) -> dict[str, object]:
    return {"backend": row.backend, "collective": row.collective, "dtype": row.dtype, **row.figures}


def _write_csv(path: Path, records: Sequence[Mapping[str, object]]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(records[0]))
        writer.writeheader()
        writer.writerows(records)
