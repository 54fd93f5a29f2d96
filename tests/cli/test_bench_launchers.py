"""`ucc-rs bench` and `ucc-rs param` under launchers, as far as their variables go."""

import os
from pathlib import Path
from unittest import mock

import pytest

from harness.commands import free_port
from ucc_rs._cli.errors import CommandError
from ucc_rs._cli.launcher import read_launcher

pytestmark = pytest.mark.usefixtures("in_tmp_path")

# As PARAM does, it imports itself as param_bench, takes only listed backends, and makes its store.
STAND_IN = """
import argparse, os, torch, torch.distributed as dist
from param_bench.train.comms.pt.pytorch_backend_utils import supportedC10dBackends

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--backend", choices=supportedC10dBackends)
    parser.add_argument("--n", type=int)
    flags = parser.parse_args()
    rank, size, port = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "MASTER_PORT"))
    rank, size = int(os.environ.get("PMI_RANK", rank)), int(os.environ.get("PMI_SIZE", size))
    store = dist.TCPStore(os.environ["MASTER_ADDR"], port, size, is_master=rank == 0)
    dist.init_process_group(flags.backend, store=store, rank=rank, world_size=size)
    total = torch.tensor([flags.n])
    dist.all_reduce(total)
    if rank == 0:
        print(total.item(), "on", dist.get_backend())
"""


def srun(rank, tasks="2", size=2, **others):
    names = {"PROCID": rank, "LOCALID": rank, "NODEID": 0, "STEP_NUM_TASKS": size, "JOB_ID": 7}
    names |= {"STEP_TASKS_PER_NODE": tasks, **others}
    return {f"SLURM_{name}": str(value) for name, value in names.items()}


def open_mpi(rank, size=2):
    names = {"RANK": rank, "SIZE": size, "LOCAL_RANK": rank, "LOCAL_SIZE": 2}
    return {f"OMPI_COMM_WORLD_{name}": str(value) for name, value in names.items()}


def hydra(rank):
    names = {"PMI_RANK": rank, "PMI_SIZE": 2, "MPI_LOCALRANKID": rank, "MPI_LOCALNRANKS": 2}
    return {name: str(value) for name, value in names.items()}


def flux_inside_srun(rank):
    names = {"TASK_RANK": rank, "TASK_LOCAL_ID": rank, "JOB_SIZE": 2, "JOB_NNODES": 1}
    inner = {f"FLUX_{name}": str(value) for name, value in names.items()}
    return srun(0, "1", 1) | inner | {"PMI_RANK": str(rank), "PMI_SIZE": "2"}


def pals(rank):
    names = {"PALS_RANKID": rank, "PALS_LOCAL_RANKID": rank, "PALS_LOCAL_SIZE": 2, "WORLD_SIZE": 2}
    return {name: str(value) for name, value in names.items()}


def torchrun_inside_srun(rank):
    outer = {"PMI_RANK": "0", "PMI_SIZE": "1", **srun(0, "1", 1)}
    return {**outer, "RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}


def two_ranks(launcher):
    port = str(free_port())
    return [{**launcher(rank), "MASTER_PORT": port} for rank in range(2)]


@pytest.fixture
def read():
    def read(variables):
        with mock.patch.dict(os.environ, variables, clear=True):
            return read_launcher()

    return read


@pytest.fixture
def checkout():
    folder = Path("my-copy/train/comms/pt")
    folder.mkdir(parents=True)
    (folder / "comms.py").write_text(STAND_IN)
    (folder / "pytorch_backend_utils.py").write_text('supportedC10dBackends = ["gloo"]')
    return Path("my-copy")


@pytest.mark.parametrize("launcher", [srun, open_mpi, hydra, flux_inside_srun, pals])
def test_bench_joins_the_ranks_of_a_launcher(command, launcher):
    first, second = command.together("bench --e 16 --n 2 --csv a.csv", two_ranks(launcher))
    assert (first.status, second.status) == (0, 0), first.stderr + second.stderr
    assert first.stdout.startswith("Ranks: 2") and second.stdout == ""
    assert len(Path("a.csv").read_text().splitlines()) == 5


def test_a_gpu_is_not_chosen_by_a_guessed_local_rank(command):
    variables = {"PMIX_RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    [result] = command.together("bench --device cuda", [variables])
    assert "Set LOCAL_RANK" in result.error()


def test_np_is_refused_under_a_launcher(command):
    [result] = command.together("bench --np 2", [srun(0)])
    assert "srun has started the ranks already" in result.error()


@pytest.mark.parametrize(
    ("hosts", "first"),
    [("a,b,c,d", "a"), ("n[007-009,12]", "n007"), ("r[2-3]n[1,5]", "r2n1"), ("x-1,n[1-3]", "x-1")],
)
def test_sruns_ranks_meet_on_the_first_host_of_the_step(read, hosts, first):
    step = {"NODEID": 3, "LOCALID": 3, "STEP_NODELIST": hosts, "STEP_NUM_NODES": 4}
    found = read(srun(27, "8(x3),4", 28, **step))
    assert (found.master_address, found.hosts, found.local_size) == (first, 4, 4)


def test_the_ranks_of_a_step_agree_on_a_port_and_the_next_step_gets_another(read):
    ports = [read(srun(rank, STEP_ID=step)).master_port for rank, step in [(0, 0), (1, 0), (0, 1)]]
    assert ports[0] == ports[1] != ports[2]


def test_a_batch_script_or_a_shell_under_slurm_is_no_rank(read):
    assert read({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}) is None
    assert read(srun(0, "1", 1)) is None


def test_the_innermost_launcher_counts(read):
    torchrun = {"RANK": "5", "WORLD_SIZE": "8", "MASTER_ADDR": "node0", "MASTER_PORT": "1"}
    assert read(srun(0) | open_mpi(1)).rank == 1
    assert read(srun(0) | open_mpi(1) | torchrun).rank == 5


def test_mpirun_on_several_hosts_must_name_the_first(read):
    with pytest.raises(CommandError, match="-x MASTER_ADDR"):
        read(open_mpi(0, size=4))
    assert read(open_mpi(0, size=4) | {"MASTER_ADDR": "node0"}).master_address == "node0"


@pytest.mark.parametrize(
    ("words", "output"),
    [
        ("my-copy --np 3 -- --n 5", "15 on ucc_rs\n"),
        ("my-copy/train/comms/pt/comms.py -- --n 5 --backend gloo", "10 on gloo\n"),
    ],
)
def test_param_runs_a_checkout_and_leaves_it_unchanged(command, checkout, words, output):
    before = set(checkout.rglob("*"))
    result = command(f"param {words}", patch="sys.dont_write_bytecode = False")
    assert result.stdout.endswith(output)
    assert set(checkout.rglob("*")) == before


@pytest.mark.parametrize("launcher", [open_mpi, torchrun_inside_srun])
def test_param_joins_the_ranks_of_a_launcher(command, checkout, launcher):
    first, second = command.together(f"param {checkout} -- --n 4", two_ranks(launcher))
    assert (first.status, second.status, first.stdout) == (0, 0, "8 on ucc_rs\n"), first.stderr


def test_param_fails_with_the_checkout(command, checkout):
    assert "invalid int value" in command(f"param {checkout} -- --n x", status=1).stderr
    (checkout / "train/comms/pt/comms.py").write_text("import not_installed")
    assert "needs the module not_installed" in command(f"param {checkout}", status=1).error()
    assert "'.' is not a checkout" in command("param .", status=1).error()
