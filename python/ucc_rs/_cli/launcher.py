"""Where the ranks that a launcher has started are, and where they meet."""

import os
import re
import zlib
from dataclasses import dataclass

from .. import _native
from .errors import CommandError

# How many ranks a command starts if nothing else says.
DEFAULT_RANKS = 2
_LOOPBACK = "127.0.0.1"
# Below the range from which Linux picks ports for outgoing connections.
_PORTS = range(20_000, 29_000)
# The ranks of one job agree on these, and two jobs on one host seldom do.
_JOB_NAMES = ("SLURM_JOB_ID", "PMIX_NAMESPACE", "FLUX_JOB_ID", "PALS_APID", "LSB_JOBID")
# The number of a rank's host and the count of hosts: torchrun's and DeepSpeed's, and Slurm's.
_HOST_NAMES = [("GROUP_RANK", "GROUP_WORLD_SIZE"), ("CROSS_RANK", "CROSS_SIZE")]
_SLURM_HOST_NAMES = [("SLURM_NODEID", "SLURM_STEP_NUM_NODES")]


@dataclass(frozen=True)
class Launcher:
    name: str
    rank: int
    size: int
    # None if the launcher does not say.
    local_rank: int | None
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
            "LOCAL_RANK": str(self.local_rank or 0),
            "MASTER_ADDR": self.master_address,
            "MASTER_PORT": str(self.master_port),
        }


def read_launcher() -> Launcher | None:
    """None if this process was started on its own."""
    if not _native.Launch.has_launcher():
        return None
    try:
        launch = _native.Launch()
    except ValueError as error:
        raise CommandError(str(error)) from error
    has_rank = bool(os.environ.get("RANK")) and "RANK" not in launch.torch_variables
    for name in ("MASTER_ADDR", "MASTER_PORT") if has_rank else ():
        if not os.environ.get(name):
            raise CommandError(f"RANK is set but {name} is not. Use torchrun, or unset RANK.")
    name, rank, size = launch.launchers[0], launch.rank, launch.world_size
    # A scheduler's lone task is usually a shell, and Slurm also sets its variables outside a step.
    is_lone = size == 1 and not has_rank and name not in ("mpirun", "mpiexec")
    if is_lone or (name == "srun" and "SLURM_STEP_NUM_TASKS" not in os.environ):
        return None

    is_step = not has_rank and "srun" in launch.launchers
    is_on_one_host = not has_rank and launch.local_size == size
    pairs = _HOST_NAMES if has_rank else _SLURM_HOST_NAMES if is_step else []
    numbered = ((_number(host), _number(hosts)) for host, hosts in pairs if hosts in os.environ)
    known = (0, 1) if is_on_one_host else next(numbered, None)
    host, hosts = known or (rank, size)
    is_first = known is None or launch.local_rank == 0
    address = os.environ.get("MASTER_ADDR") or _rank_0_host(name, is_on_one_host, is_step)
    local = launch.local_rank, launch.local_size or 1
    return Launcher(name, rank, size, *local, host, hosts, is_first, address, _port(is_step))


def count_ranks(launcher: Launcher | None, asked: int | None) -> tuple[int, int]:
    """The ranks of the job and of this host, given the value of --np."""
    if launcher is None:
        return asked or DEFAULT_RANKS, asked or DEFAULT_RANKS
    if asked is not None:
        raise CommandError(f"{launcher.name} has started the ranks already. Leave out --np.")
    return launcher.size, launcher.local_size


def _rank_0_host(launcher: str, is_on_one_host: bool, is_step: bool) -> str:
    if is_on_one_host:
        return _LOOPBACK
    if is_step:
        # The first name in a list such as "rack[2-3]n[07-09,12],login".
        return re.sub(r"\[(\d+)[^]]*]", r"\1", _text("SLURM_STEP_NODELIST")).partition(",")[0]
    raise CommandError(
        f"{launcher} does not say where rank 0 is. Give every rank its host in MASTER_ADDR, as "
        "with `-x MASTER_ADDR=HOST` (Open MPI, prterun) or `-genv MASTER_ADDR HOST` (mpiexec)."
    )


def _port(is_step: bool) -> int:
    # Inside Slurm, mpirun starts a step for its daemons on the other hosts, and none on its own.
    names = (*_JOB_NAMES, "SLURM_STEP_ID") if is_step else _JOB_NAMES
    job = " ".join(os.environ.get(name, "") for name in names)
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
