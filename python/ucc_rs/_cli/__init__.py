"""The ``ucc-rs`` command.

A subcommand is a module of this package with ``add_arguments(parser)`` and ``run(arguments)``.
Only the chosen one is imported, and none imports PyTorch before it needs it.
"""

import argparse
import importlib
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from .._torch_version import REQUIREMENT, is_too_old
from .errors import CommandError

_SUBCOMMANDS = {
    "bench": "time collectives on ucc_rs and other backends",
    "build": "compile the shim for the installed PyTorch now, rather than on first use",
    "demo": "train a small transformer on ucc_rs and on Gloo, and compare them",
    "doctor": "show what ucc_rs finds on this host and, under torchrun, test every link",
    "exec": "run a command on this rank's own cores, with its parallel ranks in the environment",
    "param": "run a checkout of PARAM's comms benchmark on ucc_rs",
    "status": "look inside this user's running jobs: who is stuck, and who is slow",
    "topo": "show this machine's cores, GPUs and NICs, and which are nearest to this process",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\n")


def _require_recent_torch() -> None:
    """Reads the version without importing PyTorch, as our imports fail on an old one."""
    from importlib.metadata import distributions

    found = next(iter(distributions(name="torch")), None)
    if found is not None and is_too_old(found.version):
        raise CommandError(f"ucc_rs cannot use PyTorch {found.version}: {REQUIREMENT}")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    # Scripts would come to rely on abbreviated flags, which a new flag can make ambiguous.
    parser = _Parser(
        prog="ucc-rs", description="Tools of the ucc_rs backend for PyTorch.", allow_abbrev=False
    )
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, summary in _SUBCOMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, allow_abbrev=False)
        if words[:1] == [name]:
            module = importlib.import_module(f"{__name__}.{name}")
            subparser.description = module.__doc__
            subparser.set_defaults(run=module.run)
            module.add_arguments(subparser)
    arguments = parser.parse_args(words)
    if arguments.command is None:
        parser.print_help()
        return 2
    try:
        if arguments.command not in ("exec", "status", "topo"):
            _require_recent_torch()
        arguments.run(arguments)
    except CommandError as error:
        print(f"ucc-rs {arguments.command}: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0
