"""The device on which a rank keeps its tensors, and the placements that have one.

A rank's TEST_DEVICE is "fake-nvidia", "fake" (another vendor's) or "cuda". Without it, the CPU.
"""

import os
from contextlib import contextmanager
from dataclasses import replace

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
        _device = torch.device("fake", 0)
        # The fork server imported ucc_rs first. A real accelerator is loaded with PyTorch.
        dist.Backend.backend_capability["ucc_rs"].append("fake")


def mine():
    return _device


def is_fake():
    return _device.type == "fake"


def stall(milliseconds):
    """Keeps the current stream busy for about that long."""
    if is_fake():
        fake_gpu.accelerator.fake_stall(milliseconds)
    elif _device.type == "cuda":
        torch.cuda._sleep(milliseconds * 2_000_000)


def late(content, milliseconds):
    """A tensor on the device, which has `content` only after the current stream has stalled."""
    source = content.to(_device)
    tensor = torch.zeros_like(source)
    stall(milliseconds)
    return tensor.copy_(source)


@contextmanager
def capturing():
    if not is_fake():
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            yield
        return
    fake_gpu.accelerator.fake_capture(True)
    try:
        yield
    finally:
        fake_gpu.accelerator.fake_capture(False)


def _named(name, placement, per_rank=None, **environment):
    return replace(placement.with_environment(environment, per_rank), name=name)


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
    found = [
        _named("2gpus-cuda_ipc", one_host(2), TEST_DEVICE=gpu, **one_queue),
        _named("3gpus-cuda_ipc", one_host(3), TEST_DEVICE=gpu),
        _named("2gpus-staged", one_host(2), **staged),
        _named("3mixed-staged", one_host(3), {0: {"TEST_DEVICE": gpu}, 2: staged}),
    ]
    if is_real:
        return found
    # UCX would take the stand-in for NVIDIA's driver.
    direct = {"TEST_DEVICE": "fake", "FAKE_UNIFIED_MEMORY": "1", "UCC_RS_DEVICE_ROUTE": "direct"}
    return [
        *found,
        _named("2+1mixed-staged", on_hosts(0, 1, 0), {0: staged, 1: staged}),
        _named("1+1+1gpus-direct", on_hosts(0, 1, 2), **direct),
    ]
