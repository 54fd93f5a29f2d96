"""Parses each flag of the benchmark. `job.py` checks them against each other.

A flag that some mode does not use defaults to None, so that passing it there is an error.
"""

import argparse
import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from ..counts import at_least
from .sizes import parse_size
from .sweep import COLLECTIVES, DTYPE_ALIASES, DTYPES

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("where").add_argument
    add("--np", type=at_least(1), metavar="N", help="ranks to start (default: 2, or a trace's)")
    add(
        "--backend",
        type=_names(),
        default="ucc_rs,gloo",
        metavar="LIST",
        help="backends, separated by commas; the others are compared with the first "
        "(default: %(default)s)",
    )
    add(
        "--device",
        type=str.lower,
        choices=["cpu", "cuda", "rocm", "xpu"],
        default="cpu",
        help="where the tensors are (default: %(default)s)",
    )
    add("--shared", action="store_true", help="take the tensors from ucc_rs.empty")
    add(
        "--multi-comms",
        type=at_least(1),
        metavar="N",
        help="run N groups at once, with rank r in group r mod N (default: 1)",
    )

    add = parser.add_argument_group("what").add_argument
    add(
        "--collective",
        type=_names(COLLECTIVES),
        metavar="LIST",
        help=f"any of {', '.join(COLLECTIVES)} (default: all_reduce)",
    )
    add(
        "--data-types",
        type=_names(DTYPES, DTYPE_ALIASES),
        metavar="LIST",
        help=f"any of {', '.join(DTYPES)} (default: float32)",
    )
    add(
        "--b",
        type=parse_size,
        metavar="SIZE",
        help="first size in bytes of a rank's larger buffer, such as 8, 64k or 1MiB (default: 8)",
    )
    add(
        "--e",
        type=parse_size,
        metavar="SIZE",
        help="upper limit of the size (default: 128M, and 4M with --pt2pt)",
    )
    add("--f", type=at_least(2), metavar="N", help="factor from each size to the next (default: 2)")
    add(
        "--ss",
        type=lambda text: sorted({parse_size(size) for size in text.split(",")}),
        metavar="LIST",
        help="sizes, separated by commas, in place of --b, --e and --f",
    )
    add("--root", type=at_least(0), metavar="RANK", help="within its group (default: 0)")

    add = parser.add_argument_group("how").add_argument
    automatic = "for each size and backend (default: by the time that a call takes)"
    add("--n", type=at_least(1), metavar="N", help=f"timed calls or replays {automatic}")
    add("--w", type=at_least(0), metavar="N", help=f"warm-up calls or replays {automatic}")
    add(
        "--z",
        type=int,
        choices=[0, 1],
        help="1 waits for each call, 0 posts several first (default: 1, and 0 for a trace "
        "in PARAM's format)",
    )
    add("--c", type=int, choices=[0, 1], default=1, help="check results (default: %(default)s)")

    add = parser.add_argument_group("other measurements").add_argument
    add(
        "--pt2pt",
        choices=["one2one", "pairwise"],
        help="latency and bandwidth of messages: from rank 0 to rank 1, or from each rank of the "
        "first half to one of the second",
    )
    add(
        "--window",
        type=at_least(1),
        metavar="N",
        help="messages in flight in --pt2pt's bandwidth tests (default: 100)",
    )
    add(
        "--overlap",
        action="store_true",
        default=None,
        help="how much of an async collective hides behind a matrix product",
    )
    add(
        "--replay",
        type=Path,
        metavar="F",
        help="a folder or a tar file with each rank's trace, or one file for all ranks: from "
        "torch.profiler, an execution trace, or in PARAM's basic format",
    )

    add = parser.add_argument_group("files to save").add_argument
    add("--json", type=_output, metavar="F", help="the results, settings, machines and versions")
    add("--csv", type=_output, metavar="F", help="the results")
    add("--plot", type=_plot_file, metavar="F.png", help=f"a plot ({', '.join(_PLOT_SUFFIXES)})")


def _names(
    known: Collection[str] | None = None, aliases: Mapping[str, str] | None = None
) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = [name.strip().lower() for name in text.split(",")]
        names = [(aliases or {}).get(name, name) for name in names]
        for name in names:
            if not name:
                raise argparse.ArgumentTypeError(f"{text!r} has an empty name")
            if known is not None and name not in known:
                raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(known)}")
        return list(dict.fromkeys(names))

    return parse


def _output(text: str) -> Path:
    if not text or text.endswith(os.sep):
        raise argparse.ArgumentTypeError(f"{text!r} is not the name of a file")
    return Path(text)


def _plot_file(text: str) -> Path:
    if Path(text).suffix.lower() not in _PLOT_SUFFIXES:
        raise argparse.ArgumentTypeError(f"{text!r} must end in one of {', '.join(_PLOT_SUFFIXES)}")
    return _output(text)
