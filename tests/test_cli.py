"""The ucc-rs command and the examples, run as a user runs them."""

import os
import re
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

from ucc_rs._cli.bench.sizes import parse_size
from ucc_rs._cli.bench.sweep import COLLECTIVES, DTYPES

COMMAND = str(Path(sys.executable).with_name("ucc-rs"))
EXAMPLES = Path(__file__).parent.parent / "examples"


def run(*command, status=0):
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == status, result.stdout + result.stderr
    return result


def run_patched(patch, arguments, status):
    """Run the command after `patch`, which its forked ranks inherit."""
    code = "import sys, torch, torch.distributed as dist\nfrom ucc_rs._cli import main\n"
    code += f"{textwrap.dedent(patch)}\nsys.exit(main())"
    return run(sys.executable, "-c", code, *arguments.split(), status=status)


def tables(output):
    """Each table's rows, by its title."""
    blocks = [block.splitlines() for block in output.split("\n\n")[1:]]
    return {title: [re.split(r"\s{2,}", row.strip()) for row in rows] for title, _, *rows in blocks}


@pytest.mark.parametrize("words", ["--help", "bench -h", "build -h", "demo -h", "doctor -h"])
def test_the_command_starts_without_pytorch(words):
    result = run(sys.executable, "-X", "importtime", "-m", "ucc_rs", *words.split())
    assert result.stdout.startswith("usage: ucc-rs")
    assert "ucc_rs._cli" in result.stderr
    assert "torch" not in result.stderr


def test_with_no_subcommand_it_lists_them():
    assert {"bench", "build", "demo", "doctor"} <= set(run(COMMAND, status=2).stdout.split())


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("8", 8),
        ("8B", 8),
        ("64k", 65_536),
        ("64 KB", 65_536),
        ("1M", 1_048_576),
        ("1MiB", 1_048_576),
        ("1.5m", 1_572_864),
        ("2G", 2_147_483_648),
    ],
)
def test_sizes_are_read_as_people_type_them(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--np 0", "--np"),
        ("--b 8x", "--b"),
        ("--b 0", "--b"),
        ("--b 2M --e 1M", "--b (2 MiB) is larger than --e (1 MiB)"),
        ("--e 100000000G", "--e is too large"),
        ("--f 1", "--f"),
        ("--n 0", "--n"),
        ("--w -1", "--w"),
        ("--collective all_reduce,allgather", "'allgather'"),
        ("--collective send_recv --np 1", "--np 2"),
        ("--data-types float33", "'float33'"),
        ("--backend gloo,", "--backend"),
        ("--backend glue", "'glue'"),
        ("--coll barrier", "--coll"),
    ],
)
def test_a_bad_flag_gets_one_line_that_names_it(flags, named):
    result = subprocess.run(
        [COMMAND, "bench", *flags.split()], capture_output=True, text=True, check=False
    )
    [line] = result.stderr.splitlines()
    assert result.returncode != 0
    assert named in line


def test_bench_compares_ucc_rs_with_gloo_by_default():
    result = run(COMMAND, "bench", "--b", "8", "--e", "1M", "--f", "256")
    rows = tables(result.stdout)["all_reduce, float32"]
    assert "gloo / ucc_rs" in result.stdout
    assert [row[0] for row in rows] == ["8 B", "2 KiB", "512 KiB"]
    for _, ours, gloo, ratio in rows:
        assert float(ratio.removesuffix("x")) == pytest.approx(float(gloo) / float(ours), rel=0.05)


def test_bench_runs_every_collective_and_type_on_an_odd_number_of_ranks():
    flags = "--np 3 --backend ucc_rs --b 1 --e 128k --f 131072 --n 2 --w 0"
    every = ["--collective", ",".join(COLLECTIVES), "--data-types", ",".join(DTYPES)]
    found = tables(run(COMMAND, "bench", *flags.split(), *every).stdout)
    assert len(found) == (len(COLLECTIVES) - 1) * len(DTYPES) + 1
    assert [row[0] for row in found["all_reduce, float64"]] == ["8 B", "128 KiB"]
    assert [row[0] for row in found["all_gather, float32"]] == ["12 B", "131064 B"]
    assert [row[0] for row in found["barrier"]] == ["0 B"]


