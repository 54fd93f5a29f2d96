"""`ucc-rs exec`, alone and under torchrun."""

import json
import signal
import subprocess
import sys

import pytest

from harness.commands import UCC_RS, environment, free_port, refusal, run, topo_json
from harness.hardware import two_cpus

EXEC = [UCC_RS, "exec"]

# Binding a second time must not divide the share again.
REPORT = """
import json, os, ucc_rs
before = sorted(os.sched_getaffinity(0))
assert ucc_rs.topology.bind().cpus == before
os.write(1, json.dumps({**os.environ, "cpus": before}).encode() + b"\\n")
"""


def torchrun(ranks):
    port = free_port()
    flags = [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    return [sys.executable, "-m", "torch.distributed.run", *flags, "--no-python"]


def added(*flags, **variables):
    """What the child's environment has that it would not have had without us."""
    ours, plain = (
        set(run(*words, "env", "-0", **variables).stdout.split("\0"))
        for words in ([*EXEC, *flags, "--"], [])
    )
    assert plain <= ours
    return ours - plain


@pytest.mark.slow
def test_ranks_that_torchrun_left_on_one_cpu_spread_out_and_learn_their_parallel_ranks():
    command = [*EXEC, "--bind", "--mesh", "pp=-1,tp=1", "--", sys.executable, "-c", REPORT]
    output = run("taskset", "-c", two_cpus()[0], *torchrun(2), *command).stdout
    ranks = sorted(map(json.loads, output.splitlines()), key=lambda child: child["RANK"])
    names = ["PP_RANK", "PP_WORLD_SIZE", "TP_RANK", "TP_WORLD_SIZE"]
    assert ["".join(child[name] for name in names) for child in ranks] == ["0201", "1201"]
    assert not set(ranks[0]["cpus"]) & set(ranks[1]["cpus"])
    plan = run("taskset", "-c", two_cpus()[0], UCC_RS, "topo", "--json", "--plan", 2).stdout
    assert [child["cpus"] for child in ranks] == [each["cpus"] for each in json.loads(plan)["plan"]]


@pytest.mark.slow
def test_what_is_divided_is_torchruns_affinity_and_torchrun_gets_the_exit_status():
    wrappers = ["taskset", "-c", two_cpus()[0], "timeout", 100]
    command = [*EXEC, "--bind", "--", sys.executable, "-c", REPORT + "exit(37)"]
    result = run(*torchrun(1), *wrappers, *command, status=1)
    assert json.loads(result.stdout)["cpus"] == topo_json("--plan", 1)["plan"][0]["cpus"]
    assert "exitcode: 37" in result.stderr


@pytest.mark.slow
def test_a_signal_to_torchrun_reaches_the_children():
    script = "trap 'echo got TERM; exit' TERM; echo ready; while sleep 0.05 & wait; do :; done"
    command = [*torchrun(2), *EXEC, "--bind", "--", "sh", "-c", script]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment()) as agent:
        try:
            assert [agent.stdout.readline() for _ in range(2)] == ["ready\n"] * 2
        finally:
            agent.terminate()
        assert agent.stdout.read() == "got TERM\n" * 2


