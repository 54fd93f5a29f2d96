"""What some tests need from the machine. A user may lack it, but CI may not."""

import ctypes.util
import functools
import importlib.util
import os
from pathlib import Path

import pytest

from harness import fake_gpu, slurm
from harness.hosts import why_no_hosts
from harness.paths import ROOT

LEFT_OUT = "Left out: "


def fail_or_skip(reason):
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(LEFT_OUT + reason)


@functools.cache
def _has_library(name):
    prefixes = filter(None, os.environ.get("UCC_RS_LIBRARY_PATH", "").split(os.pathsep))
    found = any(any(Path(prefix).glob(f"lib*/lib{name}.so*")) for prefix in prefixes)
    return found or ctypes.util.find_library(name) is not None


def need_hosts():
    if reason := why_no_hosts():
        fail_or_skip(f"the tests between hosts, because {reason}")


def need_ucx():
    if not _has_library("ucp"):
        fail_or_skip("the tests over UCX, which was not found (make libucc installs it)")


def need_libucc():
    if not _has_library("ucc"):
        fail_or_skip("the tests of libucc, which was not found (make libucc installs it)")


def need_ucx_wheel():
    """The folder that holds the wheel's package `libucx`."""
    folder = ROOT / ".deps" / "ucx-wheel"
    if not (folder / "libucx").is_dir():
        fail_or_skip("the tests of UCX's wheel, which was not found (make test installs it)")
    return folder


def need_megatron():
    """Tests ask through the mark `megatron`, by which an environment can also deselect them."""
    if importlib.util.find_spec("megatron") is None:
        fail_or_skip("the tests with Megatron, which was not found (see docs/megatron.md)")


def need_topology_samples():
    """The folder of real machines' descriptions, with their facts in SOURCES.md."""
    folder = os.environ.get("TOPOLOGY_SAMPLES")
    if not folder or not Path(folder, "SOURCES.md").is_file():
        fail_or_skip("the tests on real machines' descriptions, which TOPOLOGY_SAMPLES names")
    return Path(folder)


def need_trace_samples():
    """The folder of a real job's traces."""
    folder = os.environ.get("TRACE_SAMPLES")
    if not folder or not Path(folder, "SOURCES.md").is_file():
        fail_or_skip("the tests on a real job's traces, which TRACE_SAMPLES names")
    return Path(folder)


def need_slurm():
    if missing := slurm.missing_programs():
        fail_or_skip(f"the tests under Slurm, which lacks {missing} (install {slurm.PACKAGES})")


def need_open_mpi():
    """Its prefix."""
    folder = ROOT / ".deps" / "openmpi"
    if not (folder / "bin" / "prterun").exists():
        fail_or_skip("the tests under Open MPI, which was not found (make test installs it)")
    return folder


def need_no_system(name):
    """For tests that take a library away by unsetting UCC_RS_LIBRARY_PATH."""
    if ctypes.util.find_library(name) or (name == "ucp" and importlib.util.find_spec("libucx")):
        fail_or_skip(f"the tests of hosts without lib{name}, which this machine has everywhere")


def need_fake_gpu():
    if not (fake_gpu.CUDA_HEADERS / "cuda.h").is_file():
        fail_or_skip("the tests on a fake GPU, because cuda.h is missing (make test installs it)")
    fake_gpu.build()


def need_all_for(placement):
    if placement.devices - {"cuda"}:
        need_fake_gpu()
    if placement.host_count:
        need_hosts()
        need_ucx()
    if placement.engine == "ucc":
        need_libucc()
