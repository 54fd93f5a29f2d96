"""The ucc-rs command and the examples, run as a user runs them."""

import re
import sys
import textwrap

import pytest

from harness.commands import UCC_RS, run
from harness.paths import EXAMPLES


def run_patched(patch, arguments, status):
    """Run the command after `patch`, which its forked ranks inherit."""
    code = "import sys, torch, torch.distributed as dist\nfrom ucc_rs._cli import main\n"
    code += f"{textwrap.dedent(patch)}\nsys.exit(main())"
    return run(sys.executable, "-c", code, *arguments.split(), status=status)


@pytest.mark.parametrize(
    "words", ["--help", "bench -h", "build -h", "demo -h", "doctor -h", "param -h"]
)
def test_the_command_starts_without_pytorch(words):
    result = run(sys.executable, "-X", "importtime", "-m", "ucc_rs", *words.split())
    assert result.stdout.startswith("usage: ucc-rs")
    assert "ucc_rs._cli" in result.stderr
    assert not re.search(r"\btorch\b", result.stderr)


def test_with_no_subcommand_it_lists_them():
    assert {"bench", "build", "demo", "doctor"} <= set(run(UCC_RS, status=2).stdout.split())


@pytest.mark.slow
def test_the_demo_trains_in_every_layout_on_both_backends():
    output = run(UCC_RS, "demo").stdout
    first, last = map(float, re.search(r"falls from (\S+) to (\S+)\.\n", output).groups())
    rows = re.findall(r"^(\w+(?:, shared)?) +(ucc_rs|gloo) +(\S+)", output, re.MULTILINE)
    assert last < first / 2
    assert {(layout, backend): float(loss) for layout, backend, loss in rows} == {
        (layout, backend): pytest.approx(last, abs=2e-4)
        for layout in ("DDP", "DDP, shared", "FSDP2, shared", "pipeline")
        for backend in ("ucc_rs", "gloo")
    }
    assert "gloo / ucc_rs" in output


@pytest.mark.slow
def test_the_demo_fails_when_gradients_are_not_averaged():
    patch = "torch.nn.parallel.DistributedDataParallel = lambda model, process_group: model"
    assert "DDP on ucc_rs strays" in run_patched(patch, "demo", status=1).stderr


@pytest.mark.slow
def test_the_ddp_example_learns_under_torchrun():
    torchrun = "-m torch.distributed.run --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    ranks = "--local-addr 127.0.0.1 --nproc-per-node 2"
    output = run(sys.executable, *torchrun.split(), *ranks.split(), EXAMPLES / "ddp.py").stdout
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert losses[-1] < losses[0] / 2
    assert re.search(r"route shm: [1-9]", output)