def test_bench_makes_the_calls_asked_for_on_fresh_inputs_and_reports_the_slowest_rank():
    patch = """
        import time
        broadcast = dist.broadcast
        def slow_on_rank_1(tensor, src, group):
            broadcast(tensor, src, group=group)
            if dist.get_rank() == 1:
                time.sleep(0.02)
                print(hash(tuple(tensor.tolist())), file=sys.stderr)
        dist.broadcast = slow_on_rank_1
    """
    flags = "bench --backend gloo --collective broadcast --b 1k --e 1k --n 7 --w 2"
    result = run_patched(patch, flags, status=0)
    inputs = result.stderr.split()
    assert len(inputs) == len(set(inputs)) == 9
    [[_, microseconds]] = tables(result.stdout)["broadcast, float32"]
    assert float(microseconds) >= 20_000


def test_bench_fails_when_one_element_is_wrong_on_one_rank():
    patch = """
        all_to_all_single = dist.all_to_all_single
        def corrupting(output, input, group):
            all_to_all_single(output, input, group=group)
            output[5000] += dist.get_rank()
        dist.all_to_all_single = corrupting
    """
    flags = "bench --backend gloo --collective all_to_all_single --b 64k --e 64k"
    assert run_patched(patch, flags, status=1).stderr == (
        "ucc-rs bench: error: all_to_all_single, float32 (64 KiB) on gloo "
        "gave a wrong result on rank 1\n"
    )


def test_bench_ends_when_a_rank_dies():
    patch = """
        import os, signal
        def dying(tensor, src, group):
            if dist.get_rank() == 1:
                os.kill(os.getpid(), signal.SIGKILL)
        dist.broadcast = dying
    """
    result = run_patched(patch, "bench --backend gloo --collective broadcast", status=1)
    assert "process 1 terminated with signal SIGKILL" in result.stderr


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_no_rank_outlives_a_stopped_bench(stop, tmp_path):
    with subprocess.Popen(
        [COMMAND, "bench", "--n", "1000000000"],
        env={**os.environ, "TMPDIR": str(tmp_path)},
        stdout=subprocess.PIPE,
        text=True,
        # A shell has its background jobs ignore SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as bench:
        assert bench.stdout.readline().startswith("Median time")
        time.sleep(0.2)
        bench.send_signal(stop)
        # The pipe closes only when every rank has gone.
        bench.communicate(timeout=60)
    assert bench.returncode in (128 + stop, -stop)


def test_the_demo_trains_in_every_layout_on_both_backends():
    output = run(COMMAND, "demo").stdout
    first, last = map(float, re.search(r"falls from (\S+) to (\S+)\.\n", output).groups())
    rows = re.findall(r"^(\w+(?:, shared)?) +(ucc_rs|gloo) +(\S+)", output, re.MULTILINE)
    assert last < first / 2
    assert {(layout, backend): float(loss) for layout, backend, loss in rows} == {
        (layout, backend): pytest.approx(last, abs=2e-4)
        for layout in ("DDP", "DDP, shared", "FSDP2, shared", "pipeline")
        for backend in ("ucc_rs", "gloo")
    }
    assert "gloo / ucc_rs" in output


def test_the_demo_fails_when_gradients_are_not_averaged():
    patch = "torch.nn.parallel.DistributedDataParallel = lambda model, process_group: model"
    assert "DDP on ucc_rs strays" in run_patched(patch, "demo", status=1).stderr


def test_the_ddp_example_learns_under_torchrun():
    torchrun = "-m torch.distributed.run --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    ranks = "--local-addr 127.0.0.1 --nproc-per-node 2"
    output = run(sys.executable, *torchrun.split(), *ranks.split(), EXAMPLES / "ddp.py").stdout
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert losses[-1] < losses[0] / 2
    assert re.search(r"route shm: [1-9]", output)
