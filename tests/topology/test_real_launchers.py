"""The recipes of docs/launchers.md, and nested launchers, under a real Slurm and Open MPI."""

import os
import re
import shlex
import sys
from pathlib import Path

import pytest

from harness.hosts import INTERFACE, Network
from harness.needs import need_hosts, need_open_mpi, need_slurm, need_ucx
from harness.paths import ROOT
from harness.slurm import Slurm

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("slurm"), pytest.mark.usefixtures("script")]

PAGE = (ROOT / "docs/launchers.md").read_text()
BATCH_SCRIPTS = re.findall(r"```sh\n(#!.*?)```", PAGE, re.DOTALL)
TRAIN = """
import os, socket, torch, torch.distributed as dist, ucc_rs
dist.init_process_group("ucc_rs")
total = torch.tensor([dist.get_rank() + 1])
dist.all_reduce(total)
routes = "+".join(sorted({peer["route"] for peer in ucc_rs.describe()["peers"]}))
place = [socket.gethostname(), os.environ["LOCAL_RANK"], min(os.sched_getaffinity(0))]
words = ["result", dist.get_rank(), total.item(), routes, *place, "\\n"]
os.write(1, " ".join(map(str, words)).encode())
dist.destroy_process_group()
"""
SHOW = """ucc-rs exec --bind -- sh -c 'echo "result $RANK $WORLD_SIZE $LOCAL_RANK"'"""
AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": 1, "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1}
AS_ROOT |= {name.replace("OMPI", "PRTE"): value for name, value in AS_ROOT.items()}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Runs a line in the shell of a user who is logged in to the first of two nodes."""
    need_hosts()
    need_slurm()
    need_ucx()
    path = [Path(sys.executable).parent, need_open_mpi() / "bin", os.environ["PATH"]]
    variables = {
        "PATH": os.pathsep.join(map(str, path)),
        "GLOO_SOCKET_IFNAME": INTERFACE,
        **AS_ROOT,
    }
    with Network(2) as network:
        slurm = Slurm(network.hosts, tmp_path_factory.mktemp("slurm"))
        try:
            yield lambda line, **named: slurm.run("sh", "-c", line, **variables, **named)
        finally:
            slurm.close()


@pytest.fixture
def script(in_tmp_path):
    Path("train.py").write_text(TRAIN)


def recipe(start):
    [line] = [line for line in PAGE.splitlines() if re.match(start, line)]
    return line


def results(output):
    return sorted(line.split()[1:] for line in output.splitlines() if line.startswith("result "))


@pytest.mark.parametrize("nth", [0, 1], ids=["torchrun", "tasks"])
def test_a_batch_script_of_the_manual_binds_its_ranks_and_sums_across_nodes(cluster, nth):
    smaller = re.sub(r"(nproc-per-node |ntasks-per-node=)8", r"\g<1>2", BATCH_SCRIPTS[nth])
    Path("job.sh").write_text(smaller)
    output = cluster("sbatch --wait --output log job.sh; cat log").stdout
    found = results(output)
    assert [each[:3] for each in found] == [[str(rank), "10", "shm+ucx"] for rank in range(4)], (
        output
    )
    for node in ("node0", "node1"):
        local_ranks, cpus = zip(*(each[4:] for each in found if each[3] == node), strict=True)
        assert local_ranks == ("0", "1") and cpus[0] != cpus[1]


def test_topo_doctor_and_bench_run_under_srun(cluster):
    assert cluster(recipe("srun.* topo")).stdout.count("core affinity for PID") == 16
    assert "node0 - node1: ucx over tcp" in cluster(recipe("srun.* doctor")).stdout
    assert cluster(recipe("srun.* bench") + " --f 1024 --n 2").stdout.count("Ranks: 2") == 1


def test_the_manuals_mpirun_and_prterun_make_one_job(cluster):
    first, second = results(cluster(recipe("mpirun")).stdout)
    assert [first[:3], second[:3]] == [["0", "3", "shm"], ["1", "3", "shm"]]
    assert first[-1] != second[-1]
    assert cluster(recipe("prterun") + " --f 1024 --n 2").stdout.count("Ranks: 2") == 1


@pytest.mark.parametrize("command", ["exec --bind -- true", "bench"])
@pytest.mark.parametrize("outer", ["", "srun -n 1 -c 2 "], ids=["alone", "in_a_step"])
def test_under_plain_prterun_no_rank_takes_itself_for_the_only_one(cluster, outer, command):
    # A rank that failed would have prterun stop the other before it has spoken.
    each = shlex.quote(f"ucc-rs {command} 2>&1; true")
    output = cluster(f"{outer}prterun --map-by :OVERSUBSCRIBE -n 2 sh -c {each}").stdout
    assert sorted(re.findall(r"is rank (\d) .* Set WORLD_SIZE", output)) == ["0", "1"]


@pytest.mark.parametrize(
    ("launchers", "expected"),
    [
        ("srun -N 2 -n 3", ["030", "131", "230"]),
        ("srun -N 2 -n 3 --mpi=pmi2", ["030", "131", "230"]),
        ("salloc -N 2 -n 4 mpirun -n 3 --map-by node", ["030", "130", "231"]),
        ("srun -n 1 -c 2 mpirun --oversubscribe -n 2", ["020", "121"]),
        ("mpirun -n 1 srun -N 2 -n 3", ["030", "131", "230"]),
        ("mpirun -n 1 srun -N 2 -n 3 timeout 100", ["030", "131", "230"]),
        ("srun -n 1 -c 2 ucc-rs exec -- mpirun --oversubscribe -n 2", ["020", "121"]),
        ("RANK=0 WORLD_SIZE=1 mpirun -n 2", ["020", "121"]),
    ],
)
def test_the_innermost_of_real_launchers_decides(cluster, launchers, expected):
    assert ["".join(each) for each in results(cluster(f"{launchers} {SHOW}").stdout)] == expected


def test_mpiruns_ranks_on_two_nodes_of_an_allocation_meet_at_one_port(cluster):
    line = "salloc -N 2 mpirun -x MASTER_ADDR=node0 ucc-rs bench --e 8 --n 2"
    assert cluster(line).stdout.count("Ranks: 2") == 1
