"""What torchrun, mpirun or srun has told this process."""

import os
import re
import zlib
from dataclasses import dataclass

from .errors import CommandError

_LOOPBACK = "127.0.0.1"
# Below the range from which Linux picks ports for outgoing connections.
_PORTS = range(20_000, 29_000)
# The ranks of one job agree on these, and two jobs on one host seldom do.
_JOB_NAMES = ("SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE")
# The rank, the size, the local rank and the local size: in Open MPI, then MPICH and Intel MPI.
_MPI_NAMES = (
    tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)


@dataclass(frozen=True)
class Launcher:
    name: str
    rank: int
    size: int
    local_rank: int
    local_size: int
    # A launcher that does not number its hosts leaves each rank counted as one.
    host: int
    hosts: int
    is_first_on_host: bool
    master_address: str
    master_port: int

    def variables(self) -> dict[str, str]:
        """The job in the terms that PyTorch reads."""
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
    for names in _MPI_NAMES:
        if names[2] in os.environ:
            return _read_mpirun(*names)
    # A batch script has SLURM_PROCID too, but is no step. A step of one task is mostly a shell.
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


def _read_torchrun() -> Launcher:
    for name in ("WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
        if not os.environ.get(name):
            raise CommandError(f"RANK is set but {name} is not. Use torchrun, or unset RANK.")
    rank, size = _rank_and_size("RANK", "WORLD_SIZE")
    local_rank = _number("LOCAL_RANK", 0)
    numbers_hosts = "GROUP_WORLD_SIZE" in os.environ
    return Launcher(
        name="the launcher that set RANK",
        rank=rank,
        size=size,
        local_rank=local_rank,
        local_size=_number("LOCAL_WORLD_SIZE", 1),
        host=_number("GROUP_RANK") if numbers_hosts else rank,
        hosts=_number("GROUP_WORLD_SIZE", size),
        is_first_on_host=not numbers_hosts or local_rank == 0,
        master_address=_text("MASTER_ADDR"),
        master_port=_port(),
    )


def _read_mpirun(rank_name: str, size_name: str, local_name: str, local_size_name: str) -> Launcher:
    rank, size = _rank_and_size(rank_name, size_name)
    local_size = _number(local_size_name)
    is_one_host = local_size == size
    if not is_one_host and not os.environ.get("MASTER_ADDR"):
        raise CommandError(
            "mpirun does not say where rank 0 is. Name its host with `-x MASTER_ADDR=HOST` "
            "(Open MPI) or `-genv MASTER_ADDR HOST` (MPICH, Intel MPI)."
        )
    return Launcher(
        name="mpirun",
        rank=rank,
        size=size,
        local_rank=_number(local_name),
        local_size=local_size,
        host=0 if is_one_host else rank,
        hosts=1 if is_one_host else size,
        is_first_on_host=not is_one_host or rank == 0,
        master_address=os.environ.get("MASTER_ADDR") or _LOOPBACK,
        master_port=_port(),
    )


def _read_srun() -> Launcher:
    rank, size = _rank_and_size("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
    host, local_rank = _number("SLURM_NODEID"), _number("SLURM_LOCALID")
    # As in "8(x3),4": three hosts with eight tasks, and one with four.
    layout = _text("SLURM_STEP_TASKS_PER_NODE")
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", layout)
    tasks = [int(count) for count, times in runs for _ in range(int(times or 1))]
    if host >= len(tasks):
        raise CommandError(f"SLURM_STEP_TASKS_PER_NODE ({layout}) has no entry for node {host}")
    return Launcher(
        name="srun",
        rank=rank,
        size=size,
        local_rank=local_rank,
        local_size=tasks[host],
        host=host,
        hosts=len(tasks),
        is_first_on_host=local_rank == 0,
        master_address=os.environ.get("MASTER_ADDR")
        or (_LOOPBACK if len(tasks) == 1 else _first_host(_text("SLURM_STEP_NODELIST"))),
        master_port=_port(),
    )


def _first_host(hosts: str) -> str:
    """Of a list such as "rack[2-3]n[07-09,12],login"."""
    return re.sub(r"\[(\d+)[^]]*]", r"\1", hosts).partition(",")[0]


def _rank_and_size(rank_name: str, size_name: str) -> tuple[int, int]:
    rank, size = _number(rank_name), _number(size_name)
    if rank >= size:
        raise CommandError(f"{rank_name} ({rank}) must be less than {size_name} ({size})")
    return rank, size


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
