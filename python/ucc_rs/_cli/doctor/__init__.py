"""Show the versions, the state of the shim, the network libraries and the route for GPUs.

As `torchrun ... -m ucc_rs doctor` it does so for every host, then tries every pair of hosts and
prints each link's route, latency and bandwidth. The status is 1 if something does not work.
"""

import argparse
import math

from ..errors import CommandError
from ..launcher import read_launcher


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--timeout",
        type=_seconds,
        default=20.0,
        metavar="SECONDS",
        help="how long to wait for a link that does not answer (default: %(default)s)",
    )


def run(arguments: argparse.Namespace) -> None:
    launcher = read_launcher()
    if launcher is None:
        from .host import examine_host

        text, problems = examine_host(build_shim=False)
    elif launcher.is_first_on_host:
        from .cluster import examine_cluster

        text, problems = examine_cluster(launcher, arguments.timeout)
    else:
        return
    if text:
        print(text, flush=True)
    if problems:
        raise CommandError("; ".join(problems))


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 86_400:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds from 0 to 86400")
    return seconds
