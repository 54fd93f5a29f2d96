"""Draw this machine's packages, NUMA nodes, L3 regions, cores, GPUs and NICs, and say which GPU
and NIC are nearest to the cores that a process runs on.
"""

import argparse
import os
import signal
import sys

from ..topology._machine import has_process, read_view, with_plan
from .errors import CommandError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--pid", type=int, metavar="N", help="look at another process")
    where.add_argument(
        "--from",
        dest="source",
        metavar="PATH",
        help="read a sysfs root, an hwloc XML file or the output of --json, not this machine",
    )
    parser.add_argument("--cpus", metavar="LIST", help="suppose a job on these CPUs, as in 41-47")
    parser.add_argument(
        "--plan", type=int, metavar="N", help="show what `exec --bind` gives to N local ranks"
    )
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--brief", action="store_true", help="leave the tree out, as under srun")
    form.add_argument("--json", action="store_true", help="print everything as JSON")
    parser.add_argument("--svg", metavar="FILE", help="also draw the machine and the ranks on it")


def run(arguments: argparse.Namespace) -> None:
    try:
        view = with_plan(read_view(arguments.source, arguments.pid, arguments.cpus), arguments.plan)
    except ValueError as error:
        raise CommandError(str(error)) from error
    if arguments.svg is not None:
        _save_svg(view.svg(), arguments.svg, arguments.source)

    if arguments.source is not None and arguments.plan is not None:
        is_about_process = False
    else:
        is_about_process = arguments.brief or has_process(view, arguments.source, arguments.cpus)
    if is_about_process:
        pid = arguments.pid or os.getpid()
        tree, summary = view.tree(), view.summary(pid)
        warnings = [f"warning for PID {pid}: {warning}" for warning in view.warnings()]
    else:
        tree, summary = view.machine_tree(), ""
        warnings = [f"warning: {warning}" for warning in view.plan_warnings()]
    blocks = ["" if arguments.brief else tree, summary, view.plan_table()]
    text = view.to_json() if arguments.json else "\n\n".join(filter(None, blocks))
    # End quietly when the reader, such as `head`, closes the pipe.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    # The text goes out in one write, so that ranks on one terminal do not mix their lines.
    try:
        with open(sys.stdout.fileno(), "wb", closefd=False) as output:
            output.write(f"{text}\n".encode())
    except OSError as error:
        raise CommandError(f"cannot write the output: {error.strerror}") from error
    if not arguments.json:
        for warning in warnings:
            sys.stderr.write(f"ucc-rs topo: {warning}\n")


def _save_svg(svg: str, name: str, source: str | None) -> None:
    from pathlib import Path

    path = Path(name)
    try:
        if source is not None and path.exists() and path.samefile(source):
            raise CommandError(f"--svg would overwrite {name!r}, which --from reads")
        path.write_text(svg, encoding="utf-8")
    except OSError as error:
        raise CommandError(f"cannot write {name!r}: {error.strerror}") from error
