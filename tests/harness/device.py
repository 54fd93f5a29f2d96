"""The device on which a rank keeps its tensors, and the placements that have one.

A rank's TEST_DEVICE is "fake-nvidia", "fake" (another vendor's) or "cuda". Without it, the CPU.
"""

import ctypes
import functools
import itertools
import os
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta

import torch
import torch.distributed as dist

from harness import fake_gpu
from harness.placement import on_hosts, one_host

_device = torch.device("cpu")


def select(rank):
    """Makes TEST_DEVICE this rank's device. Runs once, before it joins a group."""
    global _device
    kind = os.environ.get("TEST_DEVICE")
    if kind == "cuda":
        _device = torch.device("cuda", rank % torch.cuda.device_count())
        torch.cuda.set_device(_device)
    elif kind:
        fake_gpu.load()
        _device = torch.device("fake", rank % torch.fake.device_count())
        torch.accelerator.set_device_index(_device.index)
        # The fork server imported ucc_rs first. A real accelerator is loaded with PyTorch.
        dist.Backend.backend_capability["ucc_rs"].append("fake")


def mine():
    return _device


def is_fake():
    return _device.type == "fake"


def stall(milliseconds):
    """Keeps the current stream busy for about that long. Fractions count, to a microsecond."""
    if is_fake():
        fake_gpu.accelerator.fake_timed_kernel(round(milliseconds * 1000))
    elif _device.type == "cuda":
        torch.cuda._sleep(round(milliseconds * 2_000_000))


def late(content, milliseconds):
    """A tensor on the device, which has `content` only after the current stream has stalled."""
    source = content.to(_device)
    tensor = torch.zeros_like(source)
    stall(milliseconds)
    return tensor.copy_(source)


@functools.cache
def _gates_opened():
    return torch.zeros(1, dtype=torch.int32).pin_memory()


@contextmanager
def gate():
    """What the block queues on the current stream runs only once the block has ended.

    So a block that waits for the device never ends. Nor does one that allocates or loads a kernel.
    """
    word = _gates_opened()
    address, turn = word.data_ptr(), word.item() + 1
    if is_fake():
        fake_gpu.accelerator.fake_wait_for_word(address, turn)
    else:
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        wait = ctypes.CDLL("libcuda.so.1").cuStreamWaitValue32_v2
        assert wait(stream, ctypes.c_uint64(address), turn, 0) == 0
    try:
        yield
    finally:
        word.fill_(turn)


@functools.cache
def _unused_kernels():
    names = "acos acosh asin asinh atan atanh cos cosh digamma erf erfc erfinv exp2 expm1 frac i0"
    names += " lgamma log10 log1p log2 logit rsqrt sin sinc sinh tan trunc"
    dtypes = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
    tensors = [torch.empty(1, dtype=dtype, device=_device) for dtype in dtypes]
    return itertools.cycle(getattr(each, f"{name}_") for each in tensors for name in names.split())


def first_launch():
    """Launches a kernel that has to be loaded. On CUDA, that is true of the first hundred calls."""
    if is_fake():
        fake_gpu.accelerator.fake_first_launch()
    else:
        next(_unused_kernels())()


def fill_launch_queue():
    """Launches more than a queue holds, and so blocks while the current stream is held up."""
    for _ in range(1100 if is_fake() else 4096):
        stall(0)


@functools.cache
def _spare_stream():
    return torch.Stream(_device)


def empty_cache():
    """Has PyTorch's allocator take and free device memory, which waits for the device."""
    # No live tensor shares a slab with another stream's, so there is always one to free.
    with _spare_stream():
        torch.empty(1, device=_device)
    torch.accelerator.empty_cache()


@functools.cache
def _foreign_communicator():
    from harness.rank import _me  # That module imports this one.

    if is_fake():
        return fake_gpu.foreign_communicator(_me.folder / "foreign", _me.rank, _me.size)
    if _me.size > torch.cuda.device_count():
        os.environ.setdefault("NCCL_MULTI_RANK_GPU_ENABLE", "1")
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    group = dist.new_group(backend="nccl", pg_options=options, timeout=timedelta(seconds=60))
    return functools.partial(dist.all_reduce, group=group)


def foreign_all_reduce(tensor):
    """Sums up to 1,024 float32 over all ranks with NCCL, or with the fake device's stand-in.

    It blocks only the current stream, except that NCCL's first call connects the ranks.
    """
    _foreign_communicator()(tensor)


def why_no_foreign_all_reduce():
    """Makes the first call, so all ranks must ask. None if it works."""
    if not is_fake() and not dist.is_nccl_available():
        return "this PyTorch has no NCCL"
    try:
        foreign_all_reduce(torch.zeros(1).to(_device))
    except dist.DistBackendError as error:
        return f"NCCL cannot run here: {error}"
    torch.accelerator.synchronize()
    return None


@contextmanager
def capturing():
    """Captures a graph in global mode. Raises at its end if any thread has invalidated that."""
    if not is_fake():
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            yield
        return
    fake_gpu.accelerator.fake_begin_capture()
    try:
        yield
    finally:
        fake_gpu.accelerator.fake_end_capture()


def _named(name, placement, per_rank=None, **environment):
    return replace(placement.with_environment(environment, per_rank), name=name)


def on_route(route, gpu, size=2):
    """A placement for a test's own job, in which every rank has a `gpu`, as in `placements`.

    `route` is "cuda_ipc", "staged", or with a host for each rank, "hosts-staged" or "hosts-direct".
    """
    environment = {"TEST_DEVICE": gpu}
    is_between_hosts = route.startswith("hosts-")
    if route in ("staged", "hosts-direct"):
        environment["UCC_RS_DEVICE_ROUTE"] = route.removeprefix("hosts-")
    if gpu != "cuda":
        environment |= {"FAKE_DEVICE_COUNT": "2", **fake_gpu.UCX_WITHOUT_CUDA}
        if route == "hosts-direct":
            environment["FAKE_UNIFIED_MEMORY"] = "1"
    where = on_hosts(*range(size)) if is_between_hosts else one_host(size)
    return _named(f"{size}gpus-{route}", where, **environment)


def placements(gpu):
    """By the route that their collectives take. `gpu` is "cuda" or "fake-nvidia"."""
    is_real = gpu == "cuda"
    # One hardware queue is the hardest case for the order of waits.
    one_queue = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}
    staged = (
        {"TEST_DEVICE": gpu, "UCC_RS_DEVICE_ROUTE": "staged"}
        if is_real
        else {"TEST_DEVICE": "fake"}
    )
    two_devices = {} if is_real else {"FAKE_DEVICE_COUNT": "2"}
    found = [
        _named("2gpus-cuda_ipc", one_host(2), TEST_DEVICE=gpu, **one_queue),
        _named("3gpus-cuda_ipc", one_host(3), TEST_DEVICE=gpu, **two_devices),
        _named("2gpus-staged", one_host(2), **staged),
        _named("3mixed-staged", one_host(3), {0: {"TEST_DEVICE": gpu}, 2: staged}),
    ]
    if is_real:
        return found
    direct = {"TEST_DEVICE": "fake", "FAKE_UNIFIED_MEMORY": "1", "UCC_RS_DEVICE_ROUTE": "direct"}
    return [
        *found,
        _named("2+1mixed-staged", on_hosts(0, 1, 0), {0: staged, 1: staged}),
        _named("1+1+1gpus-direct", on_hosts(0, 1, 2), **direct),
    ]
