"""Builds and loads tests/gpu/fake_device, which PyTorch then knows as the device "fake"."""

import ctypes
import fcntl
import functools
import hashlib
import os
import subprocess
import sys
import types
from pathlib import Path

import torch

from harness.paths import ROOT, TESTS

SOURCES = TESTS / "gpu" / "fake_device"
CUDA_HEADERS = ROOT / ".deps" / "cuda" / "nvidia" / "cu13" / "include"
_TORCH = Path(torch.__file__).parent

# For `accelerator.fake_sabotage`. Each makes the device ignore one kind of the shim's calls.
OUR_STREAMS_NEVER_WAIT, USER_STREAMS_NEVER_WAIT, NOTHING_IS_RECORDED = 1, 2, 3

accelerator = None
driver = None


@functools.cache
def build():
    """The folder of the libraries."""
    sources = b"".join(path.read_bytes() for path in sorted(SOURCES.iterdir()))
    key = hashlib.sha256(sources + torch.__version__.encode()).hexdigest()[:16]
    folder = ROOT / "target" / "fake-gpu" / key
    folder.mkdir(parents=True, exist_ok=True)

    def compile_(source, library, *flags):
        strict = ["-std=c++20", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-pthread"]
        output = ["-o", folder / library, f"-Wl,-soname,{library}", "-Wl,-rpath,$ORIGIN"]
        subprocess.run(["c++", *strict, SOURCES / source, *output, *flags], check=True)

    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "built").exists():
            runtime = folder / "libfake_runtime.so"
            compile_("runtime.cpp", runtime.name, "-O1")
            compile_("driver.cpp", "libcuda.so.1", runtime, "-isystem", CUDA_HEADERS)
            of_torch = ["-isystem", _TORCH / "include", f"-L{_TORCH}/lib", "-lc10", "-ltorch_cpu"]
            compile_("accelerator.cpp", "libfake_accelerator.so", runtime, *of_torch)
            (folder / "built").touch()
    return folder


def load():
    """With TEST_DEVICE=fake-nvidia, the stand-in for the CUDA driver is loaded too."""
    global accelerator, driver
    accelerator = ctypes.CDLL(str(build() / "libfake_accelerator.so"))
    if os.environ["TEST_DEVICE"] == "fake-nvidia":
        driver = ctypes.CDLL(str(build() / "libcuda.so.1"))
    module = types.ModuleType("torch.fake")
    module.is_available = module.is_initialized = lambda: True
    module.device_count = lambda: 1
    module.current_device = lambda: 0
    module.set_device = module.manual_seed_all = lambda value: None
    module._is_in_bad_fork = lambda: False
    torch.utils.rename_privateuse1_backend("fake")
    torch._register_device_module("fake", module)
    sys.modules[module.__name__] = module
