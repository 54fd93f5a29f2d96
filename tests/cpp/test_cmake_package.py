"""C++ programs find ucc_rs through `ucc-rs build --cmake`. `make test-cpp` runs these."""

import subprocess
import sys
from pathlib import Path

import pytest

from harness.commands import UCC_RS, run
from harness.paths import EXAMPLES

CMAKE = Path(sys.executable).with_name("cmake")


@pytest.fixture(scope="module")
def package():
    return Path(run(UCC_RS, "build", "--cmake").stdout.strip())


@pytest.fixture(scope="module")
def example(package, tmp_path_factory):
    build = tmp_path_factory.mktemp("a build")
    flags = "-DCMAKE_CXX_FLAGS=-Wall -Wextra -Werror"
    run(CMAKE, "-S", EXAMPLES / "cpp", "-B", build, f"-Ducc_rs_DIR={package}", flags)
    run(CMAKE, "--build", build)
    return build / "all_reduce"


def test_the_example_links_libtorch_and_no_python(example):
    libraries = [line.split()[0] for line in run("ldd", example).stdout.splitlines()]
    assert "libtorch_cpu.so" in libraries and "libucc_rs.so" in libraries
    assert not [name for name in libraries if "python" in name]


def test_the_example_runs_on_two_ranks(example, tmp_path):
    ranks = [
        subprocess.Popen(
            [example, rank, "2", tmp_path / "store"], stdout=subprocess.PIPE, text=True
        )
        for rank in "01"
    ]
    assert [rank.communicate()[0] for rank in ranks] == [
        "rank 0: the mean sum is 3, and the message came from rank 1\n",
        "rank 1: the mean sum is 3, and the message came from rank 0\n",
    ]
    assert [rank.returncode for rank in ranks] == [0, 0]


def test_a_bad_argument_is_an_exception_that_names_it(example, tmp_path):
    assert (
        "Rank 2 is not in a group of 2" in run(example, 2, 2, tmp_path / "store", status=1).stderr
    )


@pytest.mark.parametrize("is_first", [True, False])
def test_python_keeps_ctrl_c_in_a_process_that_also_has_the_library(package, is_first):
    load = f"ctypes.CDLL({str(package / 'libucc_rs.so')!r})"
    code = f"""
import ctypes, signal, sys, torch, torch.distributed as dist, ucc_rs
{load if is_first else ""}
backend = ucc_rs.Backend(dist.HashStore(), 0, 1)
{load}
print(backend.allreduce(torch.ones(1)).get_future().wait()[0].item())
signal.signal(signal.SIGALRM, lambda *_: sys.exit(7))
signal.alarm(1)
ucc_rs.Backend(dist.HashStore(), 0, 2)
"""
    assert run(sys.executable, "-c", code, status=7).stdout == "1.0\n"
