"""The inside of a rank: times training steps under Megatron's schedule, and checks their data."""

import subprocess
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

import ucc_rs
from comparison import interleave
from harness import device, fake_gpu, megatron_gpt
from harness.hosts import INTERFACE
from harness.rank import join_world

from .model import Chunk, expected_gradient
from .schedule import Shape

HIDDEN = 256
# A copy within an H100 is about this much faster than one over PCIe.
WITHIN_DEVICE_SPEED_UP = 30


@dataclass(frozen=True)
class Timings:
    step_ms: list[list[float]]
    """For each transfer time, the time of each step."""
    route_bytes: dict[str, int]
    """What each route carried in those steps."""


def time_steps(shape: Shape, transfers_ms: Sequence[float], steps: int) -> Timings:
    ucc_rs.megatron.enable()
    join_world(backend="gloo")
    megatron_gpt.megatron()
    torch.cuda.current_device = device.mine
    with megatron_gpt.pipeline(shape.stages, shape.chunks) as group:
        config = _config(shape)
        chunks = [Chunk(config, shape, group.rank(), index) for index in range(shape.chunks)]
        # The first step chooses the routes and allocates.
        _step(chunks, shape, 0, seed=0)
        before = _route_bytes(group)
        step_ms: list[list[float]] = [[] for _ in transfers_ms]
        for seed, index in enumerate(interleave(len(transfers_ms), steps), 1):
            step_ms[index].append(_step(chunks, shape, transfers_ms[index], seed))
        after = _route_bytes(group)
    moved = {route: count - before.get(route, 0) for route, count in after.items()}
    return Timings(step_ms, {route: count for route, count in moved.items() if count})


def _route_bytes(group: dist.ProcessGroup) -> dict[str, int]:
    routes = ucc_rs.describe(group)["devices"]["routes"]
    return {route: traffic["bytes"] for route, traffic in routes.items()}


def _config(shape: Shape) -> Any:
    return megatron_gpt.megatron().transformer.TransformerConfig(
        num_layers=shape.stages * shape.chunks,
        hidden_size=HIDDEN,
        num_attention_heads=1,
        pipeline_dtype=torch.float32,
        pipeline_model_parallel_size=shape.stages,
        virtual_pipeline_model_parallel_size=shape.chunks,
        batch_p2p_comm=False,
        overlap_p2p_comm=True,
        deallocate_pipeline_outputs=True,
    )


def _set_transfer_time(shape: Shape, milliseconds: float) -> None:
    rate = shape.activation_bytes / (milliseconds / 1000) if milliseconds else 0
    fake_gpu.set_copy_rates(WITHIN_DEVICE_SPEED_UP * rate, between_devices=rate, with_host=rate)
    if shape.has_host_per_stage:
        # A burst passes with no delay, and a shorter one costs more of the CPU than we have.
        burst = max(shape.activation_bytes // 50, 16 * 1024)
        limit = f"rate {rate:.0f}bps burst {burst}" if rate else "rate 100gbit burst 64m"
        command = f"tc qdisc replace dev {INTERFACE} root tbf {limit} limit 64m"
        subprocess.run(command.split(), check=True)


def _latest() -> float:
    """When the last rank's stream became idle. The ranks read one machine's clock."""
    torch.accelerator.current_stream().synchronize()
    moment = torch.tensor([time.monotonic()], dtype=torch.float64)
    dist.all_reduce(moment, dist.ReduceOp.MAX)
    return moment.item()


def _forward(microbatches: Iterator[torch.Tensor], chunk: Chunk) -> tuple[torch.Tensor, Any]:
    return chunk(next(microbatches, None)), lambda loss: (loss, None)


def _step(chunks: list[Chunk], shape: Shape, transfer_ms: float, seed: int) -> float:
    length = shape.activation_bytes // (HIDDEN * torch.float32.itemsize)
    generator = torch.Generator().manual_seed(seed)
    contents = [
        torch.randint(2**20, (length, 1, HIDDEN), generator=generator, dtype=torch.float32)
        for _ in range(shape.microbatches if chunks[0].is_first else 0)
    ]
    microbatches = [content.to(device.mine()).requires_grad_() for content in contents]
    schedules = megatron_gpt.megatron().pipeline_parallel.schedules

    _set_transfer_time(shape, transfer_ms)
    start = _latest()
    schedules.forward_backward_pipelining_with_interleaving(
        forward_step_func=_forward,
        data_iterator=[iter(microbatches if chunk.is_first else ()) for chunk in chunks],
        model=chunks,
        num_microbatches=shape.microbatches,
        seq_length=length,
        micro_batch_size=1,
    )
    end = _latest()
    _set_transfer_time(shape, 0)

    for index, (content, microbatch) in enumerate(zip(contents, microbatches, strict=True)):
        gradient = microbatch.grad
        if gradient is None or not gradient.cpu().equal(expected_gradient(content, shape)):
            raise AssertionError(f"microbatch {index} came back with a wrong gradient")
    return (end - start) * 1000
