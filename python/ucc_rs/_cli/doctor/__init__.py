"""Show the versions, the state of the shim, the network libraries and the route for GPUs.

As `torchrun ... -m ucc_rs doctor` it does so for every host, then tries every pair of hosts and
prints each link's route, latency and bandwidth. The status is 1 if something does not work.
"""

import argparse

from ..counts import duration
from ..errors import CommandError
from ..launcher import read_launcher


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--timeout",
        type=duration,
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
