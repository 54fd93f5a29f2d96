"""The benchmark's flags."""

import argparse
import os
from collections.abc import Callable, Collection, Mapping

from ..errors import CommandError
from ..launcher import Launcher
from .sizes import format_size, parse_size
from .sweep import COLLECTIVES, DTYPES, Sweep, list_cases

_DEFAULT_RANKS = 2
# An input, an output, and as much again for the backend's own copies.
_BUFFERS_PER_RANK = 4
_DTYPE_ALIASES = {
    "float": "float32",
    "double": "float64",
    "half": "float16",
    "char": "int8",
    "byte": "uint8",
    "short": "int16",
    "int": "int32",
    "long": "int64",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--np", type=_at_least(1), metavar="N", help=f"ranks to start (default: {_DEFAULT_RANKS})")
    add(
        "--backend",
        type=_names(),
        default="ucc_rs,gloo",
        metavar="LIST",
        help="backends, separated by commas; the others are compared with the first "
        "(default: %(default)s)",
    )
    add(
        "--collective",
        type=_names(COLLECTIVES),
        default="all_reduce",
        metavar="LIST",
        help=f"any of {', '.join(COLLECTIVES)} (default: %(default)s). The _base and _single forms "
        "pass one tensor where the others pass a list. In send_recv each even rank sends to the "
        "next rank",
    )
    add(
        "--data-types",
        type=_names(DTYPES, _DTYPE_ALIASES),
        default="float32",
        metavar="LIST",
        help=f"any of {', '.join(DTYPES)} (default: %(default)s)",
    )
    add(
        "--b",
        type=parse_size,
        default="8",
        metavar="SIZE",
        help="first size in bytes of a rank's larger buffer, such as 8, 64k or 1MiB "
        "(default: %(default)s)",
    )
    add(
        "--e",
        type=parse_size,
        default="128M",
        metavar="SIZE",
        help="upper limit of the size (default: %(default)s)",
    )
    add(
        "--f",
        type=_at_least(2),
        default=2,
        metavar="N",
        help="factor from each size to the next (default: %(default)s)",
    )
    automatic = "for each size and backend (default: by the time that a call takes)"
    add("--n", type=_at_least(1), metavar="N", help=f"timed calls {automatic}")
    add("--w", type=_at_least(0), metavar="N", help=f"warm-up calls {automatic}")


def read_flags(flags: argparse.Namespace, launcher: Launcher | None) -> Sweep:
    """Check the flags against each other and against this machine."""
    if launcher is None:
        ranks = local_ranks = flags.np or _DEFAULT_RANKS
    elif flags.np is None:
        ranks, local_ranks = launcher.size, launcher.local_size
    else:
        raise CommandError("RANK is set, so a launcher has started the ranks. Leave out --np.")
    if ranks == 1 and "send_recv" in flags.collective:
        raise CommandError("--collective send_recv needs --np 2 or more")
    if flags.b > flags.e:
        raise CommandError(
            f"--b ({format_size(flags.b)}) is larger than --e ({format_size(flags.e)})"
        )
    sizes = [flags.b]
    while sizes[-1] * flags.f <= flags.e:
        sizes.append(sizes[-1] * flags.f)
    cases = list_cases(flags.collective, flags.data_types, sizes, ranks)

    largest = max(case.size for case in cases)
    needed = largest * _BUFFERS_PER_RANK * local_ranks
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > memory:
        raise CommandError(
            f"--e is too large: {format_size(largest)} on {local_ranks} ranks can take "
            f"{needed >> 20} MiB of memory, and this machine has {memory >> 20} MiB"
        )
    return Sweep(ranks, cases, timed_calls=flags.n, warmup_calls=flags.w)


def _at_least(lowest: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < lowest:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {lowest} up")
        return int(text)

    return parse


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
        return names

    return parse