@pytest.mark.parametrize(
    ("script", "status"),
    [("exit 42", 42), ("kill -TERM $$", -signal.SIGTERM), ("kill -PIPE $$", -signal.SIGPIPE)],
)
def test_the_command_takes_over_the_process(script, status):
    command = [*EXEC, "--", "sh", "-c", f"echo $$; {script}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment()) as process:
        assert (int(process.stdout.read()), process.wait()) == (process.pid, status)


def test_arguments_pass_untouched():
    words = ["--", "--bind", "a b", "$HOME;*", ""]
    assert run(*EXEC, "--", "printf", "%s\\n", *words).stdout.splitlines() == words


def test_affinity_is_left_alone_unless_asked():
    cpu = two_cpus()[1]
    show = ["grep", "Cpus_allowed_list", "/proc/self/status"]
    result = run("taskset", "-c", cpu, *EXEC, "--", *show, LOCAL_RANK=0, LOCAL_WORLD_SIZE=2)
    assert result.stdout.split()[1] == str(cpu)


def test_a_bound_command_prefers_the_memory_of_its_node():
    node = next(each for each in topo_json()["numa_nodes"] if two_cpus()[0] in each["cpus"])
    command = [*EXEC, "--bind", "--", "head", "-1", "/proc/self/numa_maps"]
    policy = run("taskset", "-c", two_cpus()[0], *command, CUDA_VISIBLE_DEVICES="").stdout
    assert policy.split()[1] == f"prefer:{node['id']}"


def test_binding_prints_the_plans_warnings():
    cores = len(topo_json()["cores"])
    result = run(*EXEC, "--bind", "--", "true", LOCAL_RANK=1, LOCAL_WORLD_SIZE=cores + 1)
    assert (
        f"ucc-rs exec: warning: the plan has {cores} cores for {cores + 1} ranks" in result.stderr
    )
    assert run(*EXEC, "--bind", "--", "true", CUDA_VISIBLE_DEVICES="").stderr == ""


def test_a_mesh_sets_two_variables_for_each_dimension():
    assert added("--mesh", "pp=2,dp=-1,cp=1,tp=2", RANK=9, WORLD_SIZE=12) == {
        *("PP_RANK=1", "PP_WORLD_SIZE=2", "DP_RANK=1", "DP_WORLD_SIZE=3"),
        *("CP_RANK=0", "CP_WORLD_SIZE=1", "TP_RANK=1", "TP_WORLD_SIZE=2"),
    }


def test_with_no_mesh_everything_is_data_parallel():
    assert added(RANK=2, WORLD_SIZE=3) == {"DP_RANK=2", "DP_WORLD_SIZE=3"}
    # In the C locale, Python adds a variable of its own.
    assert added(LANG="C", LC_ALL="", LC_CTYPE="") == {"DP_RANK=0", "DP_WORLD_SIZE=1"}


@pytest.mark.parametrize(
    "names",
    [
        ("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID"),
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ],
    ids=["srun", "mpirun"],
)
def test_torchs_variables_are_filled_in_where_unset(names):
    launcher = dict(zip(names, (5, 8, 1), strict=True))
    expected = {"RANK=5", "WORLD_SIZE=8", "DP_RANK=5", "DP_WORLD_SIZE=8"}
    assert added(**launcher) == expected | {"LOCAL_RANK=1"}
    assert added(**launcher, LOCAL_RANK=0) == expected


@pytest.mark.parametrize(
    ("words", "cause", "status"),
    [
        ("--mesh dp=2,tp=2 -- true", "multiplies to 4, but the world size is 6", 1),
        ("--bind -- true", "Set LOCAL_RANK and LOCAL_WORLD_SIZE", 1),
        ("--", "name the command", 1),
        ("-- no-such-program", "cannot run 'no-such-program'", 127),
        ("-- /proc", "cannot run '/proc'", 126),
    ],
)
def test_a_refusal_is_one_line_that_names_the_cause(words, cause, status):
    assert cause in refusal("exec", *words.split(), status=status, RANK=0, WORLD_SIZE=6)


@pytest.mark.parametrize(
    ("outer", "inner", "expected"),
    [
        ("pp=2,dp=2,tp=2", [], {"PP": "1", "DP": "0", "TP": "1"}),
        ("dp_shard=4,tp=2", [], {"DP_SHARD": "2", "DP": "2", "TP": "1"}),
        ("pp=2,dp=2,tp=2", ["--mesh", "cp=8"], {"CP": "5"}),
    ],
)
def test_one_exec_inside_another_leaves_one_mesh(outer, inner, expected):
    words = [UCC_RS, "exec", "--mesh", outer, "--", UCC_RS, "exec", *inner, "--", "env"]
    lines = run(*words, RANK=5, WORLD_SIZE=8).stdout.splitlines()
    assert dict(line.split("_RANK=") for line in lines if "_RANK=" in line) == expected


def test_a_batch_script_is_alone():
    batch = {"ENVIRONMENT": "BATCH", "SLURM_PROCID": 0, "SLURM_NTASKS": 16, "SLURM_LOCALID": 0}
    assert run(UCC_RS, "exec", "--", "printenv", "DP_WORLD_SIZE", **batch).stdout == "1\n"
