"""Builds and loads tests/gpu/fake_device, which PyTorch then knows as the device "fake".

A rank's environment shapes it:

- FAKE_DEVICE_COUNT: how many devices there are, by default 1.
- CUDA_DEVICE_MAX_CONNECTIONS: each device's hardware queues, by default 8. One runs its entries
  strictly in turn, whichever streams they are on.
- FAKE_UNIFIED_MEMORY: if set, the CPU can address device memory, and so UCX can.
- FAKE_COPY_RATES: the three arguments of `set_copy_rates`, with commas between them.
- FAKE_DRIVER_FAULT, which is read at each call:
  - refuse: cuIpcOpenMemHandle fails.
  - no_peer_access: it fails for another device's memory.
  - corrupt: cuMemcpyAsync copies only the first half.
  - corrupt_between_devices: a copy of over 64 KiB between two devices gets its last byte wrong.
  - full_cache: cuMemAlloc is out of memory while PyTorch caches an unused slab of over 20 MiB.
"""

import ctypes
import fcntl
import functools
import hashlib
import mmap
import os
import subprocess
import sys
import types
from ctypes import c_char_p, c_double, c_int, c_int64, c_size_t, c_uint32, c_void_p
from pathlib import Path

import torch

from harness.paths import ROOT, TESTS

SOURCES = TESTS / "gpu" / "fake_device"
CUDA_HEADERS = ROOT / ".deps" / "cuda" / "nvidia" / "cu13" / "include"
_TORCH = Path(torch.__file__).parent

# For `accelerator.fake_sabotage`. Each makes the device ignore one kind of the shim's calls.
OUR_STREAMS_NEVER_WAIT, USER_STREAMS_NEVER_WAIT, NOTHING_IS_RECORDED = 1, 2, 3

# UCX's modules for CUDA would take the stand-in for NVIDIA's driver, and call what it lacks.
UCX_WITHOUT_CUDA = {"UCX_MODULES": "^cuda,gda"}

accelerator = None
driver = None


@functools.cache
def build():
    """The folder of the libraries."""
    sources = b"".join(path.read_bytes() for path in sorted(SOURCES.iterdir()))
    key = hashlib.sha256(sources + torch.__version__.encode()).hexdigest()[:16]
    folder = ROOT / "target" / "fake-gpu" / key
    folder.mkdir(parents=True, exist_ok=True)

    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "built").exists():
            _compile(folder)
            (folder / "built").touch()
    return folder


def _compile(folder):
    compiler = ["c++", "-std=c++20", "-Wall", "-Wextra", "-Werror", "-fPIC", "-pthread"]

    def link(library, *inputs):
        output = ["-o", folder / library, f"-Wl,-soname,{library}", "-Wl,-rpath,$ORIGIN"]
        subprocess.run([*compiler, "-shared", *inputs, *output], check=True)

    runtime, of_torch = folder / "libfake_runtime.so", folder / "accelerator.o"
    # PyTorch's headers take longer than all the rest, which is built meanwhile.
    slowest = [SOURCES / "accelerator.cpp", "-isystem", _TORCH / "include", "-c", "-o", of_torch]
    with subprocess.Popen([*compiler, *slowest]) as compiling:
        parts = (SOURCES / f"{name}.cpp" for name in ("runtime", "memory", "controls"))
        link(runtime.name, *parts, "-O1")
        link("libcuda.so.1", SOURCES / "driver.cpp", runtime, "-isystem", CUDA_HEADERS)
    if compiling.returncode:
        raise subprocess.CalledProcessError(compiling.returncode, compiling.args)
    link("libfake_accelerator.so", of_torch, runtime, f"-L{_TORCH}/lib", "-lc10", "-ltorch_cpu")
    of_torch.unlink()


def _raise_error(text, *_):
    if text:
        raise RuntimeError(text.decode())


def _declare(library):
    fallible = {
        "fake_foreign_all_reduce": [c_void_p, c_size_t, c_void_p, c_int, c_int],
        "fake_timed_kernel": [c_int64],
        "fake_first_launch": [],
        "fake_wait_for_word": [c_void_p, c_uint32],
        "fake_end_capture": [],
    }
    for name, arguments in fallible.items():
        function = getattr(library, name)
        function.argtypes, function.restype, function.errcheck = arguments, c_char_p, _raise_error
    library.fake_set_copy_rates.argtypes = [c_double] * 3
    library.fake_background_synchronizations.restype = c_char_p


def load():
    """With TEST_DEVICE=fake-nvidia, the stand-in for the CUDA driver is loaded too."""
    global accelerator, driver
    accelerator = ctypes.CDLL(str(build() / "libfake_accelerator.so"))
    _declare(accelerator)
    if os.environ["TEST_DEVICE"] == "fake-nvidia":
        driver = ctypes.CDLL(str(build() / "libcuda.so.1"))
    if rates := os.environ.get("FAKE_COPY_RATES"):
        set_copy_rates(*map(float, rates.split(",")))
    module = types.ModuleType("torch.fake")
    module.is_available = module.is_initialized = lambda: True
    module.device_count = lambda: int(os.environ.get("FAKE_DEVICE_COUNT", "1"))
    module.current_device = torch.accelerator.current_device_index
    module.set_device = torch.accelerator.set_device_index
    # Without it, PyTorch 2.11 takes the device for unused, and its `synchronize` does nothing.
    module._lazy_init = lambda: None
    module.manual_seed_all = lambda value: None
    module._is_in_bad_fork = lambda: False
    torch.utils.rename_privateuse1_backend("fake")
    torch._register_device_module("fake", module)
    sys.modules[module.__name__] = module


def set_copy_rates(within_device=0, between_devices=0, with_host=0):
    """In bytes a second, for the copies that this process queues from now on. 0 is no delay."""
    accelerator.fake_set_copy_rates(within_device, between_devices, with_host)


class Counters(ctypes.Structure):
    """What this process has asked of its devices so far."""

    _fields_ = tuple(
        (name, ctypes.c_uint64)
        for name in (
            "kernels",  # ATen's operations, apart from dense copies.
            "pool_launches",  # Kernels and copies on PyTorch's pool streams, but no foreign ones.
            "contexts",
            "bindings",  # Of a context to a thread, through the driver.
            "synchronizations",  # Implicit ones: lazy loads, allocations and frees.
            # The bytes of copies.
            "device_to_host",
            "host_to_device",
            "within_device",
            "between_devices",
        )
    )


def counters():
    return Counters.from_buffer_copy(Counters.in_dll(accelerator, "fake_counters"))


def background_synchronizations():
    """The cause of each implicit synchronization so far on a thread other than the main one."""
    return accelerator.fake_background_synchronizations().decode().splitlines()


def foreign_communicator(path, rank, size):
    """An all_reduce among the processes that name this file. Its kernel waits for theirs."""
    length = size * accelerator.fake_foreign_bytes_per_rank()
    with path.open("a+b") as file:
        file.truncate(length)
        shared = (ctypes.c_char * length).from_buffer(mmap.mmap(file.fileno(), length))

    def all_reduce(tensor):
        assert tensor.dtype == torch.float32 and tensor.is_contiguous()
        accelerator.fake_foreign_all_reduce(tensor.data_ptr(), tensor.numel(), shared, rank, size)

    return all_reduce
