"""What torchrun, mpirun or srun has told this process."""

import os
import re
import zlib
from dataclasses import dataclass, replace

from .. import _native
from .errors import CommandError

_LOOPBACK = "127.0.0.1"
# Below the range from which Linux picks ports for outgoing connections.
_PORTS = range(20_000, 29_000)
# The ranks of one job agree on these, and two jobs on one host seldom do.
_JOB_NAMES = ("SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE")
# Open MPI sets the first, and MPICH and Intel MPI the second.
_MPI_NAMES = ("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID")


@dataclass(frozen=True)
class Launcher:
    name: str
    rank: int
    size: int
    local_rank: int
    local_size: int
    # If the launcher does not number its hosts, each rank counts as a host of its own.
    host: int
    hosts: int
    is_first_on_host: bool
    master_address: str
    master_port: int

    def variables(self) -> dict[str, str]:
        """The variables that PyTorch's env:// rendezvous reads."""
        return {
            "RANK": str(self.rank),
            "WORLD_SIZE": str(self.size),
            "LOCAL_RANK": str(self.local_rank),
            "MASTER_ADDR": self.master_address,
            "MASTER_PORT": str(self.master_port),
        }


def read_launcher() -> Launcher | None:
    """None if this process was started on its own.

    The innermost launcher counts: srun may start mpirun's daemons, and either may start torchrun.
    """
    if "RANK" in os.environ:
        return _read_torchrun()
    if any(name in os.environ for name in _MPI_NAMES):
        return _read_mpirun()
    # SLURM_PROCID is also set in a batch script, and a step of one task is usually a shell.
    if _number("SLURM_STEP_NUM_TASKS", 1) > 1:
        return _read_srun()
    return None


def count_ranks(launcher: Launcher | None, asked: int | None) -> tuple[int, int]:
    """The ranks of the job and of this host, given the value of --np."""
    if launcher is None:
        return asked or 2, asked or 2
    if asked is not None:
        raise CommandError(f"{launcher.name} has started the ranks already. Leave out --np.")
    return launcher.size, launcher.local_size


def _read_ranks(name: str) -> Launcher:
    """Reads the variables that every launcher sets. Each rank counts as a host of its own."""
    try:
        rank, size, _, (local_rank, local_size) = _native.launch()
    except ValueError as error:
        raise CommandError(str(error)) from error
    address = os.environ.get("MASTER_ADDR") or _LOOPBACK
    return Launcher(
        name, rank, size, local_rank or 0, local_size or 1, rank, size, True, address, _port()
    )


def _with_host(launcher: Launcher, host: int, hosts: int) -> Launcher:
    return replace(launcher, host=host, hosts=hosts, is_first_on_host=launcher.local_rank == 0)


def _read_torchrun() -> Launcher:
    for name in ("WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
        if not os.environ.get(name):
            raise CommandError(f"RANK is set but {name} is not. Use torchrun, or unset RANK.")
    launcher = _read_ranks("the launcher that set RANK")
    if "GROUP_WORLD_SIZE" not in os.environ:
        return launcher
    return _with_host(launcher, _number("GROUP_RANK"), _number("GROUP_WORLD_SIZE"))


def _read_mpirun() -> Launcher:
    launcher = _read_ranks("mpirun")
    if launcher.local_size == launcher.size:
        return _with_host(launcher, 0, 1)
    if not os.environ.get("MASTER_ADDR"):
        raise CommandError(
            "mpirun does not say where rank 0 is. Name its host with `-x MASTER_ADDR=HOST` "
            "(Open MPI) or `-genv MASTER_ADDR HOST` (MPICH, Intel MPI)."
        )
    return launcher


def _read_srun() -> Launcher:
    launcher = _read_ranks("srun")
    if launcher.local_size == launcher.size:
        return _with_host(launcher, 0, 1)
    address = os.environ.get("MASTER_ADDR") or _first_host(_text("SLURM_STEP_NODELIST"))
    launcher = replace(launcher, master_address=address)
    return _with_host(launcher, _number("SLURM_NODEID"), _number("SLURM_STEP_NUM_NODES"))


def _first_host(hosts: str) -> str:
    """The first name in a Slurm host list such as "rack[2-3]n[07-09,12],login"."""
    return re.sub(r"\[(\d+)[^]]*]", r"\1", hosts).partition(",")[0]


def _port() -> int:
    job = " ".join(os.environ.get(name, "") for name in _JOB_NAMES)
    return _number("MASTER_PORT", _PORTS[zlib.crc32(os.fsencode(job)) % len(_PORTS)])


def _text(name: str) -> str:
    if not os.environ.get(name):
        raise CommandError(f"some of a launcher's variables are set, but {name} is not")
    return os.environ[name]


def _number(name: str, default: int | None = None) -> int:
    if default is not None and name not in os.environ:
        return default
    text = _text(name)
    if not text.isdecimal():
        raise CommandError(f"{name} must be a whole number, not {text!r}")
    return int(text)
