"""Run your checkout of PARAM's comms benchmark (facebookresearch/param), unchanged, on ucc_rs.

It starts its own ranks, or runs under torchrun, srun or mpirun. What follows `--` goes to PARAM's
comms.py, as in `ucc-rs param ~/param -- --collective all_reduce --b 8 --e 1M --z 1`.
"""

import argparse
import importlib
import os
import runpy
import socket
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path

from .._registration import NAME
from .build import prepare_shim
from .counts import at_least
from .errors import CommandError
from .launcher import Launcher, count_ranks, read_launcher

_SCRIPT = Path("train/comms/pt/comms.py")
# PARAM imports itself by this name, whatever its folder is called.
_PACKAGE = "param_bench"
_MODULES = f"{_PACKAGE}.train.comms.pt"
# PARAM reads MPI's variables before these, even when they come from an outer launcher.
_OVERRIDDEN_BY = {
    "RANK": ("MV2_COMM_WORLD_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK"),
    "WORLD_SIZE": ("MV2_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] [--np N] PATH [-- ARGS ...]"
    parser.add_argument("--np", type=at_least(1), metavar="N", help="ranks to start (default: 2)")
    parser.add_argument("path", type=Path, metavar="PATH", help="the checkout, or its comms.py")
    # With "*", older Pythons would match no ARGS when --np comes between PATH and them.
    rest = parser.add_argument("args", nargs="+", default=[], metavar="ARGS", help="for comms.py")
    rest.required = False


def run(arguments: argparse.Namespace) -> None:
    checkout = _find_checkout(arguments.path)
    launcher = read_launcher()
    ranks, _ = count_ranks(launcher, arguments.np)

    from .launch import fork_ranks

    prepare_shim()
    if launcher is not None:
        _run_param(checkout, arguments.args, launcher)
        return
    # PARAM makes its own store, and can only be told a port.
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def run_rank(rank: int, _folder: Path) -> None:
        own = Launcher("ucc-rs", rank, ranks, rank, ranks, 0, 1, rank == 0, "127.0.0.1", port)
        _run_param(checkout, arguments.args, own)

    fork_ranks(ranks, run_rank)


def _find_checkout(path: Path) -> Path:
    whole = path.absolute()
    if os.path.exists(whole):  # noqa: PTH110 (Path.exists raises for a name that is too long)
        for folder in (whole, *whole.parents):
            if os.path.isfile(folder / _SCRIPT):  # noqa: PTH113
                return folder
    raise CommandError(
        f"{str(path)!r} is not a checkout of facebookresearch/param: it has no {_SCRIPT}"
    )


def _run_param(checkout: Path, param_args: Sequence[str], launcher: Launcher) -> None:
    import torch.distributed as dist

    variables = launcher.variables() | {"LOCAL_SIZE": str(launcher.local_size)}
    os.environ.update(variables)
    for name, others in _OVERRIDDEN_BY.items():
        os.environ.update({other: variables[name] for other in others if other in os.environ})
    sys.dont_write_bytecode = True
    spec = ModuleSpec(_PACKAGE, None, is_package=True)
    spec.submodule_search_locations = [str(checkout)]
    sys.modules[_PACKAGE] = module_from_spec(spec)
    # A later --backend wins, so the same command can time another backend for comparison.
    sys.argv = [str(checkout / _SCRIPT), "--backend", NAME, *param_args]
    try:
        backends = importlib.import_module(f"{_MODULES}.pytorch_backend_utils")
        if not hasattr(backends, "supportedC10dBackends"):
            raise CommandError(f"the PARAM in {checkout} has no supportedC10dBackends. Update it.")
        backends.supportedC10dBackends.append(NAME)
        runpy.run_module(f"{_MODULES}.comms", run_name="__main__")
    except ModuleNotFoundError as error:
        raise CommandError(f"PARAM needs the module {error.name}, which is missing") from error
    if dist.is_initialized():
        dist.destroy_process_group()
